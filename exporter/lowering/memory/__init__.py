"""PyTorch's storages and aliases, in a graph that has only values."""
