"""The choices that tuning makes for the MoE block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

FUSED_ROUTING_TOKENS = 32
"""Up to here one launch does the routing, and the whole block takes three."""
DECODE_TOKENS = 128
"""The decode kernels keep every token's sums on the chip, which limits them to this many."""
CUTE_DOWN_ROWS = 48
"""Of a block. A hidden size that is no multiple gets the Gluon kernel."""


@dataclass(frozen=True)
class MoeConfig:
    """`slots` picks the kernels: 8 for decode, 16 to 128 for the grouped GEMMs."""

    slots: int = 8
    # Routing in one launch.
    router_warps: int = 16
    lone_token: bool = False  # with one token, each block of gate/up routes for itself
    # Decode.
    up_rows: int = 32
    up_warps: int = 8
    up_chunk: int = 128
    up_registers: int = 128
    up_stages: int = 0  # of the CuTe DSL kernel's ring; 0 picks the Gluon kernel
    prefetch_down: bool = False
    down_tiles: int = 1
    down_warps: int = 8
    down_chunk: int = 128
    down_cute: bool = False  # the CuTe DSL kernel, which takes only `down_warps`
    down_sets: int = 2  # of registers in the Gluon kernel, which loads into all but one
    router_fused: bool = True  # False routes in three launches, as for more tokens
    # Grouped GEMMs.
    wgmma: bool = False  # Hopper only
    blocks: int = 132  # one for each SM
    turns_per_block: int = 4  # of the down projection, 256 rows each
    up_span: int = 2  # chunks in a stage of the ring: 1 or, up to 64 slots, 2
    down_span: int = 2
    combine_parts: int = 5  # blocks of the last launch that share the tokens of some columns
    # Routing in three launches.
    router_tokens: int = 0  # of a block with a quarter of the rows; 0 picks small square tiles
    router_stages: int = 4  # of such a block


def candidates(tokens: int, arch: int) -> list[MoeConfig]:
    """The configs worth timing on a chip (90, 100): a base, and changes to one kernel at a time."""
    decode = _decode_candidates(tokens, arch) if tokens <= DECODE_TOKENS else ()
    persistent = _persistent_candidates(tokens, arch) if tokens > 64 else ()
    return list(dict.fromkeys([*decode, *persistent]))


def _decode_candidates(tokens: int, arch: int) -> Iterator[MoeConfig]:
    gluon = MoeConfig(lone_token=tokens == 1, router_warps=16 if tokens == 1 else 8)
    gluon = replace(gluon, down_tiles=3 if 1 < tokens <= 64 else 1)
    # With 8 warps, two blocks of down share one SM while others idle, unless 128 tokens fill it.
    cute = replace(gluon, up_stages=3, down_cute=True, down_warps=12 if tokens <= 96 else 8)
    lone = replace(gluon, up_rows=16, down_warps=4, down_chunk=256)
    base = lone if tokens == 1 else cute
    yield from (base, gluon, cute)
    # On Hopper the Gluon kernels win only with a lone token.
    in_gluon = tokens == 1 or arch >= 100

    ups = [(16, 8, 128, 128, 3), (32, 8, 128, 128, 2), (32, 4, 128, 128, 2)] * (tokens > 1)
    ups += in_gluon * [
        *((32, 8, 128, 128, 0), (32, 16, 128, 128, 0), (16, 8, 128, 128, 0), (16, 8, 256, 255, 0)),
        *((32, 4, 128, 168, 0), (32, 4, 256, 255, 0), (64, 8, 128, 255, 0), (16, 4, 256, 168, 0)),
    ]
    for rows, warps, chunk, registers, stages in ups:
        up = replace(base, up_rows=rows, up_warps=warps, up_chunk=chunk)
        yield replace(up, up_registers=registers, up_stages=stages)

    if 4 < tokens <= 32:
        yield replace(base, down_warps=16)
    downs = [(1, 4, 256, 2), (1, 8, 256, 2)]
    downs += [(2, 8, 128, 2), (3, 8, 128, 2)] * (tokens <= 64)
    downs += [(3, 8, 128, 3), (3, 16, 128, 2)] * (tokens <= 8)
    for tiles, warps, chunk, sets in downs * in_gluon:
        down = replace(base, down_tiles=tiles, down_warps=warps, down_chunk=chunk)
        yield replace(down, down_sets=sets, down_cute=False)

    if tokens == 1:
        yield from (replace(base, prefetch_down=True), replace(base, lone_token=False))
    if tokens <= FUSED_ROUTING_TOKENS:
        yield replace(base, router_warps=24 - base.router_warps)
    if 16 <= tokens <= FUSED_ROUTING_TOKENS:
        yield replace(base, router_fused=False)


def _persistent_candidates(tokens: int, arch: int) -> Iterator[MoeConfig]:
    # Under even routing an expert gets a 32nd of the tokens.
    if tokens <= 512:
        base = MoeConfig(32, wgmma=True, router_tokens=64, router_stages=6)
    elif tokens <= 1024:
        base = MoeConfig(64, wgmma=True, router_tokens=128)
    else:
        base = MoeConfig(128, wgmma=True, up_span=1, down_span=1, router_tokens=128)
    if arch >= 100:
        base = replace(base, wgmma=False, blocks=148, combine_parts=6, router_stages=4)
        base = replace(base, router_tokens=0)
        yield from (base, replace(base, router_tokens=64), replace(base, up_span=1, down_span=1))
        return

    yield from (base, replace(base, up_span=1, down_span=1), replace(base, turns_per_block=8))
    if tokens > 1024:
        yield replace(base, router_tokens=256, router_stages=3)
    elif tokens > 512:
        yield replace(base, router_tokens=64, router_stages=6)
    else:
        yield replace(base, slots=64)
