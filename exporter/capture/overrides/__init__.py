"""Traceable equivalents of the functions that would fix a dynamic size before any op is dispatched."""
