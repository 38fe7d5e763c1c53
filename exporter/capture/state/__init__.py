"""What one call of a model leaves for the next."""
