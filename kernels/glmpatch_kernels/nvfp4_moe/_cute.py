"""Decode's gate/up in CuTe DSL: `_decode.gate_up_gemv` with a table, fed another way."""

from functools import cache

import cutlass
import torch
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, Uint32, cute

from glmpatch_kernels.launching import target_arch
from glmpatch_kernels.nvfp4_moe._cute_cache import compiled
from glmpatch_kernels.nvfp4_moe._cute_ptx import copy_async, load_now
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
from glmpatch_kernels.nvfp4_moe._fp4 import SHORTFALL
from glmpatch_kernels.nvfp4_moe._routing import Table
from glmpatch_kernels.nvfp4_moe.layout import TOP_K, WIDTH, MoeWeights
from glmpatch_kernels.toolchain import NATIVE_FP4_RELEASE

HAS_NATIVE_FP4 = (cutlass.CUDA_VERSION.major, cutlass.CUDA_VERSION.minor) >= NATIVE_FP4_RELEASE
"""CuTe DSL has an assembler built in, and uses no ptxas."""


def launch_gate_up(
    reordered: torch.Tensor,
    weights: MoeWeights,
    table: Table,
    intermediate: torch.Tensor,
    native_fp4: bool,
    *,
    rows: int,
    warps: int,
    stages: int,
) -> None:
    """From BF16 `reordered` [T, H], fill BF16 `intermediate` [items, 8, WIDTH].

    Empty slots get zeros. Launches on torch's current stream as a programmatic dependent. The first
    call compiles, and with meta tensors does no more.
    """
    shape = {"rows": rows, "warps": warps, "stages": stages}
    kernel = compile_gate_up(target_arch(), reordered.shape[1], native_fp4, **shape)
    if not reordered.is_meta:
        experts = weights.gate_up, weights.gate_up_scales, weights.global_scales
        kernel(reordered, *experts, *table, intermediate)


@cache
def compile_gate_up(
    arch: int,
    hidden_size: int,
    native_fp4: bool,
    *,
    rows: int,
    warps: int,
    stages: int,
    options: str = "",
):
    """The kernel for a chip (90, 100) that need not be present, and any count of tokens or items.

    `options` are further flags for `cute.compile`.
    """
    kernel = _GateUp(native_fp4, hidden_size, rows, warps, stages)
    experts, items = cute.sym_int(), cute.sym_int()
    arguments = (
        fake(BFloat16, cute.sym_int(), hidden_size),
        fake(Uint8, experts, 2 * WIDTH, hidden_size // 2),
        fake(Uint8, experts, 2 * WIDTH, hidden_size // 16),
        fake(Float32, cute.sym_int(), 3, align=4),
        fake(Int32, 1, align=4),
        fake(Int32, items, align=4),
        fake(Int32, items, 8, align=4),
        fake(Float32, items, 8, align=4),
        fake(BFloat16, items, 8, WIDTH),
    )
    return compiled(kernel, arguments, arch, options)


def _first_row(tile):
    """Of a 16-row tile. Four in turn lie 32 rows apart, which makes their scales adjacent."""
    return (tile >> 3) * 128 + (tile & 3) * 32 + (tile & 4) * 4


class _GateUp:
    """A block takes `rows` stored rows of one item and splits K among its warps.

    A stage holds two lines of values for each tile, then the scales, then four lines of inputs.
    """

    def __init__(self, native, hidden_size, rows, warps, stages):
        if rows not in (16, 32, 64):
            raise ValueError(f"rows must be 16, 32 or 64, not {rows}")
        if not 1 <= warps <= 16 or hidden_size % (warps * CHUNK):
            raise ValueError(f"{warps} warps cannot split {hidden_size} columns by {CHUNK}")
        self.native, self.hidden_size, self.warps, self.tiles = (
            native,
            hidden_size,
            warps,
            rows // 16,
        )
        self.steps = hidden_size // (warps * CHUNK)
        self.stages = min(stages, self.steps)
        if self.stages < 2:
            raise ValueError(f"stages must be at least 2, not {self.stages}")
        self.scale_bytes = 4 * self.tiles  # of one row of each tile, over 64 values of K
        self.scales_at = 2 * self.tiles * LINE
        self.inputs_at = self.scales_at + 32 * self.scale_bytes
        self.stage_bytes = self.inputs_at + INPUT_BYTES
        self.ring_bytes = self.stages * self.stage_bytes
        require_room(warps * self.ring_bytes, f"{warps} warps with {self.stages} stages")
        # Blocks that an SM's registers should hold: 128 or 80 a thread, the least with no spills.
        self.resident = (16 if rows == 64 else 24) // warps

    @cute.jit
    def launch(
        self, x, values, scales, global_scales, size, experts, pairs, routing_weights, out, stream
    ):
        self.kernel(
            x, values, scales, global_scales, size, experts, pairs, routing_weights, out
        ).launch(
            grid=(2 * WIDTH // (16 * self.tiles), experts.shape[0], 1),
            block=(32 * self.warps, 1, 1),
            smem=self.warps * self.ring_bytes,
            min_blocks_per_mp=self.resident,
            preferred_smem_carveout=100,  # left out, it would be asked of the driver
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, x, values, scales, global_scales, size, experts, pairs, routing_weights, out):
        thread, _, _ = cute.arch.thread_idx()
        block, item, _ = cute.arch.block_idx()
        warp, lane = cute.arch.make_warp_uniform(thread // 32), thread % 32
        g, t = lane // 4, lane % 4
        rings = Int32(cute.arch.get_dyn_smem(Uint8, alignment=128).toint())
        ring = rings + warp * self.ring_bytes
        first_row = _first_row(block * self.tiles)

        # The bytes at which this lane's copies start, within an expert and a token. Shifts stand
        # for divisions where the compiler would allow for negative numbers.
        value_place = (first_row + g) * (self.hidden_size // 2) + warp * (CHUNK // 2) + t * 16
        scale_tile = (first_row >> 7) * (self.hidden_size // 64) + warp * 2 + lane % 2
        scale_place = (
            scale_tile * 512 + ((first_row & 16) + lane // 2) * 16 + (first_row >> 5 & 3) * 4
        )
        input_place = warp * (2 * CHUNK) + t * 16

        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        # All in one round trip; past the table's end they are junk and go unused.
        items = load_now(size.iterator)
        expert = load_now(experts.iterator + item)
        pair = load_now(pairs.iterator + item * 8 + g)
        if item < items:
            live = pair >= 0
            token = Int32(Uint32(pair) // TOP_K)
            matrix = Int64(expert) * (2 * WIDTH * self.hidden_size // 16)
            sources = (
                values.iterator.toint() + matrix * 8 + value_place,
                scales.iterator.toint() + matrix + scale_place,
                x.iterator.toint() + (token * (2 * self.hidden_size) + input_place),
            )
            for step in cutlass.range_constexpr(self.stages):
                self.fill(ring + step * self.stage_bytes, sources, step, lane, live)
                cute.arch.cp_async_commit_group()
            factors = [global_scales[expert, i] * SHORTFALL.value for i in range(3)]
            slot_weights = [routing_weights[item, 2 * t + i] for i in range(2)]

            sums = self.multiply(ring, sources, lane, live)
            for tile in cutlass.range_constexpr(self.tiles):
                shared(ring + tile * LINE + lane * 16, Float32, 4).store(sums[None, tile].load())
            cute.arch.sync_threads()
            for mine in cutlass.range(warp, self.tiles, self.warps, unroll=1):
                total = self.sum_over_warps(rings + mine * LINE + lane * 16)
                channel = self.channel(first_row + 32 * mine, g)
                for i in cutlass.range_constexpr(2):
                    # Of a tile's rows, the first 8 are up and the others their gates.
                    up = total[i] * (factors[1] * factors[2] * slot_weights[i])
                    gate = total[2 + i] * factors[0]
                    y = gate * cute.arch.rcp_approx(1.0 + cute.exp(-gate, fastmath=True)) * up
                    # As in `_decode`: in `down_gemv`, one token's NaN would reach all.
                    y = cutlass.select_((y < 1e30) & (y > -1e30), y, Float32(0))
                    out[item, 2 * t + i, channel] = BFloat16(y)

    @cute.jit
    def fill(self, stage, sources, step, lane, live):
        """Start the copies of this warp's `step`-th chunk. Empty slots copy no inputs."""
        values, scales, inputs = sources
        k = step * (self.warps * CHUNK)
        for line in cutlass.range_constexpr(2 * self.tiles):
            row = line // 2 * 32 + line % 2 * 8
            source = values + k // 2 + row * (self.hidden_size // 2)
            copy_async(stage + lane * 16 + line * LINE, source, 16, streaming=True)
        size = self.scale_bytes
        copy_async(stage + self.scales_at + lane * size, scales + k * 8, size)
        if live:
            copy_inputs(stage + self.inputs_at, inputs + k * 2, lane)

    @cute.jit
    def multiply(self, ring, sources, lane, live):
        """This warp's part of the product, FP32 [4, tiles] a lane. Leaves the ring idle."""
        sums = cute.make_rmem_tensor((4, self.tiles), Float32)
        inputs = cute.make_rmem_tensor((4, 4), Int32)
        sums.fill(0.0)
        inputs.fill(0)
        stage = ring
        for step in cutlass.range(self.steps, unroll=1):
            cute.arch.cp_async_wait_group(self.stages - 1)
            cute.arch.sync_warp()  # scales and inputs were copied by other lanes
            words, scales = self.read_weights(stage, lane)
            if live:
                found = read_inputs(stage + self.inputs_at, lane)
                for i in cutlass.range_constexpr(4):
                    inputs[None, i].store(found[i])
            # Refill before the arithmetic, so that every stage is in flight during it.
            cute.arch.sync_warp()
            if step + self.stages < self.steps:
                self.fill(stage, sources, step + self.stages, lane, live)
            cute.arch.cp_async_commit_group()
            stage += self.stage_bytes
            if stage == ring + self.ring_bytes:
                stage = ring
            self.accumulate(sums, words, scales, inputs, lane)
        return sums

    def read_weights(self, stage, lane):
        """Four words for each line, and a word of scales for each tile of rows g and g + 8."""
        lines = [stage + lane * 16 + line * LINE for line in range(2 * self.tiles)]
        first = stage + self.scales_at + lane // 2 * self.scale_bytes
        halves = [first, first + 16 * self.scale_bytes]
        return (
            [shared(line, Int32, 4).load() for line in lines],
            [shared(half, Int32, self.tiles).load() for half in halves],
        )

    def accumulate(self, sums, words, scales, inputs, lane):
        inputs = [inputs[None, word].load() for word in range(4)]
        for tile in range(self.tiles):
            total = [sums[i, tile] for i in range(4)]
            mine = words[2 * tile : 2 * tile + 2], [half[tile] for half in scales]
            total = add_tile(total, *mine, inputs, lane, self.native)
            for i in range(4):
                sums[i, tile] = total[i]

    def sum_over_warps(self, address):
        total = shared(address, Float32, 4).load()
        for warp in range(1, self.warps):
            total += shared(address + warp * self.ring_bytes, Float32, 4).load()
        return total

    def channel(self, first_row, g):
        """The place, in `pair_order`, of what rows g and g + 8 of a tile give."""
        k = (first_row >> 5) * 16 + g * 2 + (first_row >> 4 & 1)
        return k if self.native else (k & ~7) + (k & 3) * 2 + (k >> 2 & 1)
