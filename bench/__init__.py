"""Benchmarks against stock vLLM. Start them with `python -m bench.NAME`."""
