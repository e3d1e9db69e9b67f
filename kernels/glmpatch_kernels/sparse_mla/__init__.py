"""Sparse MLA for one rank's 8 heads on an FP8 cache, with the value up-projection folded in."""
