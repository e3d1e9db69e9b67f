"""The draft lengths on offer, and how they are written in vLLM's table of lengths by batch size.

Our tables end in a row for every larger batch, with the *usual* length. The launcher writes that
row alone, so wherever the patch is not at work, vLLM drafts the usual length by itself.
"""

from typing import Any

from glmpatch.patches.scheduler.drafts import candidate_lengths

TABLE = "num_speculative_tokens_per_batch_size"
LONGEST = 7
"""Of the launcher's default."""

_EVERY_BATCH = 2**30
# Each length costs a graph for each batch size. Beyond these, the usual length does about as well.
_MOST_REQUESTS = {0: 16, 1: 64, 2: 16, 5: 64, 7: 64}


def table_of(usual: int, lengths: list[int]) -> list[tuple[int, int, int]]:
    others = [length for length in lengths if length != usual]
    rows = [(row, row, length) for row, length in enumerate(others, start=1)]
    return [*rows, (len(rows) + 1, _EVERY_BATCH, usual)]


def usual_length(table: Any) -> int | None:
    """None if the table is not ours."""
    match table:
        case [*_, [_, end, int(usual)]] if end == _EVERY_BATCH:
            return usual
    return None


def most_requests(longest: int, usual: int, seats: int) -> dict[int, int]:
    """For each length, the largest batch that gets graphs. A user's own count is not limited."""
    limits = {} if usual == longest else _MOST_REQUESTS | {usual: seats}
    lengths = candidate_lengths(longest, seats, usual)
    return {length: min(limits.get(length, seats), seats) for length in lengths}
