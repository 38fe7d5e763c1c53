"""Loading the model that a name, a folder or a file stands for."""
