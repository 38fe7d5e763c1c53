"""The ops that only a backward pass calls, where PyTorch has no decomposition or one that fixes a size."""
