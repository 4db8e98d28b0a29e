"""Images as people have them, into shuffled WebDataset shards."""
