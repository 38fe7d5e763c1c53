"""The targets, one in each file."""
