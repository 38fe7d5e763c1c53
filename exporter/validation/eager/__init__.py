"""Running eager PyTorch as the reference, and leaving no trace of that."""
