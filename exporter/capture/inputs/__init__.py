"""The example call, and which of its axes are dynamic."""
