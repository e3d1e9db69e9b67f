"""Where ops are tried: a few of vLLM's real decoder layers, a compiler and a timer."""
