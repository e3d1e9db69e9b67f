"""The draft lengths on offer, and how they are written in vLLM's table of lengths by batch size.

Our tables end in a row for every larger batch, with the *default* length. The launcher writes that
row alone, so wherever the patch is not at work, vLLM drafts the default length by itself.
"""

from glmpatch.patching.features import EVERY_BATCH

LONGEST = 7
"""Of the launcher's default."""

GRAPH_REQUESTS = {
    0: (1, 2, 4, 8, 16),
    1: (1, 2, 4, 8, 16, 32, 64),
    5: (1, 2, 3, 4, 6, 8, 12, 16),
    7: (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64),
}
"""The batches that get a graph at the launcher's other lengths.

Each graph costs start-up time and cache. In larger batches the default length does about as well.
"""


def table_of(default: int, lengths: list[int]) -> list[tuple[int, int, int]]:
    others = [length for length in lengths if length != default]
    rows = [(row, row, length) for row, length in enumerate(others, start=1)]
    return [*rows, (len(rows) + 1, EVERY_BATCH, default)]


def max_requests(longest: int, default: int, max_num_seqs: int) -> dict[int, int]:
    """For each length, the largest batch that gets graphs. A user's own count is not limited."""
    by_worth = dict.fromkeys(n for n in (default, longest, 1, 3, 0, 2, 5) if n <= longest)
    lengths = sorted(list(by_worth)[:max_num_seqs])  # vLLM's table has a row for each batch size
    if default == longest:
        return dict.fromkeys(lengths, max_num_seqs)
    limits = {length: sizes[-1] for length, sizes in GRAPH_REQUESTS.items()} | {
        default: max_num_seqs
    }
    return {length: min(limits[length], max_num_seqs) for length in lengths if length in limits}
