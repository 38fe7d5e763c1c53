"""From a model and its example inputs to a graph of ATen calls."""
