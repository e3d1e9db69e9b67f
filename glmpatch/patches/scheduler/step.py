"""A step, as far as its cost is concerned."""

from typing import NamedTuple


class Step(NamedTuple):
    decodes: int  # requests
    decode_tokens: int  # drafts included
    decode_context: float  # mean tokens in the cache
    prefill_tokens: int
    prefill_context: float  # tokens in the cache ahead of the chunk
    # A step's output leaves before it drafts, so that drafting is timed with the next step.
    drafted_before: int
