"""From a model's name to what an export needs, and from an exported language model to text."""
