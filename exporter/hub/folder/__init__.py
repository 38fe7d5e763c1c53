"""Writing graphs and the files beside them."""
