"""The choices that tuning makes for the projections."""

from dataclasses import astuple, dataclass

MOST_TOKENS = 32
"""Every block reads all the tokens, so beyond this a tiled GEMM is faster."""


@dataclass(frozen=True)
class GemmConfig:
    rows: int = 16  # of the weight, for each block
    warps: int = 8  # they split K
    depth: int = 2  # of the prefetch: chunks of 128 that a warp loads ahead
    registers: int = 128  # for each thread
    blocks: int = 0  # at most, which take rows in turns through shared memory; 0 for no turns
    chunk: int = 128
    fold: int = 0
    early: int = 0


@dataclass(frozen=True)
class QueryConfig:
    """A `GemmConfig` for qkv_a and one for q_b, flat so that JSON holds it as it is."""

    a_rows: int = 8
    a_warps: int = 8
    a_depth: int = 3
    a_registers: int = 80
    b_rows: int = 16
    b_warps: int = 8
    b_depth: int = 2
    b_registers: int = 128
    b_blocks: int = 0
    a_chunk: int = 128
    a_fold: int = 0
    a_early: int = 0

    @property
    def a(self) -> GemmConfig:
        return GemmConfig(self.a_rows, self.a_warps, self.a_depth, self.a_registers, 0, self.a_chunk, self.a_fold, self.a_early)

    @property
    def b(self) -> GemmConfig:
        return GemmConfig(self.b_rows, self.b_warps, self.b_depth, self.b_registers, self.b_blocks)


_LONG_K = [
    GemmConfig(*values)
    for values in (
        *((8, 8, 3, 80), (8, 4, 6, 168), (16, 8, 2, 128), (16, 4, 4, 255)),
        *((32, 8, 2, 255), (8, 4, 3, 128), (16, 16, 2, 128)),
    )
]
_SHORT_K = [
    GemmConfig(*values)
    for values in ((16, 8, 2, 128), (16, 4, 4, 168), (16, 8, 2, 80), (32, 8, 2, 255))
]
# A block for each SM of a Hopper. At the widths of GLM-5.2 a B200's 148 would get as many turns.
_STAGED = [
    GemmConfig(16, *values, blocks=132) for values in ((8, 4, 128), (4, 4, 168), (8, 3, 128))
]


def gemm_candidates(tokens: int) -> list[GemmConfig]:
    """The configs worth timing for o_proj, likeliest first."""
    return [*_STAGED, *_SHORT_K] if tokens <= MOST_TOKENS else []


def query_candidates(tokens: int) -> list[QueryConfig]:
    """The configs worth timing, likeliest first."""
    pairs = [(a, _SHORT_K[0]) for a in _LONG_K]
    pairs += [(_LONG_K[0], b) for b in (*_STAGED[:2], *_SHORT_K[1:])]
    configs = [QueryConfig(*astuple(a)[:4], *astuple(b)[:5]) for a, b in pairs]
    return configs if tokens <= MOST_TOKENS else []
