"""Random ops. They draw anew on each run, from the runtime's generator: the same distribution, other numbers."""
