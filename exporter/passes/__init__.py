"""The passes that turn a lowered graph into the one that is saved."""
