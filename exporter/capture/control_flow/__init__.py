"""Python's branches and loops as If and Loop."""
