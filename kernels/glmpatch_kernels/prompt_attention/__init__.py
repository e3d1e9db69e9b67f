"""Attention for a step with prompt tokens, in a form that one CUDA graph can replay."""
