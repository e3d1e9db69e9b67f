"""The BF16 projections around attention for small batches, with their norms, RoPE and caching."""
