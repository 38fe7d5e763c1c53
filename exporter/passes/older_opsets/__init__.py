"""Opsets 11 to 17. The graph is finished in opset 18, and then rewritten."""
