"""Patches that make vLLM serve GLM-5.2 NVFP4 faster."""
