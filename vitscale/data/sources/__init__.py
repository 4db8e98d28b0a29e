"""Data sources, which give a sample's raw image and fields by its number."""
