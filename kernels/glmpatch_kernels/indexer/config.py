"""The choices that tuning makes for the indexer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IndexerConfig:
    blocks: int = 1056  # that score keys, for all tokens together
    stages: int = 4  # of each block's pipeline
    select_warps: int = 16
    select_blocks: int = 132  # that shortlist long contexts, for all tokens together


def candidates() -> list[IndexerConfig]:
    """The configs worth timing, likeliest first. Blocks come in multiples of 132 and 148 SMs."""
    shapes = [
        (1056, 4, 16, 132),
        (660, 7, 16, 132),
        (792, 5, 16, 132),
        (528, 7, 16, 132),
        (528, 5, 16, 132),
        (1056, 4, 32, 132),
        (1184, 4, 16, 148),
        (888, 5, 16, 148),
        (740, 7, 16, 148),
    ]
    return [IndexerConfig(*values) for values in shapes]
