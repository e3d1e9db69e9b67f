"""The experts for large batches: persistent grouped GEMMs, whose warps each have one role.

A block's first four warps only fetch, into a ring of stages: weights by the bulk copy engine, and
scales and activations by asynchronous copies. Two further *groups* of four warps each expand 128
stored rows straight into MMA registers. They meet only at the ring's barriers, so one expands or
stores while the other multiplies, and the ring stays full from one tile to the next.

A *tile* is an item and some of its expert's rows. Its MMAs are as wide as the item needs, in
steps of `grain`. Activations arrive already in `pair_order` and `mma_order`.
"""

from typing import Any, NamedTuple

import torch
import triton

from glmpatch_kernels._device import (
    along,
    index_of,
    mma_order,
    prefetch_to_l2,
    relabel,
    tile_layout,
    wait_for_inputs,
)
from glmpatch_kernels._dialect import INTERPRETED, async_copy, gl, hopper, jit, mma_v2
from glmpatch_kernels.nvfp4_moe._fp4 import (
    SHORTFALL,
    WIDTH,
    Nvfp4,
    block_scales,
    expand_runs,
    pair_order,
    scale_place,
    swiglu,
)
from glmpatch_kernels.nvfp4_moe._routing import Items, grain

if INTERPRETED:
    from triton.tools.tensor_descriptor import TensorDescriptor
else:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

_CHUNK = gl.constexpr(128)  # of K
_ROWS = gl.constexpr(256)  # stored ones in a chunk, half for each group
_VALUES = gl.constexpr(gl.NVMMASharedLayout(64, 32))
_INPUTS = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_LINE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_STORED = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
# Warp w has rows 32 w to 32 w + 31, as two warp tiles.
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], [16, 0]],
        [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        [[32, 0], [64, 0]],
        [],
        [128, 16],
    )
)


class Ring(NamedTuple):
    """Shared memory. A block's nth *span*, of one or two chunks, lies in stage n % STAGES."""

    words: Any  # int32 [chunks, 256, 16]
    scales: Any  # int16 [chunks, 1024]: for each group, two tiles as they are stored
    inputs: Any  # BF16 [2 x chunks, SLOTS, 64]
    full: Any  # barriers [STAGES, 1]: the span has arrived
    empty: Any  # barriers [STAGES, 1]: both groups are done with it


def boxes_of(packed: torch.Tensor) -> Any:
    """Every expert's packed values, for the copy engine to fetch a chunk at a time."""
    words = packed.flatten(0, 1).view(torch.int32)
    return TensorDescriptor.from_tensor(words, [256, 16], *([] if INTERPRETED else [_VALUES.value]))


def most_stages(slots: int, span: int, resident: bool) -> int:
    """That fit in shared memory. Down's activations are `resident`, for two tiles."""
    weights, inputs = 18, slots // 4  # KiB
    return ((226 - 4 * inputs) // weights if resident else 218 // (weights + inputs)) // span


@jit
def _new_ring(STAGES: gl.constexpr, SPAN: gl.constexpr, SLOTS: gl.constexpr, KEPT: gl.constexpr):
    ring = Ring(
        gl.allocate_shared_memory(gl.int32, [STAGES * SPAN, _ROWS, 16], _VALUES),
        gl.allocate_shared_memory(gl.int16, [STAGES * SPAN, 1024], _LINE),
        gl.allocate_shared_memory(gl.bfloat16, [2 * KEPT, SLOTS, 64], _INPUTS),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        # Each fetching thread arrives for its copies, and one once more for the copy engine's.
        hopper.mbarrier.init(ring.full.index(stage), 128 + 1)
        hopper.mbarrier.init(ring.empty.index(stage), 2)
    hopper.fence_async_shared()
    return ring


@jit
def _stage_and_phase(ring, n):
    n = gl.to_tensor(n).to(gl.uint32)
    return (n % ring.full.shape[0]).to(gl.int32), (n // ring.full.shape[0] % 2).to(gl.int32)


@jit
def _following(ring, place):
    """The stage and phase after `place`, without a division for the barrier's wait to wait for."""
    stage, phase = place
    last = stage == ring.full.shape[0] - 1
    return gl.where(last, 0, stage + 1), phase ^ last.to(gl.int32)


@jit
def _read_tile(items, size, wave, PARTS: gl.constexpr, CACHE: gl.constexpr = ""):
    """This block's tile in a wave: its expert, first row, count (0 for none) and part of PARTS.

    Items come widest first, so waves that run to and fro give all blocks about the same work.
    The fetching warps run ahead, and leave the record in L1 for the groups.
    """
    block, blocks = gl.program_id(0), gl.num_programs(0)
    tile = wave * blocks + gl.where(wave % 2 == 0, block, blocks - 1 - block)
    record, real = items.records + tile // PARTS * 3, tile // PARTS < size
    expert = gl.load(record, real, 0, cache_modifier=CACHE)
    first = gl.load(record + 1, real, 0, cache_modifier=CACHE)
    return expert, first, gl.load(record + 2, real, 0, cache_modifier=CACHE), tile % PARTS


@triton.constexpr_function
def _narrower(columns, slots):
    """The next width down. 48 takes two MMAs, which cost more than one of 64."""
    columns -= grain(slots)
    return 32 if columns == 48 else columns


@jit
def _at_width(WORK: gl.constexpr, arguments, ring, wave, tile, COLUMNS: gl.constexpr):
    """Call WORK with the narrowest width up to COLUMNS that holds the tile's rows, if any."""
    NARROWER: gl.constexpr = _narrower(COLUMNS, ring.inputs.shape[1])
    if tile[2] > NARROWER:
        WORK(ring, wave, tile, COLUMNS, *arguments)
    elif NARROWER > 0:
        _at_width(WORK, arguments, ring, wave, tile, NARROWER)


@jit
def _each_tile(WORK: gl.constexpr, arguments, work, PARTS: gl.constexpr):
    ring, items, size = work
    following = _read_tile(items, size, gl.to_tensor(0), PARTS)
    for wave in range((size * PARTS + gl.num_programs(0) - 1) // gl.num_programs(0)):
        tile, following = following, _read_tile(items, size, wave + 1, PARTS)
        _at_width(WORK, arguments, ring, wave, tile, ring.inputs.shape[1])
    if not INTERPRETED:
        # All warps end together, here. Triton would loop back to hand them further roles, and in
        # such a loop ptxas runs out of registers, and then waits for every MMA.
        gl.inline_asm_elementwise("barrier.sync 15; exit;", "=r", [], gl.int32, False, 1)


@jit
def _fetch_weights(ring, n, boxes, scales, row, chunk, K: gl.constexpr):
    """Wait for the nth span's stage, and start to fill it from stored row `row` and `chunk` on."""
    SPAN: gl.constexpr = ring.scales.shape[0] // ring.full.shape[0]
    stage, phase = _stage_and_phase(ring, n)
    hopper.mbarrier.wait(ring.empty.index(stage), phase ^ 1)  # passes at once in the first lap
    full = ring.full.index(stage)
    hopper.mbarrier.expect(full, SPAN * _ROWS * _CHUNK // 2)
    for i in gl.static_range(SPAN):
        box = ring.words.index(stage * SPAN + i)
        hopper.tma.async_load(boxes, [row, (chunk + i) * 16], full, box)
    pair = gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
    pairs = scales.to(gl.pointer_type(gl.int16)) + row * (K // 32) + chunk * 512
    pairs += pair // 512 * (K * 4) + pair % 512
    for i in gl.static_range(SPAN):
        async_copy.async_load(ring.scales.index(stage * SPAN + i), pairs + i * 512)
    return stage


@jit
def _fetch_inputs(ring, index, rows, wanted):
    """Start to copy a chunk from the pointers `rows` [columns, 1] into input buffer `index`."""
    for i in gl.static_range(2):
        buffer = ring.inputs.index(index * 2 + i).slice(0, rows.shape[0])
        async_copy.async_load(buffer, rows + along(1, 64, _GATHERED, 2) + i * 64, wanted)


@triton.constexpr_function
def _mma_layout(columns, wgmma):
    version, shape = ([3, 0], [16, columns, 16]) if wgmma else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [4, 1], shape)


@triton.constexpr_function
def _power_above(columns):
    return triton.next_power_of_2(columns)


@triton.constexpr_function
def _output_layout(columns):
    """Where `_in_source_order` leaves values, with a thread's 4 adjacent ones named first."""
    registers = [[0, 1], [0, 2], [1, 0], *([n, 0] for n in (8, 16, 32, 64) if n < columns)]
    lanes = [[2, 0], [4, 0], [0, 4], [0, 8], [0, 16]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 32], [0, 64]], [], [columns, 128])


@jit
def _zero(COLUMNS: gl.constexpr, WGMMA: gl.constexpr, RUNNING: gl.constexpr):
    product = gl.zeros([64, COLUMNS], gl.float32, _mma_layout(COLUMNS, WGMMA))
    if RUNNING:
        product = hopper.warpgroup_mma_init(product)
    return product


@jit
def _zeros(COLUMNS: gl.constexpr, WGMMA: gl.constexpr, RUNNING: gl.constexpr = False):
    """Products [64, COLUMNS]. A shape is a power of two, so three quarters take two tensors."""
    if COLUMNS % 3 == 0:
        products = (_zero(COLUMNS // 3 * 2, WGMMA, RUNNING), _zero(COLUMNS // 3, WGMMA, RUNNING))
    else:
        products = (_zero(COLUMNS, WGMMA, RUNNING),)
    return products


@jit
def _finished(products, BUT_LAST: gl.constexpr, WGMMA: gl.constexpr):
    """Wait for all MMAs, or for all BUT those of the LAST call of `_accumulate`."""
    if WGMMA:
        if len(products) == 1:
            products = (hopper.warpgroup_mma_wait(BUT_LAST * 1, [products[0]]),)
        else:
            products = hopper.warpgroup_mma_wait(BUT_LAST * 2, [products[0], products[1]])
    return products


@jit
def _accumulate(products, words, scales, inputs, WGMMA: gl.constexpr, NATIVE_FP4: gl.constexpr):
    """Start products += weights [64, 64] @ inputs^T."""
    weights = expand_runs(relabel(words, tile_layout(4, 2)), scales, 16, NATIVE_FP4, True)
    weights = mma_order(weights, 16).reshape(64, 64)
    results = ()
    for i in gl.static_range(len(products)):
        a = relabel(weights, gl.DotOperandLayout(0, products[i].type.layout, 2))
        b = inputs.slice(i * products[0].shape[1], products[i].shape[1]).permute((1, 0))
        if WGMMA:
            results += (hopper.warpgroup_mma(a, b, products[i], is_async=True),)
        else:
            b = b.load(gl.DotOperandLayout(1, products[i].type.layout, 2))
            results += (mma_v2(a, b, products[i]),)
    return results


@jit
def _read_scales(ring, index, row, NATIVE_FP4: gl.constexpr):
    PAIRS: gl.constexpr = tile_layout(4, 1)
    row += along(0, 4, PAIRS) * 32 + along(1, 16, PAIRS)
    places = scale_place(row, along(2, 4, PAIRS), _CHUNK)
    pairs = ring.scales.index(index).gather(places.reshape(places.numel), 0)
    return block_scales(relabel(pairs.reshape(places.shape), PAIRS), NATIVE_FP4)


@jit
def _read_chunk(ring, index, GROUP: gl.constexpr, NATIVE_FP4: gl.constexpr):
    words = ring.words.index(index).slice(GROUP * 128, 128).load(_WORDS)
    words = words.reshape(4, 2, 16, 4, 2, 2).permute(0, 2, 3, 5, 1, 4).reshape(4, 16, 8, 2, 2)
    upper = _read_scales(ring, index, GROUP * 128, NATIVE_FP4)
    return words.split(), upper, _read_scales(ring, index, GROUP * 128 + 16, NATIVE_FP4)


@jit
def _multiply_span(
    first,
    second,
    ring,
    place,
    kept,
    before,
    GROUP: gl.constexpr,
    WGMMA: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """Add the span at `place` to the products of the first and of the last 16 of every 32 rows.

    Its inputs are in the buffers from `kept` on. If MMAs may still be running, `before` is their
    stage, which this releases unless it is negative.
    """
    SPAN: gl.constexpr = ring.scales.shape[0] // ring.full.shape[0]
    stage, phase = place
    # Asynchronous copies that a barrier has counted reach the tensor cores without a proxy fence.
    hopper.mbarrier.wait(ring.full.index(stage), phase)
    chunks = ()
    for i in gl.static_range(SPAN):
        chunks += (_read_chunk(ring, stage * SPAN + i, GROUP, NATIVE_FP4),)
    # Four batches of MMAs to a chunk. Each is expanded while the one before it runs.
    for i in gl.static_range(2 * SPAN):
        inputs = ring.inputs.index(kept * 2 + i)
        words, upper_scales, lower_scales = chunks[i // 2]
        upper, lower = words[i % 2].split()
        if i > 0 or before is not None:  # A needless wait would hide that a product is zero.
            first = _finished(first, True, WGMMA)
        first = _accumulate(first, upper, upper_scales[i % 2], inputs, WGMMA, NATIVE_FP4)
        if i > 0 or before is not None:
            second = _finished(second, True, WGMMA)
        if i == 0 and before is not None:
            hopper.mbarrier.arrive(ring.empty.index(gl.maximum(before, 0)), pred=before >= 0)
        second = _accumulate(second, lower, lower_scales[i % 2], inputs, WGMMA, NATIVE_FP4)
    return first, second


@jit
def _finish_span(first, second, ring, stage, WGMMA: gl.constexpr):
    first, second = _finished(first, 0, WGMMA), _finished(second, 0, WGMMA)
    hopper.mbarrier.arrive(ring.empty.index(stage))
    return first, second


@jit
def _in_source_order(first, second):
    """Both halves as [columns, 128], with the stored rows' shuffle undone."""
    both = gl.join(first, second).reshape(4, 2, 8, first.shape[1], 2)
    return both.permute(3, 0, 2, 4, 1).reshape(first.shape[1], 128)


@jit
def _fetch_gate_up(
    ring,
    wave,
    tile,
    COLUMNS: gl.constexpr,
    reordered,
    tokens,
    boxes,
    w13,
    HIDDEN: gl.constexpr,
):
    SPAN: gl.constexpr = ring.scales.shape[0] // ring.full.shape[0]
    expert, first, count, part = tile
    slot = along(0, _power_above(COLUMNS), _GATHERED, 2)
    token = gl.load(tokens + first + slot, slot < count, 0, cache_modifier=".cg")
    rows = reordered + token.to(gl.int64) * HIDDEN
    row = expert * (2 * WIDTH) + part * _ROWS
    for span in range(HIDDEN // _CHUNK // SPAN):
        n = wave * (HIDDEN // _CHUNK // SPAN) + span
        stage = _fetch_weights(ring, n, boxes, w13.scales, row, span * SPAN, HIDDEN)
        for i in gl.static_range(SPAN):
            _fetch_inputs(ring, stage * SPAN + i, rows + (span * SPAN + i) * _CHUNK, slot < count)
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@jit
def _gate_up(
    ring,
    wave,
    tile,
    COLUMNS: gl.constexpr,
    GROUP: gl.constexpr,
    global_scales,
    intermediate,
    HIDDEN: gl.constexpr,
    WGMMA: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    SPAN: gl.constexpr = ring.scales.shape[0] // ring.full.shape[0]
    expert, first_row, count, part = tile
    global_scales += expert * 3
    gate_scale, up_scale = gl.load(global_scales), gl.load(global_scales + 1)
    down_scale = gl.load(global_scales + 2)
    # If MMAs run on into a loop's next turn, ptxas keeps their registers from all other loops.
    SLOTS: gl.constexpr = ring.inputs.shape[1]
    RUN_ON: gl.constexpr = WGMMA and (SLOTS < 128 or COLUMNS > 64)
    place, last = _stage_and_phase(ring, wave * (HIDDEN // _CHUNK // SPAN)), gl.to_tensor(-1)
    first, second = _zeros(COLUMNS, WGMMA, RUN_ON), _zeros(COLUMNS, WGMMA, RUN_ON)
    for _ in range(HIDDEN // _CHUNK // SPAN):
        before = last if RUN_ON else None
        first, second = _multiply_span(
            first, second, ring, place, place[0] * SPAN, before, GROUP, WGMMA, NATIVE_FP4
        )
        last, place = place[0], _following(ring, place)
        if not RUN_ON:
            first, second = _finish_span(first, second, ring, last, WGMMA)
    if RUN_ON:
        first, second = _finish_span(first, second, ring, last, WGMMA)

    gate_scale, up_scale = gate_scale * SHORTFALL, up_scale * SHORTFALL * (down_scale * SHORTFALL)
    # In `mma_order`, two groups take turns through a chunk's 128 channels, four at a time.
    column = along(1, 64, _STORED, 2)
    channels = intermediate + first_row * WIDTH + part * 128
    channels += GROUP * 4 + column // 4 * 8 + column % 4
    for i in gl.static_range(len(first)):
        up, gate = _in_source_order(first[i], second[i]).reshape(first[i].shape[1], 64, 2).split()
        y = pair_order(swiglu(gate * gate_scale, up * up_scale).to(gl.bfloat16), NATIVE_FP4)
        y = y.reshape(y.shape[0], 2, 16, 2).permute(0, 2, 1, 3).reshape(y.shape)
        slot = i * first[0].shape[1] + along(0, y.shape[0], _STORED, 2)
        gl.store(channels + slot * WIDTH, gl.convert_layout(y, _STORED), mask=slot < count)


@jit
def _fetch_down(
    ring,
    wave,
    tile,
    COLUMNS: gl.constexpr,
    intermediate,
    boxes,
    scales,
    HIDDEN: gl.constexpr,
    TURNS: gl.constexpr,
):
    SPAN: gl.constexpr = ring.scales.shape[0] // ring.full.shape[0]
    # With no more chunks than this, a free stage shows that the tile before last is done with the
    # input buffer that is filled beside it.
    gl.static_assert(ring.scales.shape[0] <= 2 * TURNS + 2)
    expert, first, count, part = tile
    slot = along(0, _power_above(COLUMNS), _GATHERED, 2)
    rows = intermediate + first * WIDTH + slot * WIDTH
    for span in range(2 * TURNS // SPAN):
        n, chunk = wave * (2 * TURNS // SPAN) + span, span * SPAN
        row = expert * HIDDEN + (part * TURNS + chunk // 2) * _ROWS
        stage = _fetch_weights(ring, n, boxes, scales, row, chunk % 2, WIDTH)
        if chunk < 2:
            for i in gl.static_range(SPAN):
                buffer = wave % 2 * 2 + chunk + i
                _fetch_inputs(ring, buffer, rows + (chunk + i) * _CHUNK, slot < count)
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@jit
def _down(
    ring,
    wave,
    tile,
    COLUMNS: gl.constexpr,
    GROUP: gl.constexpr,
    expert_outputs,
    HIDDEN: gl.constexpr,
    TURNS: gl.constexpr,
    WGMMA: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    SPAN: gl.constexpr = ring.scales.shape[0] // ring.full.shape[0]
    _, first_row, count, part = tile
    outputs = expert_outputs + first_row.to(gl.int64) * HIDDEN + part * TURNS * _ROWS + GROUP * 128
    place = _stage_and_phase(ring, wave * (2 * TURNS // SPAN))
    for turn in range(TURNS):
        # From the turn, or the MMAs' descriptors would be computed before the loop and spilled.
        kept = (wave * TURNS + turn) // TURNS % 2 * 2
        first, second, last = _zeros(COLUMNS, WGMMA), _zeros(COLUMNS, WGMMA), None
        for j in gl.static_range(2 // SPAN):
            first, second = _multiply_span(
                first, second, ring, place, kept + j, last, GROUP, WGMMA, NATIVE_FP4
            )
            last, place = place[0], _following(ring, place)
        first, second = _finish_span(first, second, ring, last, WGMMA)
        for i in gl.static_range(len(first)):
            y = _in_source_order(first[i], second[i]).to(gl.bfloat16)
            y = relabel(y, _output_layout(y.shape[0]))
            # What is the same in every lane comes last, so that it becomes each store's own offset.
            own, common = index_of(y, 0) & 6, (index_of(y, 0) & -7) + i * first[0].shape[1]
            places = outputs + turn * _ROWS + (own * HIDDEN + index_of(y, 1))
            gl.store(places + common * HIDDEN, y, mask=common < count - own)


@jit
def _group(MULTIPLY: gl.constexpr, results, work, PARTS: gl.constexpr, GROUP: gl.constexpr):
    _each_tile(MULTIPLY, (GROUP,) + results, work, PARTS)  # noqa: RUF005


@jit
def _in_roles(
    FETCH: gl.constexpr, sources, MULTIPLY: gl.constexpr, results, ring, items, PARTS: gl.constexpr
):
    """Run FETCH on the first four warps, and MULTIPLY on each group, for each tile."""
    size = gl.load(items.size, cache_modifier=".cg")
    work = (ring, items, size)
    gl.warp_specialize(
        [
            (_each_tile, (FETCH, sources, work, PARTS)),
            (_group, (MULTIPLY, results, work, PARTS, 0)),
            (_group, (MULTIPLY, results, work, PARTS, 1)),
        ],
        [4, 4],
        [224, 224],
    )


@jit
def gate_up_tiles(
    reordered,
    boxes,
    w13: Nvfp4,
    global_scales,
    items: Items,
    intermediate,
    HIDDEN: gl.constexpr,
    SLOTS: gl.constexpr,
    SPAN: gl.constexpr,
    STAGES: gl.constexpr,
    WGMMA: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """intermediate [rows, WIDTH], reordered, and with down's global scale."""
    ring = _new_ring(STAGES, SPAN, SLOTS, STAGES * SPAN)
    wait_for_inputs()
    _in_roles(
        _fetch_gate_up,
        (reordered, items.tokens, boxes, w13, HIDDEN),
        _gate_up,
        (global_scales, intermediate, HIDDEN, WGMMA, NATIVE_FP4),
        *(ring, items, 2 * WIDTH // _ROWS),
    )


@jit
def down_tiles(
    intermediate,
    boxes,
    w2: Nvfp4,
    items: Items,
    expert_outputs,
    HIDDEN: gl.constexpr,
    SLOTS: gl.constexpr,
    SPAN: gl.constexpr,
    STAGES: gl.constexpr,
    TURNS: gl.constexpr,
    WGMMA: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """expert_outputs [rows, HIDDEN]. A tile keeps its item's activations for TURNS turns."""
    ROWS: gl.constexpr = TURNS * _ROWS
    gl.static_assert((WIDTH == 2 * _CHUNK) & (HIDDEN % ROWS == 0) & (TURNS >= 2))
    ring = _new_ring(STAGES, SPAN, SLOTS, 4)
    # The items were complete before the previous kernel started its work.
    size = gl.load(items.size, cache_modifier=".cg")
    expert, _, _, part = _read_tile(items, size, gl.to_tensor(0), HIDDEN // ROWS, ".cg")
    row = expert * HIDDEN + part * ROWS
    EARLY: gl.constexpr = min(TURNS, 4) * _ROWS
    prefetch_to_l2(w2.packed + row * (WIDTH // 2), EARLY * (WIDTH // 2))
    prefetch_to_l2(w2.scales + row * (WIDTH // 16), EARLY * (WIDTH // 16))
    wait_for_inputs()
    _in_roles(
        _fetch_down,
        (intermediate, boxes, w2.scales, HIDDEN, TURNS),
        _down,
        (expert_outputs, HIDDEN, TURNS, WGMMA, NATIVE_FP4),
        *(ring, items, HIDDEN // ROWS),
    )
