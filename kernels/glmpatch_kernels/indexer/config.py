"""The choices that tuning makes for the indexer."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class IndexerConfig:
    blocks: int = 396  # that score keys, unless the pass is lone
    stages: int = 5  # of each block's pipeline
    select_blocks: int = 132  # that help with long contexts, beyond one for each token
    minima: int = 4  # tiles. More let more blocks score a row, but every slice reads them all.
    lone_stages: int = 9  # Timed alone, 7 is as fast.
    single_blocks: int = 792  # in place of `blocks`, where no two tokens share a request


def candidates(arch: int) -> list[IndexerConfig]:
    """The configs worth timing on a chip (90, 100): a base, and changes to one kernel at a time."""
    changes: tuple[dict[str, int], ...]
    # As many scoring blocks as fit at once.
    if arch >= 100:
        base = IndexerConfig(
            blocks=148, stages=7, select_blocks=148, lone_stages=7, single_blocks=148
        )
        changes = ({"select_blocks": 296}, {"blocks": 296, "minima": 8}, {"stages": 9})
    else:
        base, changes = IndexerConfig(), ({"select_blocks": 264}, {"stages": 7})
    return [base, *(replace(base, **change) for change in changes)]
