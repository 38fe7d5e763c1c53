"""The types of an op's results, from those of its arguments."""
