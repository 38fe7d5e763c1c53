"""The graphs that a model of a library exports as, with their example inputs."""
