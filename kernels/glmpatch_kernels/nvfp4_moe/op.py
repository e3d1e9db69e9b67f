"""The whole MoE block of one rank: router, top 8, routed experts, shared expert, weighted sum."""

from contextlib import nullcontext

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from glmpatch_kernels._outbox import Outbox
from glmpatch_kernels.arguments import require_tensor
from glmpatch_kernels.launching import launch, target_arch
from glmpatch_kernels.nvfp4_moe import _combine, _decode, _fp4, _persistent, _routing
from glmpatch_kernels.nvfp4_moe.config import (
    CUTE_DOWN_ROWS,
    DECODE_TOKENS,
    FUSED_ROUTING_TOKENS,
    MoeConfig,
)
from glmpatch_kernels.nvfp4_moe.layout import TOP_K, WIDTH, MoeWeights
from glmpatch_kernels.overlap import beside_previous_kernel
from glmpatch_kernels.toolchain import has_native_fp4


def moe_block(
    x: torch.Tensor,
    weights: MoeWeights,
    config: MoeConfig,
    padding: torch.Tensor | None = None,
    outbox: Outbox | None = None,
) -> torch.Tensor:
    """BF16 x [T, H] to a fresh, un-reduced BF16 [T, H]. Safe to capture in a CUDA graph.

    Rows that bool `padding` [T] marks bring in no experts, and their results mean nothing.
    The CuTe DSL kernel for down also pushes the result to `outbox`.
    """
    hidden = weights.router.shape[1]
    if x.dtype != torch.bfloat16 or x.ndim != 2 or x.shape[1] != hidden:
        raise ValueError(f"x must be BF16 [tokens, {hidden}], not {x.dtype} {list(x.shape)}")
    if config.slots == 8 and len(x) > DECODE_TOKENS:
        raise ValueError(f"a config of 8 slots takes up to {DECODE_TOKENS} tokens, not {len(x)}")
    if len(x) == 0:
        return torch.empty_like(x)
    if padding is not None:
        require_tensor("padding", padding, torch.bool, (len(x),))
    call = _Call(x.contiguous(), weights, config, padding)
    return call.decode(outbox) if config.slots == 8 else call.grouped()


def _native_fp4(config: MoeConfig) -> bool:
    """The conversion sets the order along K, so all launches of a call must share it."""
    native = has_native_fp4(target_arch())
    if native and (config.up_stages or config.down_cute):
        from glmpatch_kernels.nvfp4_moe import _cute  # takes seconds

        return _cute.HAS_NATIVE_FP4
    return native


class _Call:
    """The buffers of one call. All live until its last launch, since launches overlap."""

    def __init__(
        self, x: torch.Tensor, weights: MoeWeights, config: MoeConfig, padding: torch.Tensor | None
    ) -> None:
        self.x, self.weights, self.config = x, weights, config
        # The marks and their count. With none, any bytes will do, and no other kernel is compiled.
        self.padding = (weights.down, 0) if padding is None else (padding.view(torch.uint8), len(x))
        self.tokens, self.hidden_size = x.shape
        self.experts = len(weights.router)
        self.native_fp4 = _native_fp4(config)
        self.items = _routing.most_items(self.tokens, self.experts, config.slots)
        self.w13 = _fp4.Nvfp4(weights.gate_up, weights.gate_up_scales)
        self.w2 = _fp4.Nvfp4(weights.down, weights.down_scales)
        self.router = _routing.Router(weights.router, weights.router_bias, weights.routed_scale)
        self.shared = _routing.SharedExpert(
            weights.shared_gate_up, weights.shared_down, x.new_empty(self.tokens, WIDTH)
        )
        self.out = torch.empty_like(x)
        # Gate/up has read this before anything is written to the output.
        self.reordered = self.out

    def decode(self, outbox: Outbox | None) -> torch.Tensor:
        x, config = self.x, self.config
        fused = config.router_fused and self.tokens <= FUSED_ROUTING_TOKENS
        in_gluon = not (config.up_stages or config.down_cute)
        lone_token = config.lone_token and self.tokens == 1 and fused and in_gluon
        logits = x.new_empty(self.tokens, self.experts, dtype=torch.float32)
        self.table = _routing.Table(
            size=x.new_empty(1, dtype=torch.int32),
            experts=x.new_empty(self.items, dtype=torch.int32),
            pairs=x.new_empty(self.items, 8, dtype=torch.int32),
            routing_weights=x.new_empty(self.items, 8, dtype=torch.float32),
        )
        if fused:
            with beside_previous_kernel():
                self._route_few(logits, write_table=not lone_token)
        else:
            self._sort_pairs(self._route_many())
        intermediate = x.new_empty(self.items, 8, WIDTH)
        if config.up_stages:
            self._gate_up_in_cute(intermediate)
        else:
            self._gate_up_in_gluon(logits, intermediate, lone_token)
        if config.down_cute and self.hidden_size % CUTE_DOWN_ROWS == 0:
            self._down_in_cute(intermediate, outbox)
        else:
            self._down_in_gluon(intermediate, lone_token)
        return self.out

    def grouped(self) -> torch.Tensor:
        x, w, config = self.x, self.weights, self.config
        topk = self._route_many()
        intermediate = x.new_empty(self.tokens * TOP_K, WIDTH)
        expert_outputs = x.new_empty(self.tokens * TOP_K, self.hidden_size)
        self.sorted = items = _routing.Items(
            size=x.new_empty(1, dtype=torch.int32),
            records=x.new_empty(self.items, 3, dtype=torch.int32),
            tokens=x.new_empty(self.tokens * TOP_K, dtype=torch.int32),
        )
        launch(
            _routing.sort_rows,
            (self.experts,),
            *(topk, items, self.tokens),
            EXPERTS=self.experts,
            SLOTS=config.slots,
            TOKENS=1024 if self.tokens <= 1024 else 4096,
            warps=8,
        )
        common = {"HIDDEN": self.hidden_size, "SLOTS": config.slots, "WGMMA": config.wgmma}
        launch(
            _persistent.gate_up_tiles,
            (config.blocks,),
            *(self.reordered, _persistent.boxes_of(w.gate_up), self.w13, w.global_scales),
            *(items, intermediate),
            **common,
            NATIVE_FP4=self.native_fp4,
            SPAN=config.up_span,
            STAGES=_persistent.most_stages(config.slots, config.up_span, resident=False),
            warps=4,
        )
        stages = _persistent.most_stages(config.slots, config.down_span, resident=True)
        launch(
            _persistent.down_tiles,
            (config.blocks,),
            *(intermediate, _persistent.boxes_of(w.down), self.w2, items, expert_outputs),
            **common,
            NATIVE_FP4=self.native_fp4,
            SPAN=config.down_span,
            STAGES=min(stages, (2 * config.turns_per_block + 2) // config.down_span),
            TURNS=config.turns_per_block,
            warps=4,
        )
        parts = min(config.combine_parts, triton.cdiv(self.tokens, _combine.TURN.value))
        launch(
            _combine.combine_rows,
            (self.hidden_size // (32 * _combine.WARPS.value), parts),
            *(expert_outputs, self.shared, topk, self.out, self.tokens),
            HIDDEN=self.hidden_size,
            warps=_combine.WARPS.value,
        )
        return self.out

    def _gate_up_in_gluon(
        self, logits: torch.Tensor, intermediate: torch.Tensor, lone_token: bool
    ) -> None:
        w, config = self.weights, self.config
        launch(
            _decode.gate_up_gemv,
            (2 * WIDTH // config.up_rows, self.items),
            *(self.reordered, self.w13, self.w2, w.global_scales, self.router, logits),
            *(self.table, intermediate, self.hidden_size),
            HIDDEN=self.hidden_size,
            EXPERTS=self.experts,
            ROWS=config.up_rows,
            WARPS=config.up_warps,
            CHUNK=config.up_chunk,
            LONE_TOKEN=lone_token,
            PREFETCH_DOWN=config.prefetch_down,
            NATIVE_FP4=self.native_fp4,
            maxnreg=config.up_registers,
            warps=config.up_warps,
        )

    def _gate_up_in_cute(self, intermediate: torch.Tensor) -> None:
        from glmpatch_kernels.nvfp4_moe import _cute  # takes seconds

        config = self.config
        shape = {"rows": config.up_rows, "warps": config.up_warps, "stages": config.up_stages}
        _cute.launch_gate_up(
            self.reordered, self.weights, self.table, intermediate, self.native_fp4, **shape
        )

    def _down_in_gluon(self, intermediate: torch.Tensor, lone_token: bool) -> None:
        config = self.config
        tiles = config.down_tiles if self.hidden_size % (16 * config.down_tiles) == 0 else 1
        launch(
            _decode.down_gemv,
            (self.hidden_size // (16 * tiles),),
            *(intermediate, self.w2, self.shared, self.table, self.out, self.tokens),
            HIDDEN=self.hidden_size,
            TOKENS=max(8, triton.next_power_of_2(self.tokens)),
            TILES=tiles,
            WARPS=config.down_warps,
            CHUNK=config.down_chunk,
            SETS=config.down_sets,
            TABLE_IS_EARLY=not lone_token,
            NATIVE_FP4=self.native_fp4,
            warps=config.down_warps,
        )

    def _down_in_cute(self, intermediate: torch.Tensor, outbox: Outbox | None) -> None:
        from glmpatch_kernels.nvfp4_moe import _cute_down  # takes seconds

        tensors = (intermediate, self.weights, self.shared, self.table, self.out)
        _cute_down.launch_down(*tensors, self.native_fp4, outbox, warps=self.config.down_warps)

    def _route_few(self, logits: torch.Tensor, write_table: bool) -> None:
        w, warps = self.weights, self.config.router_warps
        launch(
            _routing.route_few,
            ((self.experts + 2 * WIDTH) // 8 + self.hidden_size // 512,),
            *(self.x, self.router, self.shared, w.global_scales, logits),
            *(self.reordered, w._arrivals, self.table, self.tokens, *self.padding),
            HIDDEN=self.hidden_size,
            EXPERTS=self.experts,
            TOKENS=triton.next_power_of_2(self.tokens),
            WARPS=warps,
            WRITE_TABLE=write_table,
            NATIVE_FP4=self.native_fp4,
            maxnreg=min(255, 2048 // warps),  # or the assembler saves registers by loading late
            warps=warps,
        )

    def _route_many(self) -> _routing.TopK:
        x, w, tokens = self.x, self.weights, self.tokens
        # Split K until there are enough blocks to fill the chip.
        filling = 32 * (self.config.router_tokens or 64) // triton.next_power_of_2(tokens)
        splits = min(8, max(1, filling))
        sums = x.new_empty(tokens, splits, self.experts + 2 * WIDTH, dtype=torch.float32)
        topk = _routing.TopK(
            marks=x.new_empty(32, tokens, dtype=torch.int32),
            rows=x.new_empty(tokens, TOP_K, dtype=torch.int32),
            weights=x.new_empty(tokens, TOP_K, dtype=torch.float32),
            counts=x.new_empty(self.experts, dtype=torch.int32),
        )
        self._routing_buffers = (sums, topk)
        project = self._project_in_quarters if self.config.router_tokens else self._project_many
        with beside_previous_kernel() if self.config.slots == 8 else nullcontext():
            project(sums, topk)
        launch(
            _routing.route_token,
            (tokens, 2 + self.hidden_size // 2048),
            *(x, sums, self.router, self.shared, w.global_scales, topk, self.reordered),
            *self.padding,
            HIDDEN=self.hidden_size,
            EXPERTS=self.experts,
            SPLITS=splits,
            FOR_GROUPED=self.config.slots > 8,
            NATIVE_FP4=self.native_fp4,
            warps=1,
        )
        return topk

    def _project_many(self, sums: torch.Tensor, topk: _routing.TopK) -> None:
        tokens, splits, columns = sums.shape
        rows = min(64, self.experts)
        launch(
            _routing.project_many,
            (columns // rows, triton.cdiv(tokens, 64), splits),
            *(self.x, self.router, self.shared, sums, topk, tokens),
            HIDDEN=self.hidden_size,
            EXPERTS=self.experts,
            TOKENS=64,
            ROWS=rows,
            SPLITS=splits,
            warps=4,
            num_stages=12 if self.config.slots == 8 else 6,  # decode: a whole split at once
        )

    def _project_in_quarters(self, sums: torch.Tensor, topk: _routing.TopK) -> None:
        w, config = self.weights, self.config
        block, splits = config.router_tokens, sums.shape[1]
        boxes = (self.x, block), (w.router, self.experts // 4), (w.shared_gate_up, WIDTH // 2)
        launch(
            _routing.project_quarters,
            (4, triton.cdiv(self.tokens, block), splits),
            *(TensorDescriptor.from_tensor(matrix, [rows, 64]) for matrix, rows in boxes),
            *(sums, topk, self.tokens),
            HIDDEN=self.hidden_size,
            SPLITS=splits,
            warps=4 if block == 64 else 8,
            num_stages=config.router_stages,
        )

    def _sort_pairs(self, topk: _routing.TopK) -> None:
        launch(
            _routing.sort_pairs,
            (self.experts,),
            *(topk, self.table, self.tokens),
            EXPERTS=self.experts,
            SLOTS=self.config.slots,
            TOKENS=256,
            warps=4,
        )
