"""The choices that tuning makes for the projections."""

from dataclasses import asdict, dataclass

MOST_TOKENS = 32
"""Every block reads all the tokens, so beyond this a tiled GEMM is faster."""


@dataclass(frozen=True)
class GemmConfig:
    rows: int = 16  # of the weight, for each block
    warps: int = 8  # they split K
    depth: int = 2  # of the prefetch: chunks of 128 that a warp loads ahead
    registers: int = 128  # for each thread
    blocks: int = 0  # at most, which take rows in turns through shared memory; 0 for no turns


@dataclass(frozen=True)
class QueryConfig(GemmConfig):
    """Of q_b. qkv_a has one shape, which fills the chip."""

    prefetch: bool = False  # qkv_a pulls q_b's weights into L2


_DIRECT = [
    GemmConfig(*values)
    for values in ((16, 8, 2, 128), (16, 4, 4, 168), (16, 8, 2, 80), (32, 8, 2, 255))
]
# A block for each SM of a Hopper. At the widths of GLM-5.2 a B200's 148 would get as many turns.
_STAGED = [
    GemmConfig(16, *values, blocks=132) for values in ((8, 4, 128), (4, 4, 168), (8, 3, 128))
]


def gemm_candidates(tokens: int) -> list[GemmConfig]:
    """The configs worth timing for o_proj, likeliest first."""
    return [*_STAGED, *_DIRECT] if tokens <= MOST_TOKENS else []


def query_candidates(tokens: int) -> list[QueryConfig]:
    """The configs worth timing, likeliest first."""
    gemms = gemm_candidates(tokens)
    return [QueryConfig(**asdict(each), prefetch=on) for on in (False, True) for each in gemms]
