"""Sparse tensors in a trace. Each is its indices and its values, so memory follows the stored entries."""
