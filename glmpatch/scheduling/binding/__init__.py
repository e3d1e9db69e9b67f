"""Binds the policies to vLLM's scheduler."""
