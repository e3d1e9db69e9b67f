"""The choices that tuning makes for the indexer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IndexerConfig:
    blocks: int = 396  # that score keys
    stages: int = 7  # of each block's pipeline
    registers: int = 168  # for each thread: this lets three blocks share an SM
    select_warps: int = 16
    select_blocks: int = 132  # that help with long contexts, beyond one for each token


def candidates(arch: int) -> list[IndexerConfig]:
    """The configs worth timing on a chip (90, 100), likeliest first."""
    sms = 148 if arch >= 100 else 132
    shapes = [(3, 7, 168, 16, 1), (2, 7, 255, 16, 1), (4, 5, 128, 16, 1), (3, 7, 168, 16, 2)]
    return [
        IndexerConfig(scoring * sms, stages, registers, warps, selecting * sms)
        for scoring, stages, registers, warps, selecting in shapes
    ]
