"""From shards to the cached table of where each sample lies, and what its label says."""
