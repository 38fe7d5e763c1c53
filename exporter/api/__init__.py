"""The public functions: arguments in, results out."""
