"""Decode's down projection in CuTe DSL: `_decode.down_gemv`, fed as `_cute` feeds gate/up.

A block owns 48 output columns of every token, and a warp takes whole items. Each pair has a row
of BF16 terms in shared memory, which only one warp adds to, so no warp keeps sums for all tokens.
The rows start from the shared expert's product, split eight ways along K.
"""

from functools import cache, partial

import cutlass
import torch
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, cute

from glmpatch_kernels._outbox import Outbox
from glmpatch_kernels.launching import target_arch
from glmpatch_kernels.nvfp4_moe import _cute_ptx as ptx
from glmpatch_kernels.nvfp4_moe._cute_cache import compiled
from glmpatch_kernels.nvfp4_moe._cute_push import Pusher, fake_route
from glmpatch_kernels.nvfp4_moe._cute_tiles import (
    CHUNK,
    INPUT_BYTES,
    LINE,
    add_tile,
    copy_inputs,
    fake,
    read_inputs,
    require_room,
    shared,
)
from glmpatch_kernels.nvfp4_moe._routing import SharedExpert, Table, most_items
from glmpatch_kernels.nvfp4_moe.config import CUTE_DOWN_ROWS as ROWS
from glmpatch_kernels.nvfp4_moe.layout import TOP_K, WIDTH, MoeWeights

_TILES = ROWS // 16
# A warp's stage has an item's tiles, each of four lines of values and its scales, then its inputs.
_SCALES_AT = 4 * LINE
_TILE_BYTES = _SCALES_AT + 256
_INPUTS_AT = _TILES * _TILE_BYTES
_STAGE_BYTES = _INPUTS_AT + 2 * INPUT_BYTES
_PAIR_BYTES = 2 * ROWS
_ITEM_BYTES = 8 * 2 + 4  # each slot's pair, and the expert
_CAPACITIES = (8, 16, 32, 64, 96, 128)  # in tokens
_MOST_EXPERTS = 256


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
) -> None:
    """From BF16 `intermediate` [items, 8, WIDTH] and the shared expert's, fill BF16 `out` [T, H].

    The table must have been complete before the previous kernel started its work.
    """
    tokens, hidden_size = out.shape
    capacity = min(each for each in _CAPACITIES if each >= tokens)
    route = outbox and outbox.start("down", out)
    pusher = route and Pusher(len(route.addresses), *route[3:], route.sent_ns is not None)
    kernel = compile_down(target_arch(), hidden_size, native_fp4, capacity, warps, pusher=pusher)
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
    kernel = _Down(native_fp4, hidden_size, tokens, warps, pusher)
    return compiled(kernel, arguments, arch, options)


def _output_column(row):
    """Of a stored row. That of the row 8 further on in its tile is the next."""
    return (row & ~31) + (row & 7) * 4 + (row >> 3 & 3)


@cute.jit
def _store_if(wanted, address, word):
    if wanted:
        shared(address, Int32, 1)[0] = word


@cute.jit
def _call_if(wanted, call: cutlass.Constexpr):
    if wanted:
        call()


class _Down:
    def __init__(self, native, hidden_size, tokens, warps, pusher):
        if hidden_size % ROWS:
            raise ValueError(f"blocks of {ROWS} rows cannot cover {hidden_size}")
        if warps < TOP_K:
            raise ValueError(f"warps must be at least {TOP_K}, not {warps}")
        self.native, self.hidden_size, self.warps = native, hidden_size, warps
        self.tokens, self.items = tokens, most_items(tokens, _MOST_EXPERTS, 8)
        self.terms_at = warps * _STAGE_BYTES
        self.pairs_at = self.terms_at + tokens * TOP_K * _PAIR_BYTES
        self.experts_at = self.pairs_at + 16 * self.items
        self.bytes = self.pairs_at + _ITEM_BYTES * self.items
        self.pusher, self.rows_at = pusher, -(-self.bytes // 128) * 128
        if pusher:
            self.bytes = self.rows_at + pusher.note_bytes(tokens, 32 * warps)
        require_room(self.bytes, f"{warps} warps with {tokens} tokens")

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
        stage, first_row = base + warp * _STAGE_BYTES, block * ROWS

        items = ptx.load_now(size.iterator)
        self.copy_table(base, experts, pairs, thread)
        cute.arch.sync_threads()
        weights = self.weight_sources(values, scales, first_row, lane)
        slots = inputs.iterator.toint() + (lane // 4 * 2 * WIDTH + lane % 4 * 16)
        if warp < items:
            for tile in cutlass.range_constexpr(_TILES):
                self.fill_tile(stage, tile, weights, self.matrix(base, warp), lane)
        if cutlass.const_expr(self.pusher is not None):
            # The last all-reduce ended before the router did. The last warps have least to do.
            mine, row_bytes = 32 * self.warps - 1 - thread, 2 * self.hidden_size
            self.pusher.note_row(route, base + self.rows_at, mine, out.shape[0], row_bytes)
        if warp < TOP_K:
            self.start_terms(base, dense, dense_inputs, first_row, warp, lane)
        cute.arch.sync_threads()

        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        if warp < items:
            self.fill_inputs(stage, slots, base, warp, lane)
        for _tile in cutlass.range_constexpr(_TILES):
            cute.arch.cp_async_commit_group()
        for item in cutlass.range(warp, items, self.warps, unroll=1):
            self.add_item(stage, weights, slots, base, item, items, lane)
        cute.arch.sync_threads()
        for word in cutlass.range(thread, out.shape[0] * (ROWS // 2), 32 * self.warps, unroll=1):
            self.store(out, base, first_row, word)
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
            listed = place >> 2 <= last
            _store_if(listed, base + self.pairs_at + place * 4, (even & 0xFFFF) | odd << 16)
            _store_if(listed & (place & 3 == 0), base + self.experts_at + place, expert)

    def weight_sources(self, values, scales, first_row, lane):
        """Where this lane's copies start in the first expert: of values, and of each tile's scales.

        Odd rows swap their halves, which spreads a read of one half over all banks.
        """
        value = (first_row + (lane >> 3)) * (WIDTH // 2) + ((lane & 7) ^ (lane >> 1 & 4)) * 16
        places = [
            ((row >> 7) * 4 + (lane & 1)) * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4
            for row in [first_row + tile * 16 + (lane >> 1) for tile in range(_TILES)]
        ]
        return values.iterator.toint() + value, [scales.iterator.toint() + each for each in places]

    def matrix(self, base, item):
        """The offset of the item's scales. That of its values is eight times as large."""
        expert = shared(base + self.experts_at + item * 4, Int32, 1)[0]
        return Int64(expert) * (self.hidden_size * WIDTH // 16)

    def fill_tile(self, stage, tile, weights, matrix, lane):
        first = stage + tile * _TILE_BYTES
        values, scales = weights[0] + matrix * 8, weights[1][tile] + matrix
        for line in range(4):
            source = values + (4 * tile + line) * LINE
            ptx.copy_async(first + lane * 16 + line * LINE, source, 16, streaming=True)
        for half in range(2):
            ptx.copy_async(first + lane * 4 + (_SCALES_AT + half * 128), scales + half * 1024, 4)

    @cute.jit
    def fill_inputs(self, stage, slots, base, item, lane):
        """An empty slot keeps what it has, since its products go nowhere."""
        if shared(base + self.pairs_at + item * 16 + lane // 4 * 2, cutlass.Int16, 1)[0] >= 0:
            for half in cutlass.range_constexpr(2):
                source = slots + item * (8 * 2 * WIDTH) + half * 2 * CHUNK
                copy_inputs(stage + _INPUTS_AT + half * INPUT_BYTES, source, lane)

    def read_half(self, stage, tile, half, lane):
        """The words and the scales of rows g and g + 8."""
        first = stage + tile * _TILE_BYTES
        values = first + (lane >> 2) * 128 + (half ^ (lane >> 2 & 1)) * 64 + (lane & 3) * 16
        scales = first + (lane >> 1) * 4 + (_SCALES_AT + half * 128)
        return (
            [shared(values + lower * 2 * LINE, Int32, 4).load() for lower in range(2)],
            [shared(scales + lower * 64, Int32, 1)[0] for lower in range(2)],
        )

    def add_item(self, stage, weights, slots, base, item, items, lane):
        """As soon as a part of the stage has been read, it is refilled for the warp's next item."""
        ahead = item + self.warps
        matrix = self.matrix(base, cutlass.min(ahead, items - 1))
        both = shared(base + self.pairs_at + item * 16 + (lane & 3) * 4, Int32, 1)[0]
        pairs = both << 16 >> 16, both >> 16
        for tile in range(_TILES):
            cute.arch.cp_async_wait_group(_TILES - 1)
            cute.arch.sync_warp()  # other lanes have copied some of it
            halves = [self.read_half(stage, tile, half, lane) for half in range(2)]
            if tile == 0:
                inputs = [read_inputs(stage + _INPUTS_AT + h * INPUT_BYTES, lane) for h in (0, 1)]
            cute.arch.sync_warp()  # all lanes have read it
            _call_if(ahead < items, partial(self.fill_tile, stage, tile, weights, matrix, lane))
            if tile == 0:
                _call_if(ahead < items, partial(self.fill_inputs, stage, slots, base, ahead, lane))
            cute.arch.cp_async_commit_group()

            places = [self.term(base, pair, tile, lane) for pair in pairs]
            even, odd = (
                ptx.unpack(ptx.load_shared(place, pair))
                for place, pair in zip(places, pairs, strict=True)
            )
            starts = [Float32(0)] * 4, [even[0], odd[0], even[1], odd[1]]
            first, second = (
                add_tile(starts[h], *halves[h], inputs[h], lane, self.native) for h in (0, 1)
            )
            for i in range(2):
                word = ptx.pack(first[i] + second[i], first[2 + i] + second[2 + i])
                _store_if(pairs[i] >= 0, places[i], word)

    def term(self, base, pair, tile, lane):
        """The address of a pair's word for rows g and g + 8 of a tile."""
        return base + (lane >> 2) * 4 + pair * _PAIR_BYTES + (self.terms_at + tile * 32)

    def start_terms(self, base, dense, dense_inputs, first_row, warp, lane):
        """The shared expert's activation was complete before the previous kernel began its work."""
        k, last = warp * 32 + lane % 4 * 8, dense_inputs.shape[0] - 1
        columns = [_output_column(first_row + tile * 16 + (lane >> 2)) for tile in range(_TILES)]
        tokens = [cutlass.min(first + lane // 4, last) for first in range(0, self.tokens, 8)]
        weights = [
            [ptx.load_words(dense.iterator + ((column + i) * WIDTH + k)) for i in range(2)]
            for column in columns
        ]
        inputs = [ptx.load_words(dense_inputs.iterator + (token * WIDTH + k)) for token in tokens]
        for group, x in enumerate(inputs):
            for tile, (upper, lower) in enumerate(weights):
                y = [Float32(0)] * 4
                for i in (0, 2):
                    y = ptx.mma((upper[i], lower[i], upper[i + 1], lower[i + 1]), x[i : i + 2], y)
                for i in range(2):
                    pair = (lane & 3) * 2 * TOP_K + warp + (8 * group + i) * TOP_K
                    shared(self.term(base, pair, tile, lane), Int32, 1)[0] = ptx.pack(*y[i::2])

    def store(self, out, base, first_row, word):
        """Add a token's terms for two columns, in a fixed order."""
        token, within = word // (ROWS // 2), word % (ROWS // 2)
        first = base + self.terms_at + token * (TOP_K * _PAIR_BYTES) + within * 4
        terms = [ptx.unpack(shared(first + n * _PAIR_BYTES, Int32, 1)[0]) for n in range(TOP_K)]
        both = ptx.pack(*(sum(each[1:], each[0]) for each in zip(*terms, strict=True)))
        column = _output_column(first_row + (within >> 3) * 16 + (within & 7))
        if self.pusher:
            self.pusher.push(base + self.rows_at, token, column, both)
        ptx.store_word(out.iterator + (token * self.hidden_size + column), both)
