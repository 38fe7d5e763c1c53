"""From a model's name to what an export needs, and the folder beside the file."""
