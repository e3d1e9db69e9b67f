"""The choices that tuning makes for sparse MLA."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SparseMlaConfig:
    tiles: int = 2  # of 64 keys, for each block: fewer tiles make more splits to merge
    stages: int = 2  # tiles held in shared memory
    registers: int = 255  # for each thread: 168 lets three blocks share an SM
    merge_rows: int = 32  # of W_UV, for each block of the merge
    merge_parts: int = 32  # (token, split) columns for each block of the merge


def candidates(tokens: int) -> list[SparseMlaConfig]:
    """The configs worth timing: a base, and changes to one kernel at a time."""
    merge = (32, 32) if tokens <= 2 else (64, 32) if tokens <= 16 else (64, 64)
    # Enough blocks to fill a chip, and not so many that merging them costs more.
    sizes = [
        n
        for n in (1, 2, 3, 4, 7, 8, 11, 16, 32)
        if min(96, 16 * tokens) <= tokens * -(-32 // n) <= max(1100, tokens)
    ]
    sizes.sort(key=lambda tiles: abs(tokens * -(-32 // tiles) - 390))
    configs = [
        SparseMlaConfig(tiles, min(stages, tiles), registers, *merge)
        for tiles in sizes
        for stages, registers in ((1, 168), (2, 255))
    ]
    for rows, parts in ((16, 32), (32, 32), (32, 64), (64, 16), (64, 32), (128, 32), (128, 64)):
        configs.append(replace(configs[0], merge_rows=rows, merge_parts=parts))
    return list(dict.fromkeys(configs))
