"""The choices that tuning makes for the indexer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IndexerConfig:
    blocks: int = 1056  # that score keys, for all tokens together
    stages: int = 4  # of each block's pipeline
    select_warps: int = 16


def candidates() -> list[IndexerConfig]:
    """The configs worth timing, likeliest first."""
    shapes = [
        (1056, 4, 16),
        (1056, 4, 32),
        (792, 5, 16),
        (528, 7, 16),
        (1320, 3, 16),
        (1184, 4, 16),
        (888, 6, 16),
    ]
    return [IndexerConfig(*values) for values in shapes]
