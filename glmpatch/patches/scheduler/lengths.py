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
GRAPH_REQUESTS = {
    0: (1, 2, 4, 8, 16),
    1: (1, 2, 4, 8, 16, 32, 64),
    5: (1, 2, 3, 4, 6, 8, 12, 16),
    7: (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64),
}
"""The batches that get a graph at the launcher's other lengths.

Each graph costs start-up time and cache. In larger batches the default length does about as well.
"""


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
    if usual == longest:
        return dict.fromkeys(candidate_lengths(longest, seats), seats)
    limits = {length: sizes[-1] for length, sizes in GRAPH_REQUESTS.items()} | {usual: seats}
    lengths = candidate_lengths(longest, seats, usual)
    return {length: min(limits[length], seats) for length in lengths if length in limits}
