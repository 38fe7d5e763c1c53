"""The clean-up of a lowered graph. Each pass takes time linear in the graph, and changes no result."""
