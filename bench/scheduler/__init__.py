"""Benchmarks of the scheduler patches: on a GPU, in simulation, and of their own cost."""
