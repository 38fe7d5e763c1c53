"""Reading an attention from a graph: its heads, its cache, and what its mask hides."""
