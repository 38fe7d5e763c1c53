"""Making every node one that the target's providers have a kernel for."""
