"""The choices that tuning makes for sparse MLA."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SparseMlaConfig:
    tiles: int = 2  # of 64 keys, for each block: fewer tiles make more parts to merge
    stages: int = 2  # tiles held in shared memory
    registers: int = 255  # for each thread: 168 lets three blocks share an SM
    merge_rows: int = 32  # of W_UV, for each block of the merge
    merge_parts: int = 32  # (token, part) columns for each block of the merge


def candidates(tokens: int) -> list[SparseMlaConfig]:
    """The configs worth timing, likeliest first."""
    configs = []
    for tiles in (1, 2, 3, 4, 7, 8, 11, 16, 32):
        blocks = tokens * -(-32 // tiles)
        if not (min(96, 16 * tokens) <= blocks <= max(1100, tokens)):
            continue
        merge = (32, 32) if tokens <= 2 else (64, 32) if tokens <= 16 else (64, 64)
        for stages, registers in [(1, 168), (2, 255), (1, 255)][:: 2 if tiles == 1 else 1]:
            configs.append(SparseMlaConfig(tiles, stages, registers, *merge))
    for merge in [(16, 32), (32, 32), (32, 64), (64, 16), (64, 32), (128, 32), (128, 64)]:
        configs.append(SparseMlaConfig(configs[0].tiles, 1, 168, *merge))
    return list(dict.fromkeys(configs))
