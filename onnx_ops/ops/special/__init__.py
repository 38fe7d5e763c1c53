"""Special functions. They compute in float64, from coefficients that are derived here rather than tabulated."""
