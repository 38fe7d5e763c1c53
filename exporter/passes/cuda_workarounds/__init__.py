"""Forms that are right on both providers, for what CUDA's kernels reject or get wrong as they run."""
