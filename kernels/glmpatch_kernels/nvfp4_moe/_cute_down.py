"""Decode's down projection in CuTe DSL: `_decode.down_gemv`, fed as `_cute` feeds gate/up.

A block owns 48 output columns of every token. Two warps share an item, with half of K each, and a
stage of a warp's ring holds that half: two lines of values for each tile, the scales, the inputs.
"""

from functools import cache

import cutlass
import torch
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, cute

from glmpatch_kernels._outbox import Outbox
from glmpatch_kernels.launching import target_arch
from glmpatch_kernels.nvfp4_moe import _cute_ptx as ptx
from glmpatch_kernels.nvfp4_moe._cute_push import Pusher, fake_route
from glmpatch_kernels.nvfp4_moe._cute_tiles import (
    CHUNK,
    INPUT_BYTES,
    LINE,
    add_tile,
    compiled,
    copy_inputs,
    fake,
    read_inputs,
    require_room,
    shared,
)
from glmpatch_kernels.nvfp4_moe._routing import SharedExpert, Table, most_items
from glmpatch_kernels.nvfp4_moe.config import CUTE_DOWN_ROWS as ROWS
from glmpatch_kernels.nvfp4_moe.layout import WIDTH, MoeWeights

_TILES = ROWS // 16
_SCALES_AT = 2 * _TILES * LINE
_INPUTS_AT = _SCALES_AT + _TILES * 128
_STAGE_BYTES = _INPUTS_AT + INPUT_BYTES
_ITEM_BYTES = 8 * 2 + 4  # each slot's token in BF16, and the expert
_COLUMNS = (8, 16, 32, 64, 96, 128)  # of the sums, one for each token
_MOST_EXPERTS = 256
_SHARED_WARPS = 8  # those that split the shared expert's K


def launch_down(
    intermediate: torch.Tensor,
    weights: MoeWeights,
    shared_expert: SharedExpert,
    table: Table,
    out: torch.Tensor,
    native_fp4: bool,
    outbox: Outbox | None,
    *,
    warps: int,
    stages: int,
) -> None:
    """From BF16 `intermediate` [items, 8, WIDTH] and the shared expert's, fill BF16 `out` [T, H].

    The table must have been complete before the previous kernel started its work.
    """
    tokens, hidden_size = out.shape
    columns = min(each for each in _COLUMNS if each >= tokens)
    route = outbox and outbox.start("down", out)
    pusher = route and Pusher(len(route.addresses), *route[3:], route.sent_ns is not None)
    shape = hidden_size, native_fp4, columns, warps, stages
    kernel = compile_down(target_arch(), *shape, pusher=pusher)
    if not out.is_meta:
        experts = weights.down, weights.down_scales
        kernel(
            intermediate, *experts, *shared_expert[1:], *table[:3], out, *(route or [None] * 3)[:3]
        )


@cache
def compile_down(
    arch: int,
    hidden_size: int,
    native_fp4: bool,
    tokens: int,
    warps: int,
    stages: int,
    options: str = "",
    pusher: Pusher | None = None,
):
    """The kernel for a chip (90, 100) that need not be present, and up to `tokens` tokens."""
    experts, items, rows = cute.sym_int(), cute.sym_int(), cute.sym_int()
    arguments = (
        fake(BFloat16, items, 8, WIDTH),
        fake(Uint8, experts, hidden_size, WIDTH // 2),
        fake(Uint8, experts, hidden_size, WIDTH // 16),
        fake(BFloat16, hidden_size, WIDTH),
        fake(BFloat16, rows, WIDTH),
        fake(Int32, 1, align=4),
        fake(Int32, items, align=4),
        fake(Int32, items, 8, align=4),
        fake(BFloat16, rows, hidden_size),
        *fake_route(pusher),
    )
    kernel = _Down(native_fp4, hidden_size, tokens, warps, stages, pusher)
    return compiled(kernel.launch, arguments, arch, options)


def _output_column(row):
    """Of a stored row. That of the row 8 further on in its tile is the next."""
    return (row & ~31) + (row & 7) * 4 + (row >> 3 & 3)


@cute.jit
def _store_if(wanted, address, word):
    if wanted:
        shared(address, Int32, 1)[0] = word


class _Down:
    def __init__(self, native, hidden_size, tokens, warps, stages, pusher):
        if hidden_size % ROWS:
            raise ValueError(f"blocks of {ROWS} rows cannot cover {hidden_size}")
        if warps < _SHARED_WARPS or warps % 2:
            raise ValueError(f"warps must be even and at least {_SHARED_WARPS}, not {warps}")
        self.native, self.hidden_size, self.warps, self.stages = native, hidden_size, warps, stages
        self.groups, self.at_once = tokens // 8, warps // 2
        self.items = most_items(tokens, _MOST_EXPERTS, 8)
        # At the end, a warp's ring takes its sums.
        self.ring_bytes = max(stages * _STAGE_BYTES, _TILES * self.groups * LINE)
        self.tokens_at = warps * self.ring_bytes
        self.experts_at = self.tokens_at + 16 * self.items
        self.bytes = self.tokens_at + _ITEM_BYTES * self.items
        self.pusher, self.rows_at = pusher, -(-self.bytes // 128) * 128
        if pusher:
            self.bytes = self.rows_at + pusher.note_bytes(tokens, 32 * warps)
        require_room(self.bytes, warps, stages)

    @cute.jit
    def launch(
        self,
        inputs,
        values,
        scales,
        dense,
        dense_inputs,
        size,
        experts,
        pairs,
        out,
        peers,
        generations,
        sent_ns,
        stream,
    ):
        tensors = inputs, values, scales, dense, dense_inputs, size, experts, pairs, out
        self.kernel(*tensors, (peers, generations, sent_ns)).launch(
            grid=(self.hidden_size // ROWS, 1, 1),
            block=(32 * self.warps, 1, 1),
            smem=self.bytes,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, inputs, values, scales, dense, dense_inputs, size, experts, pairs, out, route):
        thread, _, _ = cute.arch.thread_idx()
        block, _, _ = cute.arch.block_idx()
        warp, lane = cute.arch.make_warp_uniform(thread // 32), thread % 32
        base = Int32(cute.arch.get_dyn_smem(Uint8, alignment=128).toint())
        ring, first_row = base + warp * self.ring_bytes, block * ROWS
        first_item, half = warp >> 1, warp & 1

        items = ptx.load_now(size.iterator)
        self.copy_table(base, experts, pairs, thread)
        cute.arch.sync_threads()
        value_place = (first_row + lane // 4) * (WIDTH // 2) + half * (CHUNK // 2) + lane % 4 * 16
        scale_places = [
            ((row >> 7) * 4 + half * 2 + lane % 2) * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4
            for row in [first_row + tile * 16 + lane // 2 for tile in range(_TILES)]
        ]
        weights = (
            values.iterator.toint() + value_place,
            *[scales.iterator.toint() + place for place in scale_places],
        )
        slots = inputs.iterator.toint() + (lane // 4 * 2 * WIDTH + half * 2 * CHUNK + lane % 4 * 16)
        for step in cutlass.range_constexpr(self.stages):
            if first_item + step * self.at_once < items:
                early = first_item + step * self.at_once
                self.fill_weights(ring + step * _STAGE_BYTES, weights, base, early, lane)
        if cutlass.const_expr(self.pusher is not None):
            # The last all-reduce ended before the router did. The last warps have least to do.
            mine, row_bytes = 32 * self.warps - 1 - thread, 2 * self.hidden_size
            self.pusher.note_row(route, base + self.rows_at, mine, out.shape[0], row_bytes)
        totals = cute.make_rmem_tensor((4, self.groups, _TILES), Float32)
        totals.fill(0.0)
        if warp < _SHARED_WARPS:
            self.add_shared_expert(totals, dense, dense_inputs, first_row, warp, lane)

        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        for step in cutlass.range_constexpr(self.stages):
            if first_item + step * self.at_once < items:
                late = first_item + step * self.at_once
                self.fill_inputs(ring + step * _STAGE_BYTES, slots, base, late, lane)
            cute.arch.cp_async_commit_group()
        columns = [ptx.pack(*[Float32(8 * n + lane // 4)] * 2) for n in range(self.groups)]
        stage = ring
        for item in cutlass.range(first_item, items, self.at_once, unroll=1):
            cute.arch.cp_async_wait_group(self.stages - 1)
            cute.arch.sync_warp()  # scales and inputs were copied by other lanes
            operands = self.read(stage, lane)
            tokens = shared(base + self.tokens_at + item * 16 + lane % 4 * 4, Int32, 1)[0]
            cute.arch.sync_warp()  # all lanes have read the stage
            ahead = item + self.stages * self.at_once
            if ahead < items:
                self.fill_weights(stage, weights, base, ahead, lane)
                self.fill_inputs(stage, slots, base, ahead, lane)
            cute.arch.cp_async_commit_group()
            stage += _STAGE_BYTES
            if stage == ring + self.stages * _STAGE_BYTES:
                stage = ring
            self.add_item(totals, operands, [ptx.equal(tokens, each) for each in columns], lane)
        self.store(totals, out, base, first_row, warp, lane)
        if cutlass.const_expr(self.pusher is not None):
            self.pusher.stamp(route)

    def copy_table(self, base, experts, pairs, thread):
        """To shared memory, junk past its end included, so that all loads leave at once."""
        threads, last = 32 * self.warps, experts.shape[0] - 1
        # In each turn a thread takes two slots, and the first of an item's four its expert.
        places = [thread + start for start in range(0, 4 * self.items, threads)]
        found = [
            [ptx.load_now(pairs.iterator + 2 * within + i) for i in range(2)]
            + [ptx.load_now(experts.iterator + (within >> 2))]
            for within in [cutlass.min(place, 4 * last + 3) for place in places]
        ]
        for place, (even, odd, expert) in zip(places, found, strict=True):
            listed, both = place >> 2 <= last, ptx.pack(Float32(even >> 3), Float32(odd >> 3))
            _store_if(listed, base + self.tokens_at + place * 4, both)
            _store_if(listed & (place & 3 == 0), base + self.experts_at + place, expert)

    def fill_weights(self, stage, weights, base, item, lane):
        expert = shared(base + self.experts_at + item * 4, Int32, 1)[0]
        matrix = Int64(expert) * (self.hidden_size * WIDTH // 16)
        values = weights[0] + matrix * 8
        for line in range(2 * _TILES):
            source = values + line * 8 * WIDTH // 2
            ptx.copy_async(stage + lane * 16 + line * LINE, source, 16, streaming=True)
        for tile, scales in enumerate(weights[1:]):
            ptx.copy_async(stage + lane * 4 + (_SCALES_AT + tile * 128), scales + matrix, 4)

    def fill_inputs(self, stage, slots, base, item, lane):
        """An empty slot, whose token is -1, gets zeros."""
        token = shared(base + self.tokens_at + item * 16 + lane // 4 * 2, cutlass.Int16, 1)[0]
        size = Int32(cutlass.select_(token >= 0, Int32(16), Int32(0)))
        copy_inputs(stage + _INPUTS_AT, slots + item * (8 * 2 * WIDTH), lane, size)

    def read(self, stage, lane):
        lines = [stage + lane * 16 + line * LINE for line in range(2 * _TILES)]
        halves = [stage + lane // 2 * 4 + (_SCALES_AT + line * 64) for line in range(2 * _TILES)]
        return (
            [shared(line, Int32, 4).load() for line in lines],
            [shared(half, Int32, 1)[0] for half in halves],
            read_inputs(stage + _INPUTS_AT, lane),
        )

    def add_item(self, totals, operands, selectors, lane):
        """One more MMA, by a 0/1 matrix, adds each slot's products to its token's."""
        words, scales, inputs = operands
        for tile in range(_TILES):
            mine = slice(2 * tile, 2 * tile + 2)
            y = add_tile([Float32(0)] * 4, words[mine], scales[mine], inputs, lane, self.native)
            (high, low), (high_8, low_8) = ptx.split(*y[:2]), ptx.split(*y[2:])
            for group, selector in enumerate(selectors):
                self.add(totals, group, tile, [(high, high_8, low, low_8)], [(selector, selector)])

    def add(self, totals, group, tile, lefts, rights):
        total = [totals[i, group, tile] for i in range(4)]
        for left, right in zip(lefts, rights, strict=True):
            total = ptx.mma(left, right, total)
        for i in range(4):
            totals[i, group, tile] = total[i]

    def add_shared_expert(self, totals, dense, dense_inputs, first_row, warp, lane):
        """Its activation was complete before the previous kernel started its work."""
        k, last = warp * 32 + lane % 4 * 8, dense_inputs.shape[0] - 1
        rows = [_output_column(first_row + line * 8 + lane // 4) for line in range(2 * _TILES)]
        tokens = [cutlass.min(8 * group + lane // 4, last) for group in range(self.groups)]
        weights = [ptx.load_words(dense.iterator + (row * WIDTH + k)) for row in rows]
        inputs = [ptx.load_words(dense_inputs.iterator + (token * WIDTH + k)) for token in tokens]
        for tile in range(_TILES):
            upper, lower = weights[2 * tile : 2 * tile + 2]
            lefts = [(upper[i], lower[i], upper[i + 1], lower[i + 1]) for i in (0, 2)]
            for group, x in enumerate(inputs):
                self.add(totals, group, tile, lefts, [x[:2], x[2:]])

    @cute.jit
    def store(self, totals, out, base, first_row, warp, lane):
        """Add the warps' totals in a fixed order."""
        cute.arch.sync_warp()
        for part in cutlass.range_constexpr(_TILES * self.groups):
            mine = base + warp * self.ring_bytes + lane * 16 + part * LINE
            shared(mine, Float32, 4).store(totals[None, part // _TILES, part % _TILES].load())
        cute.arch.sync_threads()
        for share in cutlass.range(warp, _TILES * self.groups, self.warps, unroll=1):
            first = base + share * LINE + lane * 16
            total = shared(first, Float32, 4).load()
            for other in cutlass.range_constexpr(1, self.warps):
                total += shared(first + other * self.ring_bytes, Float32, 4).load()
            column = _output_column(first_row + share % _TILES * 16 + lane // 4)
            for i in cutlass.range_constexpr(2):
                token = share // _TILES * 8 + lane % 4 * 2 + i
                both = ptx.pack(total[i], total[2 + i])
                if token < out.shape[0]:
                    if cutlass.const_expr(self.pusher is not None):
                        self.pusher.push(base + self.rows_at, token, column, both)
                    ptx.store_word(out.iterator + (token * self.hidden_size + column), both)
