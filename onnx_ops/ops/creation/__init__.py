"""Ops that make a tensor from numbers alone."""
