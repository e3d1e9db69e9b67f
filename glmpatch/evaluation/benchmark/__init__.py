"""Serving benchmarks: workloads for the engine of `vllm bench serve`, sweeps and reports."""
