"""The inputs of a trial: the user's, and others made from them."""
