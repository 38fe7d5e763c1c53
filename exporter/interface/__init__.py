"""How a model is called: its nested arguments and results, and their description in a file."""
