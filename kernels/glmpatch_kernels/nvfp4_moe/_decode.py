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
    stacked,
    sum_over_warps,
    tile_layout,
    wait_for_inputs,
)
from glmpatch_kernels._dialect import INTERPRETED, gl, jit, mma_v2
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
    pointers = tile_pointers(w13, tile * ROWS, warp * CHUNK, HIDDEN)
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
        first_row = expert * (2 * WIDTH) + warp * 0
        x_rows = _words(reordered, token * (HIDDEN // 2) + warp * (CHUNK // 2), CHUNK)
        packed, inputs = load_tile(pointers, first_row, ROWS, CHUNK, HIDDEN), gl.load(x_rows)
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
                other = load_tile(pointers, first_row, ROWS, CHUNK, HIDDEN, k + STRIDE)
                other_inputs = gl.load(x_rows + (k + STRIDE) // 2)
            if k < hidden_size:
                product = multiply(expand(packed, NATIVE_FP4), halves(inputs), product, RUN)
            if k + 2 * STRIDE < HIDDEN:
                packed = load_tile(pointers, first_row, ROWS, CHUNK, HIDDEN, k + 2 * STRIDE)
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
def _read_item(table, item, size, BY_TOKEN: gl.constexpr):
    """For items [warps, 1, 1]: the clamped item, its expert, and its pairs or -1.

    The pairs are [warps, 8, 1], or BY_TOKEN [warps, 1, 8].
    """
    within = gl.minimum(item, size - 1)
    # Read past L1, since this may run while the previous kernel is still going.
    expert = gl.load(table.experts + within, cache_modifier=".cg")
    if BY_TOKEN:
        PAIRS: gl.constexpr = tile_layout(item.shape[0], 2)
        slots = relabel(within, PAIRS) * 8 + along(2, 8, PAIRS)
        listed = relabel(item, PAIRS) < size
    else:
        slots, listed = within * 8 + along(1, 8, item.type.layout), item < size
    return within, expert, gl.load(table.pairs + slots, listed, -1, cache_modifier=".cg")


@jit
def _load_rows(pointers, expert, HIDDEN: gl.constexpr, CHUNK: gl.constexpr):
    tiles = ()
    for i in gl.static_range(len(pointers)):
        tiles += (load_tile(pointers[i], expert * HIDDEN, 16, CHUNK, WIDTH),)
    return tiles


@jit
def _load_slots(intermediate, item, pair, CHUNK: gl.constexpr):
    k = index_of(pair, 0) % (WIDTH // CHUNK) * (CHUNK // 2)
    # Empty slots read the first slot again, which costs no traffic.
    slot = gl.where(pair < 0, 0, index_of(pair, 1))
    return gl.load(_words(intermediate, (item * 8 + slot) * (WIDTH // 2) + k, CHUNK))


@jit
def _load_tokens(intermediate, item, pair, CHUNK: gl.constexpr, TOKENS: gl.constexpr):
    """Each token's slot of the item, and zeros for a token that has none."""
    is_mine = pair >> 3 == along(1, TOKENS, pair.type.layout)
    slot = gl.max(gl.where(is_mine, index_of(pair, 2), -1), 2)[:, :, None]
    slot = relabel(slot, item.type.layout)
    k = index_of(item, 0) % (WIDTH // CHUNK) * (CHUNK // 2)
    return gl.load(_words(intermediate, (item * 8 + slot) * (WIDTH // 2) + k, CHUNK), slot >= 0, 0)


@jit
def _load_inputs(intermediate, item, pair, CHUNK: gl.constexpr, TOKENS: gl.constexpr):
    if pair.shape[1] == 1:
        inputs = _load_tokens(intermediate, item, pair, CHUNK, TOKENS)
    else:
        inputs = _load_slots(intermediate, item, pair, CHUNK)
    return inputs


@jit
def _slot_selector(pair, TOKENS: gl.constexpr):
    """The 0/1 matrix [warps, 2 x 8 slots, TOKENS] that `_add_to_tokens` multiplies by."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, product_layout(pair.shape[0]), 2)
    twice = stacked(pair, pair)
    token = gl.convert_layout(twice, OPERAND) >> 3
    column = along(2, TOKENS, OPERAND)
    if INTERPRETED:
        selector = gl.where(token == column, 1.0, 0.0).to(gl.bfloat16)
    else:
        # One instruction for each register: a lane's columns are 8 apart.
        sides = [(token - column % 8).to(gl.bfloat16), (column // 8 * 8).to(gl.bfloat16)]
        selector = gl.inline_asm_elementwise(
            "set.eq.bf16x2.bf16x2 $0, $1, $2;", "=r,r,r", sides, gl.bfloat16, True, 2
        )
    return selector


@jit
def _add_to_tokens(total, y, selector):
    """Add slots y [warps, 16, 8] to their tokens' columns. Two BF16 parts carry 16 bits of y."""
    bits = y.to(gl.int32, bitcast=True)  # Cutting is cheaper than rounding.
    high = (bits >> 16).to(gl.int16).to(gl.bfloat16, bitcast=True)
    low = (y - (bits & -65536).to(gl.float32, bitcast=True)).to(gl.bfloat16)
    parts = gl.join(high, low).permute(0, 1, 3, 2).reshape(y.shape[0], 16, 16)
    return mma_v2(relabel(parts, gl.DotOperandLayout(0, total.type.layout, 2)), selector, total)


@jit
def _accumulate(totals, tiles, inputs, pair, NATIVE_FP4: gl.constexpr):
    """Add each warp's item to its totals, which are [warps, 16, tokens] for each tile."""
    BY_TOKEN: gl.constexpr = pair.shape[1] == 1
    if not BY_TOKEN:
        selector = _slot_selector(pair, totals[0].shape[2])
    updated = ()
    for i in gl.static_range(len(tiles)):
        weights = expand(tiles[i], NATIVE_FP4)
        if BY_TOKEN:
            total = multiply(weights, halves(inputs), totals[i], RUN)
        else:
            y = gl.zeros([pair.shape[0], 16, 8], gl.float32, totals[i].type.layout)
            total = _add_to_tokens(totals[i], multiply(weights, halves(inputs), y, RUN), selector)
        updated += (total,)
    return updated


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
    SETS: gl.constexpr,
    TABLE_IS_EARLY: gl.constexpr,
    NATIVE_FP4: gl.constexpr,
):
    """A block owns 16 x TILES output columns of every token, and deals the items to its warps.

    Sums stay in registers and are added in a fixed order, so there are no atomics and no buffer.
    """
    gl.static_assert(TOP_K == 8)
    SPLITS: gl.constexpr = WIDTH // CHUNK
    AT_ONCE: gl.constexpr = WARPS // SPLITS
    BY_TOKEN: gl.constexpr = TOKENS == 8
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
        dense = gl.load(shared.w2 + column * WIDTH + shared_k)
        zeros = gl.zeros([WARPS, 16, TOKENS], gl.float32, PRODUCT)
        totals += (multiply(dense, shared_inputs, zeros, SHARED_RUN),)
        pointers += (tile_pointers(w2, first_row + i * 16, k, WIDTH),)

    if not TABLE_IS_EARLY:
        wait_for_inputs()
    size = gl.load(table.size, cache_modifier=".cg")
    mine, rows, weights, queue = warp // SPLITS, (), (), ()
    for i in gl.static_range(SETS):
        rows += (_read_item(table, mine + i * AT_ONCE, size, BY_TOKEN),)
    for i in gl.static_range(SETS - 1):
        weights += (_load_rows(pointers, rows[i][1], HIDDEN, CHUNK),)
    if TABLE_IS_EARLY:
        wait_for_inputs()
    for i in gl.static_range(SETS - 1):
        inputs = _load_inputs(intermediate, rows[i][0], rows[i][2], CHUNK, TOKENS)
        queue += ((weights[i], inputs, rows[i][2]),)

    # SETS sets of registers take turns, so that no value is ever moved.
    upcoming, spare = rows[SETS - 1], queue[0]
    for start in range(0, size, SETS * AT_ONCE):
        for i in gl.static_range(SETS):
            if start + (i + SETS - 1) * AT_ONCE < size:
                item, expert, pair = upcoming
                # Loads return in order, so behind the weights this would hold up the next round.
                upcoming = _read_item(table, mine + start + (i + SETS) * AT_ONCE, size, BY_TOKEN)
                tiles = _load_rows(pointers, expert, HIDDEN, CHUNK)
                spare = (tiles, _load_inputs(intermediate, item, pair, CHUNK, TOKENS), pair)
            queue += (spare,)
            spare, queue = queue[0], queue[1:]
            if start + i * AT_ONCE < size:
                totals = _accumulate(totals, spare[0], spare[1], spare[2], NATIVE_FP4)

    for i in gl.static_range(TILES):
        total = sum_over_warps(totals[i])
        place = index_of(total, 1) * HIDDEN + _output_column(
            first_row + i * 16 + index_of(total, 0)
        )
        gl.store(out + place, total.to(gl.bfloat16), mask=index_of(total, 1) < tokens)
