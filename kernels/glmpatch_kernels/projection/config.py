"""The choices that tuning makes for the projections."""

from dataclasses import dataclass

MOST_TOKENS = 32
"""Every block reads all the tokens, so beyond this a tiled GEMM is faster."""


@dataclass(frozen=True)
class GemmConfig:
    rows: int = 16  # of the weight, for each block
    warps: int = 8  # they split K
    depth: int = 2  # of the prefetch: chunks of 128 that a warp loads ahead
    registers: int = 128  # for each thread
    blocks: int = 0  # at most, which take rows in turns through shared memory; 0 for no turns


_DIRECT = [
    GemmConfig(*values)
    for values in ((16, 8, 2, 128), (16, 4, 4, 168), (16, 8, 2, 80), (32, 8, 2, 255))
]


def gemm_candidates(tokens: int) -> list[GemmConfig]:
    """The configs worth timing for q_b and for o_proj, likeliest first."""
    # They keep all of x in registers.
    rings = [(8, 4, 128), (4, 4, 168), (8, 3, 128)] if tokens <= 16 else [(8, 4, 200), (8, 6, 200)]
    # A block for each SM of a Hopper. At GLM-5.2's widths a B200's 148 would get as many turns.
    staged = [GemmConfig(16, *values, blocks=132) for values in rings]
    return [*staged, *_DIRECT] if tokens <= MOST_TOKENS else []
