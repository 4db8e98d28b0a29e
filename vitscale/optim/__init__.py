"""A file for each optimiser. It sees named tensors, and is told how they are sharded."""
