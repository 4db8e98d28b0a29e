"""The path from a sample's bytes to an augmented batch on the device."""
