"""From labels as people write them to one list of classes."""
