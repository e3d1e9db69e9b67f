"""Running on Modal. Only `resources` imports its SDK; the rest runs anywhere.

An operator's machine has Modal but no vLLM, so every module but `node` loads with no other library.
"""
