"""All that an export changes in the process and in Python's state, and puts back."""
