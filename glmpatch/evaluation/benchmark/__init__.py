"""The serving benchmark: workloads, the client that times them, comparisons and reports."""
