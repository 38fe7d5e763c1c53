"""Rewriting a function's source so that its branches and loops can be traced."""
