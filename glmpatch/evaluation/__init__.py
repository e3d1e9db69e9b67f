"""Judges a server from outside: the gate, the benchmark and the demo."""
