"""The choices that the node trial makes for the exchanges."""

from dataclasses import dataclass

MOST_TOKENS = 24
"""Of an all-reduce. Every rank sends its whole row to every other, which loses on larger steps."""


@dataclass(frozen=True)
class AllReduceConfig:
    warps: int = 32
    release_early: bool = True  # so that the next kernel loads its weights while this one waits
    push: bool = True  # the GEMM before it sends its sums itself, if its kernel can


@dataclass(frozen=True)
class RowsConfig:
    warps: int = 4


def all_reduce_candidates() -> list[AllReduceConfig]:
    choices = (True, False)
    return [
        AllReduceConfig(release_early=early, push=push) for push in choices for early in choices
    ]
