"""The optimisers, a file each. They see named tensors, and are told how those are sharded."""
