"""Weights as 4-bit or 8-bit integers."""
