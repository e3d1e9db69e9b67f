"""The choices that the node trial makes for the exchanges."""

from dataclasses import dataclass

MOST_TOKENS = 24
"""Of an all-reduce. Every rank sends its whole row to every other, which loses on larger steps."""


@dataclass(frozen=True)
class AllReduceConfig:
    warps: int = 16
    release_early: bool = True  # so that the next kernel loads its weights while this one waits


@dataclass(frozen=True)
class RowsConfig:
    warps: int = 4


def all_reduce_candidates() -> list[AllReduceConfig]:
    return [AllReduceConfig(), AllReduceConfig(warps=32), AllReduceConfig(release_early=False)]
