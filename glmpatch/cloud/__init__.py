"""Running on Modal. Only `resources` imports its SDK; the rest runs anywhere.

An operator's machine has Modal but no vLLM, so only `node` and `checks` need other libraries.
"""
