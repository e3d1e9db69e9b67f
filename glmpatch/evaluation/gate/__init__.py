"""The correctness gate: sanity checks, recordings of a server, and their comparison."""
