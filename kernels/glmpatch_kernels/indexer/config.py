"""The choices that tuning makes for the indexer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IndexerConfig:
    blocks: int = 1056  # that score keys, for all tokens together
    stages: int = 4  # of each block's pipeline
    select_warps: int = 16
    select_blocks: int = 264  # that cut long contexts down, for all tokens together
    prefetch: int = 1  # pages that a scoring block asks L2 for before its input is ready
    bits: int = 11
    direct: int = 2
    evict: str = ""
    most: int = 256
    regs: int | None = None


def candidates() -> list[IndexerConfig]:
    """The configs worth timing, likeliest first."""
    return [IndexerConfig()]
