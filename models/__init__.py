"""Real models, and the benchmarks on them. Not part of the wheel."""
