"""The choices that the node trial makes for the exchanges."""

from dataclasses import dataclass

MOST_TOKENS = 24
"""Of an all-reduce. Every rank sends its whole row to every other, which loses on larger steps."""


@dataclass(frozen=True)
class AllReduceConfig:
    warps: int = 16
    release_early: bool = True  # so that the next kernel loads its weights while this one waits
    prefetch_mib: int = 0  # at most, of the next weights, into L2
    prefetch_early: bool = False  # while the producer still runs
    prefetch_evenly: bool = False  # the start of every row, rather than the first rows


@dataclass(frozen=True)
class RowsConfig:
    warps: int = 4


def all_reduce_candidates() -> list[AllReduceConfig]:
    return [AllReduceConfig(), AllReduceConfig(warps=32), AllReduceConfig(release_early=False)]
