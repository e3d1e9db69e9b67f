"""What to run in the next step. Plain policies that import nothing from vLLM."""
