"""The experts for small batches, where reading the weights is all the cost.

Weights take the MMA's 16 rows and an item's 8 slots its columns. `intermediate` is BF16
[items, 8, WIDTH] in `pair_order`, and carries the routing weight and down's global scale.
"""

from glmpatch_kernels._device import (
    along,
    halves,
    index_of,
    multiply,
    prefetch_to_l2,
    product_layout,
    relabel,
    split_rows,
    sum_over_warps,
    tile_layout,
    wait_for_inputs,
)
from glmpatch_kernels._dialect import gl, jit, mma_v2
from glmpatch_kernels.nvfp4_moe._fp4 import (
    RUN,
    SHORTFALL,
    TOP_K,
    WIDTH,
    Nvfp4,
    expand,
    load_tile,
    pair_place,
    swiglu,
    tile_pointers,
)
from glmpatch_kernels.nvfp4_moe._routing import (
    Router,
    SharedExpert,
    Table,
    score_layout,
    select_experts,
)


@jit
def _words(activations, first_word, CHUNK: gl.constexpr):
    """Pointers to CHUNK BF16 values of each slot, as int32."""
    words = first_word + along(2, CHUNK // 2, first_word.type.layout)
    return activations.to(gl.pointer_type(gl.int32)) + words


@jit
def _route_lone_token(logits, router, table, EXPERTS: gl.constexpr, WARPS: gl.constexpr):
    """This block's expert and weight, worked out here: for one token a table costs more."""
    item = gl.program_id(1)
    every = along(1, EXPERTS, score_layout(EXPERTS, WARPS), 2)
    biases = gl.load(router.bias + every)
    wait_for_inputs()
    topk_place, routing_weights = select_experts(
        gl.load(logits + every), biases, router.routed_scale
    )
    expert = gl.max(gl.max(gl.where(topk_place == item, every, 0), 1), 0)
    routing_weight = gl.sum(gl.sum(gl.where(topk_place == item, routing_weights, 0.0), 1), 0)
    if gl.program_id(0) == 0:
        gl.store(table.size, TOP_K)
        gl.store(table.experts + item, expert)
        gl.store(table.routing_weights + item * 8, routing_weight)
        gl.store(table.pairs + item * 8 + every, gl.where(every == 0, item, -1), mask=every < 8)
    return expert, routing_weight


@jit
def gate_up_gemv(
    reordered,
    w13: Nvfp4,
    w2: Nvfp4,
    global_scales,
    router: Router,
    logits,
    table: Table,
    intermediate,
    hidden_size,
    HIDDEN: gl.constexpr,
    EXPERTS: gl.constexpr,
    ROWS: gl.constexpr,
    WARPS: gl.constexpr,
    CHUNK: gl.constexpr,
    LONE_TOKEN: gl.constexpr,
    PREFETCH_DOWN: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """A block takes ROWS stored rows of one item and splits K among its warps."""
    STRIDE: gl.constexpr = WARPS * CHUNK
    gl.static_assert(HIDDEN % STRIDE == 0)
    TILE: gl.constexpr = tile_layout(WARPS, RUN // 2)
    PRODUCT: gl.constexpr = product_layout(WARPS)
    tile, item = gl.program_id(0), gl.program_id(1)
    warp = along(0, WARPS, TILE)
    pointers = tile_pointers(w13, tile * ROWS + along(1, ROWS, TILE) + warp * 0, HIDDEN, CHUNK)
    if LONE_TOKEN:
        expert, routing_weight = _route_lone_token(logits, router, table, EXPERTS, WARPS)
        token = along(1, 8, TILE) * 0
        size = TOP_K
    else:
        wait_for_inputs()
        # Volatile keeps them ahead of the branch, in one round trip. Past the end they are junk.
        size = gl.load(table.size)
        expert = gl.load(table.experts + item, volatile=True)
        pair = gl.load(table.pairs + item * 8 + along(1, 8, TILE), volatile=True)
        routing_weight = gl.load(table.routing_weights + item * 8 + along(2, 8, PRODUCT))
        token = gl.where(pair < 0, gl.load(table.pairs + item * 8, volatile=True), pair) // TOP_K
    if item < size:
        first_row = expert * (2 * WIDTH)
        x_rows = _words(reordered, token * (HIDDEN // 2) + warp * (CHUNK // 2), CHUNK)
        packed, inputs = load_tile(pointers, first_row, warp * CHUNK, HIDDEN), gl.load(x_rows)
        if PREFETCH_DOWN:
            # DRAM would idle between the two kernels: queue this block's part of the next one's.
            PART: gl.constexpr = HIDDEN * ROWS // 2
            start = (expert * (2 * WIDTH // ROWS) + tile).to(gl.int64) * PART
            prefetch_to_l2(w2.packed + start // 2, PART // 2)
            prefetch_to_l2(w2.scales + start // 16, PART // 16)
        gate_scale = gl.load(global_scales + expert * 3) * SHORTFALL
        up_scale = gl.load(global_scales + expert * 3 + 1) * SHORTFALL
        up_scale *= gl.load(global_scales + expert * 3 + 2) * SHORTFALL

        product = gl.zeros([WARPS, ROWS, 8], gl.float32, PRODUCT)
        # Two sets of registers take turns. The compiler does not know `hidden_size`: without
        # real branches around the products, the assembler would sink each load to its use.
        other, other_inputs = packed, inputs
        for k in range(0, HIDDEN, 2 * STRIDE):
            if k + STRIDE < HIDDEN:
                other = load_tile(pointers, first_row, warp * CHUNK + k + STRIDE, HIDDEN)
                other_inputs = gl.load(x_rows + (k + STRIDE) // 2)
            if k < hidden_size:
                product = multiply(expand(packed, NATIVE_FP4), halves(inputs), product, RUN)
            if k + 2 * STRIDE < HIDDEN:
                packed = load_tile(pointers, first_row, warp * CHUNK + k + 2 * STRIDE, HIDDEN)
                inputs = gl.load(x_rows + k // 2 + STRIDE)
            if k + STRIDE < hidden_size:
                product = multiply(expand(other, NATIVE_FP4), halves(other_inputs), product, RUN)

        # Of every 16 stored rows, the first 8 are up and the others their gates.
        product *= gl.where(index_of(product, 1) % 16 < 8, up_scale * routing_weight, gate_scale)
        paired = product.reshape(WARPS, ROWS // 16, 2, 8, 8).permute(0, 1, 3, 2, 4)
        up, gate = split_rows(sum_over_warps(paired.reshape(WARPS, ROWS, 8)))
        y = swiglu(gate, up)
        # `down_gemv` spreads slots over tokens with an MMA, where one token's NaN would reach all.
        # The shared expert still hands that token its NaN.
        y = gl.where(gl.abs(y) < 1e30, y, 0.0)
        place = tile * (ROWS // 2) + index_of(y, 0)
        channel = pair_place(place // 16 * 16 + place % 8 * 2 + place % 16 // 8, NATIVE_FP4)
        gl.store(intermediate + (item * 8 + index_of(y, 1)) * WIDTH + channel, y.to(gl.bfloat16))


@jit
def _output_column(stored_row):
    return stored_row // 32 * 32 + stored_row % 8 * 4 + stored_row % 32 // 8


@jit
def _read_item(table, item, size):
    """For items [warps, 1, 1]: the clamped item, its expert, and its tokens [warps, 8, 1] or -1."""
    within = gl.minimum(item, size - 1)
    slots = table.pairs + within * 8 + along(1, 8, item.type.layout)
    # Read past L1, since this may run while the previous kernel is still going.
    expert = gl.load(table.experts + within, cache_modifier=".cg")
    return within, expert, gl.load(slots, mask=item < size, other=-1, cache_modifier=".cg")


@jit
def _load_rows(pointers, expert, k, HIDDEN: gl.constexpr):
    tiles = ()
    for i in gl.static_range(len(pointers)):
        tiles += (load_tile(pointers[i], expert * HIDDEN, k, WIDTH),)
    return tiles


@jit
def _load_slots(intermediate, item, pair, CHUNK: gl.constexpr):
    k = index_of(pair, 0) % (WIDTH // CHUNK) * (CHUNK // 2)
    # Empty slots read the first slot again, which costs no traffic.
    slot = gl.where(pair < 0, 0, index_of(pair, 1))
    return gl.load(_words(intermediate, (item * 8 + slot) * (WIDTH // 2) + k, CHUNK))


@jit
def _slot_selector(pair, TOKENS: gl.constexpr):
    """The 0/1 matrix [warps, 2 x 8 slots, TOKENS] that `_add_to_tokens` multiplies by."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, product_layout(pair.shape[0]), 2)
    twice = gl.join(pair, pair).permute(0, 3, 1, 2).reshape(pair.shape[0], 16, 1)
    token = gl.convert_layout(twice, OPERAND) >> 3
    return gl.where(token == along(2, TOKENS, OPERAND), 1.0, 0.0).to(gl.bfloat16)


@jit
def _add_to_tokens(total, y, selector):
    """Add slots y [warps, 16, 8] to their tokens' columns. Two BF16 parts carry 16 bits of y."""
    high = y.to(gl.bfloat16)
    low = (y - high.to(gl.float32)).to(gl.bfloat16)
    parts = gl.join(high, low).permute(0, 1, 3, 2).reshape(y.shape[0], 16, 16)
    return mma_v2(relabel(parts, gl.DotOperandLayout(0, total.type.layout, 2)), selector, total)


@jit(do_not_specialize=["tokens"])
def down_gemv(
    intermediate,
    w2: Nvfp4,
    shared: SharedExpert,
    table: Table,
    out,
    tokens,
    HIDDEN: gl.constexpr,
    TOKENS: gl.constexpr,
    TILES: gl.constexpr,
    WARPS: gl.constexpr,
    CHUNK: gl.constexpr,
    TABLE_IS_EARLY: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """A block owns 16 x TILES output columns of every token, and deals the items to its warps.

    Sums stay in registers and are added in a fixed order, so there are no atomics and no buffer.
    """
    gl.static_assert(TOP_K == 8)
    SPLITS: gl.constexpr = WIDTH // CHUNK
    AT_ONCE: gl.constexpr = WARPS // SPLITS
    TILE: gl.constexpr = tile_layout(WARPS, RUN // 2)
    PRODUCT: gl.constexpr = product_layout(WARPS)
    first_row = gl.program_id(0) * TILES * 16
    warp = along(0, WARPS, TILE)
    k = warp % SPLITS * CHUNK

    # The shared expert's activation was complete before the previous kernel started its work.
    SHARED_RUN: gl.constexpr = 4 if WARPS == 16 else 8
    SHARED: gl.constexpr = tile_layout(WARPS, SHARED_RUN)
    shared_k = along(0, WARPS, SHARED) * (WIDTH // WARPS) + along(2, WIDTH // WARPS, SHARED)
    token = gl.minimum(along(1, TOKENS, SHARED), tokens - 1)
    shared_inputs = gl.load(shared.intermediate + token * WIDTH + shared_k, cache_modifier=".cg")
    totals, pointers = (), ()
    for i in gl.static_range(TILES):
        column = _output_column(first_row + i * 16 + along(1, 16, SHARED))
        weights = gl.load(shared.w2 + column * WIDTH + shared_k)
        zeros = gl.zeros([WARPS, 16, TOKENS], gl.float32, PRODUCT)
        totals += (multiply(weights, shared_inputs, zeros, SHARED_RUN),)
        rows = first_row + i * 16 + along(1, 16, TILE) + warp * 0
        pointers += (tile_pointers(w2, rows, WIDTH, CHUNK),)

    if not TABLE_IS_EARLY:
        wait_for_inputs()
    size = gl.load(table.size, cache_modifier=".cg")
    item, expert, pair = _read_item(table, warp // SPLITS, size)
    next_item, next_expert, next_pair = _read_item(table, warp // SPLITS + AT_ONCE, size)
    tiles = _load_rows(pointers, expert, k, HIDDEN)
    if TABLE_IS_EARLY:
        wait_for_inputs()
    inputs = _load_slots(intermediate, item, pair, CHUNK)

    # Weights are loaded one round ahead, and so the table two.
    for start in range(0, size, AT_ONCE):
        current, current_inputs, selector = tiles, inputs, _slot_selector(pair, TOKENS)
        pair = next_pair
        if start + AT_ONCE < size:
            tiles = _load_rows(pointers, next_expert, k, HIDDEN)
            inputs = _load_slots(intermediate, next_item, pair, CHUNK)
            after = start + 2 * AT_ONCE + warp // SPLITS
            next_item, next_expert, next_pair = _read_item(table, after, size)
        updated = ()
        for i in gl.static_range(TILES):
            y = gl.zeros([WARPS, 16, 8], gl.float32, PRODUCT)
            y = multiply(expand(current[i], NATIVE_FP4), halves(current_inputs), y, RUN)
            updated += (_add_to_tokens(totals[i], y, selector),)
        totals = updated

    for i in gl.static_range(TILES):
        total = sum_over_warps(totals[i])
        place = index_of(total, 1) * HIDDEN + _output_column(
            first_row + i * 16 + index_of(total, 0)
        )
        gl.store(out + place, total.to(gl.bfloat16), mask=index_of(total, 1) < tokens)
