"""Ops that rest on the order of values: sorting, searching, distinct values and histograms."""
