"""Bytes and images from local paths, URLs and commands, and their caches."""
