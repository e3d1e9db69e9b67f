"""Measures our kernels against stock vLLM on this GPU, and writes the plan."""
