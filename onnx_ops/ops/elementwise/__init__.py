"""Ops that work on each element alone, after broadcasting and type promotion."""
