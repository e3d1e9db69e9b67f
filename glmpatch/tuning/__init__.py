"""Measures our kernels against stock vLLM on this GPU, and writes the plan."""

from glmpatch.tuning.startup import ensure_plan

__all__ = ["ensure_plan"]
