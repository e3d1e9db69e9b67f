"""GEMMs for a few tokens, which are a read of their weights.

out [T, OUT_ROWS] = x @ [first; second]^T. The first NORMED_ROWS outputs get half of an RMSNorm: its
weight. Their squares, summed for each ROWS of them, go to `sum_squares` [T, parts]. What follows is
linear, so the division can come later.
"""

from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glmpatch_kernels._device import (
    along,
    dense_product,
    index_of,
    multiply,
    prefetch_to_l2,
    product_layout,
    relabel,
    split_rows,
    stacked,
    sum_over_warps,
    summed_layout,
    tile_layout,
    wait_for_inputs,
)
from glmpatch_kernels._dialect import async_copy, gl, jit
from glmpatch_kernels._outbox import as_words, push, row_offsets

_CHUNK = gl.constexpr(128)
_SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(32, 1, 2, [2, 1, 0]))


@jit
def _row(first, second, row, K: gl.constexpr, FIRST_ROWS: gl.constexpr):
    return first + row * K if row < FIRST_ROWS else second + (row - FIRST_ROWS) * K


@jit
def _gains(norm_weight, start, NORMED_ROWS: gl.constexpr, ROWS: gl.constexpr, WARPS: gl.constexpr):
    """Of ROWS rows of a product from `start`, for `_store`. It is worth loading before the wait."""
    gains = 1.0
    if NORMED_ROWS > 0:
        row = start + along(0, ROWS, summed_layout(WARPS, ROWS), 2)
        gains = gl.load(norm_weight + row, row < NORMED_ROWS, 1.0)
    return gains


@jit
def _store(
    y,
    start,
    gains,
    out,
    sum_squares,
    tokens,
    OUT_ROWS: gl.constexpr,
    NORMED_ROWS: gl.constexpr,
    ROWS: gl.constexpr,
):
    """`y` is what `sum_over_warps` makes of ROWS rows from `start`."""
    row, token = start + index_of(y, 0), index_of(y, 1)
    if NORMED_ROWS > 0:
        if start < NORMED_ROWS:
            is_normed = row < gl.minimum(start + ROWS, NORMED_ROWS)
            total = gl.sum(gl.where(is_normed, y * y, 0.0), 0)[None, :]
            part = token * ((NORMED_ROWS + ROWS - 1) // ROWS) + start // ROWS
            gl.store(sum_squares + part, total, mask=token < tokens)
        y *= gains.to(gl.float32)
    is_real = (token < tokens) & (row < gl.minimum(start + ROWS, OUT_ROWS))
    gl.store(out + token * OUT_ROWS + row, y.to(gl.bfloat16), mask=is_real)


@jit(do_not_specialize=["tokens"])
def project(
    x,
    first,
    second,
    norm_weight,
    out,
    sum_squares,
    tokens,
    x_stride,
    K: gl.constexpr,
    FIRST_ROWS: gl.constexpr,
    OUT_ROWS: gl.constexpr,
    NORMED_ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    WARPS: gl.constexpr,
    PREFETCH: gl.constexpr,
):
    """A block takes ROWS rows, which wait in registers."""
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    start = gl.program_id(0) * ROWS
    rows = _row(first, second, start, K, FIRST_ROWS) + along(1, ROWS, TILE) * K
    gains = _gains(norm_weight, start, NORMED_ROWS, max(ROWS, 16), WARPS)
    y = dense_product(rows + along(0, WARPS, TILE) * 0, x, x_stride, tokens, K, TOKENS, PREFETCH)
    _store(y, start, gains, out, sum_squares, tokens, OUT_ROWS, NORMED_ROWS, ROWS)


@jit
def _rows(first, second, row, K: gl.constexpr, FIRST_ROWS: gl.constexpr, OUT_ROWS: gl.constexpr):
    """Past the last row, that one again."""
    row = gl.minimum(row, OUT_ROWS - 1)
    rows = gl.where(row < FIRST_ROWS, first + row * K, second + (row - FIRST_ROWS) * K)
    return gl.multiple_of(rows, [16, 16, 16])


@jit(do_not_specialize=["tokens", "early"])
def project_resident(
    x,
    first,
    second,
    norm_weight,
    out,
    sum_squares,
    tokens,
    x_stride,
    K: gl.constexpr,
    FIRST_ROWS: gl.constexpr,
    OUT_ROWS: gl.constexpr,
    NORMED_ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    WARPS: gl.constexpr,
    PREFETCH: gl.constexpr,
    CHUNK: gl.constexpr,
    FOLD: gl.constexpr,
    PIN: gl.constexpr,
    following,
    share,
    early,
):
    """A block loads all its rows before the wait: 16 into shared memory, and 8 into registers.

    An SM holds no more. The block reads x PREFETCH chunks ahead, and further as registers come free.
    """
    STRIDE: gl.constexpr = WARPS * CHUNK
    STEPS: gl.constexpr = K // STRIDE
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    LANES: gl.constexpr = [1, 256 // CHUNK, CHUNK // 8]
    LINES: gl.constexpr = gl.BlockedLayout([1, 1, 8], LANES, [WARPS, 1, 1], [2, 1, 0])
    gl.static_assert(K % STRIDE == 0 and ROWS == 24)
    start = gl.program_id(0) * ROWS
    gains = _gains(norm_weight, start, NORMED_ROWS, 32, WARPS)
    upper = gl.allocate_shared_memory(gl.bfloat16, [STEPS, WARPS, 16, CHUNK], _SWIZZLED)
    rows = _rows(first, second, start + along(1, 16, LINES), K, FIRST_ROWS, OUT_ROWS)
    rows += along(0, WARPS, LINES) * CHUNK + along(2, CHUNK, LINES)
    for step in gl.static_range(STEPS):
        async_copy.async_load(upper.index(step), rows + step * STRIDE)
    async_copy.commit_group()
    k, lower = along(0, WARPS, TILE) * CHUNK + along(2, CHUNK, TILE), ()
    rows = _rows(first, second, start + 16 + along(1, 8, TILE), K, FIRST_ROWS, OUT_ROWS) + k
    for step in gl.static_range(STEPS):
        lower += (gl.load(rows + step * STRIDE, cache_modifier=".cg"),)
    if early & 2:
        gdc_launch_dependents()
    if early & 1:
        prefetch_to_l2(following + gl.program_id(0) * share, 2 * share)

    wait_for_inputs()
    if early & 4:
        prefetch_to_l2(following + gl.program_id(0) * share, 2 * share)
    column = along(1, TOKENS, TILE)
    if FOLD:
        x_rows, inputs = x + gl.minimum(column % 4, tokens - 1) * x_stride + k + column // 4 * STRIDE, ()
    else:
        x_rows, inputs = x + gl.minimum(column, tokens - 1) * x_stride + k, ()
    top = gl.zeros([WARPS, 16, TOKENS], gl.float32, product_layout(WARPS))
    bottom, top2, bottom2 = top, top, top
    for step in gl.static_range(STEPS):
        for ahead in gl.static_range(len(inputs), min(STEPS >> FOLD, PREFETCH + (step >> FOLD) + step * 8 // TOKENS)):
            inputs += (gl.load(x_rows + (ahead << FOLD) * STRIDE),)
        if step == 0:
            async_copy.wait_group(0)
        if step == 0 or PIN:
            gl.barrier()
        bottom = multiply(stacked(lower[step], lower[step]), inputs[step >> FOLD], bottom, 8)
        top = multiply(upper.index(step).load(TILE), inputs[step >> FOLD], top, 8)
        if FOLD:
            top, top2, bottom, bottom2 = top2, top, bottom2, bottom
    product = stacked(top, bottom)
    if FOLD:
        product = gl.where(index_of(product, 2) < 4, product, stacked(top2, bottom2))
    y = sum_over_warps(product)
    if FOLD:
        y = gl.sum(y.reshape(32, 2, 4), 1)
        gains = gl.convert_layout(gains, y.type.layout)
    _store(y, start, gains, out, sum_squares, tokens, OUT_ROWS, NORMED_ROWS, ROWS)


@jit(do_not_specialize=["tokens", "late"])
def project_staged(
    x,
    first,
    second,
    norm_weight,
    out,
    sum_squares,
    tokens,
    x_stride,
    K: gl.constexpr,
    FIRST_ROWS: gl.constexpr,
    OUT_ROWS: gl.constexpr,
    NORMED_ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    WARPS: gl.constexpr,
    PREFETCH: gl.constexpr,
    TURNS: gl.constexpr,
    route,
    RANKS: gl.constexpr,
    late,
):
    """A block takes ROWS rows TURNS times. It reads x once, and keeps all of it in registers.

    Weights pass through a ring in shared memory, whose PREFETCH stages fill before the wait.
    With a `route`, the output also goes to RANKS inboxes.
    """
    STRIDE: gl.constexpr = WARPS * _CHUNK
    STEPS: gl.constexpr = K // STRIDE
    STAGES: gl.constexpr = PREFETCH if PREFETCH < TURNS * STEPS else TURNS * STEPS
    TILE: gl.constexpr = tile_layout(WARPS, 8)
    LINES: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 2, 16], [WARPS, 1, 1], [2, 1, 0])
    gl.static_assert(K % STRIDE == 0 and ROWS >= 16 and NORMED_ROWS == 0)
    ring = gl.allocate_shared_memory(gl.bfloat16, [STAGES, WARPS, ROWS, _CHUNK], _SWIZZLED)
    places = along(1, ROWS, LINES) * K + along(0, WARPS, LINES) * _CHUNK + along(2, _CHUNK, LINES)
    starts, sources = (), ()
    for turn in gl.static_range(TURNS):
        starts += ((gl.program_id(0) + turn * gl.num_programs(0)) * ROWS,)
        within = gl.minimum(starts[turn], OUT_ROWS - ROWS)
        sources += (_row(first, second, within, K, FIRST_ROWS) + places,)
    for i in gl.static_range(STAGES):
        async_copy.async_load(ring.index(i), sources[i // STEPS] + i % STEPS * STRIDE)
        async_copy.commit_group()

    gdc_wait()
    if late == 8:
        gdc_launch_dependents()
    k = along(0, WARPS, TILE) * _CHUNK + along(2, _CHUNK, TILE)
    x_rows, inputs = x + gl.minimum(along(1, TOKENS, TILE), tokens - 1) * x_stride + k, ()
    for step in gl.static_range(STEPS):
        inputs += (gl.load(x_rows + step * STRIDE),)
    if route is not None:
        PAIRS: gl.constexpr = gl.BlockedLayout([1, 1], [ROWS // 2, 64 // ROWS], [1, WARPS], [0, 1])
        token, column = along(1, TOKENS, PAIRS, 2), 2 * along(0, ROWS // 2, PAIRS, 2)
        offsets = row_offsets(route, token, tokens, OUT_ROWS, RANKS) + 2 * column

    for turn in gl.static_range(TURNS):
        product = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, product_layout(WARPS))
        for i in gl.static_range(turn * STEPS, (turn + 1) * STEPS):
            async_copy.wait_group(STAGES - 1)
            gl.barrier()
            if i == TURNS * STEPS - 1 and late == 9:
                gdc_launch_dependents()
            weights = ring.index(i % STAGES).load(TILE)
            if i + STAGES < TURNS * STEPS:
                gl.barrier()
                source = sources[(i + STAGES) // STEPS] + (i + STAGES) % STEPS * STRIDE
                async_copy.async_load(ring.index(i % STAGES), source)
            async_copy.commit_group()
            product = multiply(weights, inputs[i % STEPS], product, 8)
        y = sum_over_warps(product)
        if starts[turn] < OUT_ROWS:
            if route is not None:
                words = relabel(as_words(*split_rows(y)), PAIRS)
                push(route, offsets + 2 * starts[turn], words, token < tokens, RANKS, words.numel)
            _store(y, starts[turn], None, out, None, tokens, OUT_ROWS, 0, ROWS)
