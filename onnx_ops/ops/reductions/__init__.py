"""Ops that combine the elements along axes: sums, extremes, moments, norms and scans."""
