"""From shards to batches: position -> order -> index -> bytes -> uint8 crop -> device."""
