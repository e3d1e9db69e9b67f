"""The launch after the persistent GEMMs: each token's weighted sum of its experts.

A block keeps its rows of the shared expert's down projection in registers, and takes TURN tokens at
a time. All else comes through a ring, even the rows to fetch: an SM's loads return in order, so to
wait for a plain one would be to wait for every copy before it.
"""

from typing import Any, NamedTuple

from glmpatch_kernels._device import (
    along,
    multiply,
    product_layout,
    relabel,
    tile_layout,
    wait_for_inputs,
)
from glmpatch_kernels._dialect import async_copy, gl, jit
from glmpatch_kernels.nvfp4_moe._fp4 import TOP_K, WIDTH
from glmpatch_kernels.nvfp4_moe._routing import SharedExpert, TopK

TURN = gl.constexpr(8)  # tokens
WARPS = gl.constexpr(4)  # with 32 columns each
STAGES = gl.constexpr(5)
_PAIRS = gl.constexpr(TURN * TOP_K)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_LINE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_INPUTS = gl.constexpr(gl.SwizzledSharedLayout(32, 1, 2, [1, 0]))


class _Ring(NamedTuple):
    """Shared memory. A block's nth turn lies in stage n % STAGES."""

    outputs: Any  # BF16 [STAGES, pairs, columns]: the experts'
    inputs: Any  # BF16 [STAGES, TURN, WIDTH]: the shared expert's activation
    weights: Any  # FP32 [STAGES, pairs]
    rows: Any  # int32 [STAGES, pairs]: of the turn that is fetched during this one


@jit
def _first_token(n):
    return (n * gl.num_programs(1) + gl.program_id(1)) * TURN


@jit
def _fetch(ring, n, rows, sources, HIDDEN: gl.constexpr, LAYOUT: gl.constexpr):
    """Start to copy the nth turn, whose pairs have `rows`. Tokens past the last get zeros."""
    expert_outputs, shared, topk, tokens = sources
    stage, first, later = n % STAGES, _first_token(n), _first_token(n + STAGES - 1)
    places = expert_outputs + rows.to(gl.int64)[:, None] * HIDDEN
    real = first + along(0, _PAIRS, LAYOUT, 2) // TOP_K < tokens
    async_copy.async_load(ring.outputs.index(stage), places + along(1, 32 * WARPS, LAYOUT, 2), real)

    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [WARPS, 1], [1, 0])
    token = first + along(0, TURN, ROWS, 2)
    places = shared.intermediate + token * WIDTH + along(1, WIDTH, ROWS, 2)
    async_copy.async_load(ring.inputs.index(stage), places, token < tokens)

    pair = gl.arange(0, _PAIRS, gl.BlockedLayout([4], [32], [WARPS], [0]))
    places = topk.weights + first * TOP_K + pair
    async_copy.async_load(ring.weights.index(stage), places, first + pair // TOP_K < tokens)
    places = topk.rows + later * TOP_K + pair
    async_copy.async_load(ring.rows.index(stage), places, later + pair // TOP_K < tokens)
    async_copy.commit_group()


@jit(do_not_specialize=["tokens"])
def combine_rows(
    expert_outputs, shared: SharedExpert, topk: TopK, out, tokens, HIDDEN: gl.constexpr
):
    """out [T, HIDDEN]: each token's experts, in order, plus the shared expert's down projection."""
    COLUMNS: gl.constexpr = 32 * WARPS
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    # Of [pairs, columns]: a thread has 8 columns of all of a token's pairs.
    LANES: gl.constexpr = [8 // WARPS, 4 * WARPS]
    LAYOUT: gl.constexpr = gl.BlockedLayout([TOP_K, 8], LANES, [WARPS, 1], [1, 0])
    BY_PAIR: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    SUMS: gl.constexpr = gl.BlockedLayout([1, 8], LANES, [WARPS, 1], [1, 0])
    ring = _Ring(
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, _PAIRS, COLUMNS], _PLAIN),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, TURN, WIDTH], _INPUTS),
        gl.allocate_shared_memory(gl.float32, [STAGES, _PAIRS], _LINE),
        gl.allocate_shared_memory(gl.int32, [STAGES, _PAIRS], _LINE),
    )
    first_column = gl.program_id(0) * COLUMNS
    sources = (expert_outputs + first_column, shared, topk, tokens)
    early = ()
    for i in gl.static_range(STAGES - 1):
        pair = _first_token(i) * TOP_K + gl.arange(0, _PAIRS, BY_PAIR)
        early += (gl.load(topk.rows + pair, pair // TOP_K < tokens, 0, cache_modifier=".cg"),)
    row = first_column + along(0, WARPS, TILE) * 32 + along(1, 32, TILE)
    w2 = gl.load(shared.w2 + row * WIDTH + along(2, WIDTH, TILE), cache_modifier=".cg")
    wait_for_inputs()
    for i in gl.static_range(STAGES - 1):
        _fetch(ring, i, early[i], sources, HIDDEN, LAYOUT)

    for n in range(gl.cdiv(tokens - _first_token(0), gl.num_programs(1) * TURN)):
        stage = n % STAGES
        async_copy.wait_group(STAGES - 2)
        gl.barrier()  # This turn has arrived, and no thread reads the one before any more.
        _fetch(ring, n + STAGES - 1, ring.rows.index(stage).load(BY_PAIR), sources, HIDDEN, LAYOUT)
        inputs = ring.inputs.index(stage).load(gl.SliceLayout(0, TILE))[None, :, :]
        product = gl.zeros([WARPS, 32, TURN], gl.float32, product_layout(WARPS))
        product = multiply(w2, inputs.broadcast_to(WARPS, TURN, WIDTH), product, 8)
        weights = ring.weights.index(stage).load(BY_PAIR)[:, None]
        terms = ring.outputs.index(stage).load(LAYOUT).to(gl.float32) * weights
        total = relabel(gl.sum(terms.reshape(TURN, TOP_K, COLUMNS), 1), SUMS)
        total += gl.convert_layout(product.reshape(COLUMNS, TURN).permute(1, 0), SUMS)
        token = _first_token(n) + along(0, TURN, SUMS, 2)
        places = out + token.to(gl.int64) * HIDDEN + first_column + along(1, COLUMNS, SUMS, 2)
        gl.store(places, total.to(gl.bfloat16), mask=token < tokens)
    async_copy.wait_group(0)
