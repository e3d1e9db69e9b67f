"""The whole MoE block, from the normed hidden state to the un-reduced output."""

import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from vllm.forward_context import set_forward_context

from glmpatch.ops.adoption import require
from glmpatch.ops.choices import Choices
from glmpatch.ops.moe.adapter import MAX_TOKENS_BESIDE_STOCK, STATE, BlockState
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal, arch
from glmpatch.ops.testbed.engine import Layers
from glmpatch.ops.testbed.timing import graph_time_us
from glmpatch.ops.testbed.trial import KernelTrial
from glmpatch.plan import Config, Shape
from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.nvfp4_moe import cases, layout, reference
from glmpatch_kernels.nvfp4_moe.config import MoeConfig, candidates


class MoeTrial(KernelTrial):
    op, config_type, slot = "moe", MoeConfig, STATE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        require(layers.blocks, "the block's shape is not supported")
        self.owns_layout = not layers.blocks[0][0].stock_shares_layout
        self._blocks = [block.block for block, _ in layers.blocks]
        self._ours = [copy or block.weights() for block, copy in layers.blocks]
        self._inputs: dict[int, torch.Tensor] = {}
        self._expected: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        if arch() >= 100 and tokens > MAX_TOKENS_BESIDE_STOCK:
            return []
        return [asdict(config) for config in candidates(tokens, arch())]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        return partial(cases.rehearse, tokens, MoeConfig(**config), shape.experts, shape.hidden)

    def error(self, tokens: int, config: Config | None) -> float:
        x, weights = self._input(tokens)[0], self._ours[0]
        if tokens not in self._expected:
            rows = reference.settled_rows(x, weights)
            self._expected[tokens] = rows, reference.moe_block(x, weights)[rows]
        rows, expected = self._expected[tokens]
        with self.serving(config):
            return worst_row_error(self._run(0, x)[rows], expected)

    def time_us(self, tokens: int, config: Config | None) -> float:
        calls = [partial(self._run, i, x) for i, x in enumerate(self._input(tokens))]
        with self.serving(config):
            return graph_time_us(calls, warm_up=1 if config else len(calls))

    def states(self, choices: Choices[MoeConfig]) -> dict[Any, BlockState]:
        return dict(zip(self._blocks, (BlockState(choices, w) for w in self._ours), strict=True))

    def variant(self, name: str) -> AbstractContextManager[None]:
        return self.skewed_routing() if name == "skewed" else super().variant(name)

    def least_bytes(self, tokens: int) -> float:
        inputs, w = self._input(tokens), self._ours[0]
        touched = statistics.mean(
            len(reference.route(x, weights)[0].unique())
            for x, weights in zip(inputs, self._ours, strict=False)
        )
        expert = sum(t[0].nbytes for t in (w.gate_up, w.gate_up_scales, w.down, w.down_scales))
        dense = w.router.nbytes + w.shared_gate_up.nbytes + w.shared_down.nbytes
        return touched * expert + dense + 2 * inputs[0].nbytes

    def least_flops(self, tokens: int) -> float:
        shape = self._layers.shape
        return 2 * tokens * shape.hidden * (shape.experts + (layout.TOP_K + 1) * 3 * layout.WIDTH)

    @contextmanager
    def skewed_routing(self) -> Iterator[None]:
        """Both sides favour some experts: the busiest tenth gets about 38% of the choices."""
        generator = torch.Generator("cuda").manual_seed(1)
        saved = [weights.router_bias.clone() for weights in self._ours]
        for bias in (weights.router_bias for weights in self._ours):
            bias += 0.07 * torch.randn(bias.shape, device="cuda", generator=generator)
        self._expected.clear()
        try:
            yield
        finally:
            for weights, bias in zip(self._ours, saved, strict=True):
                weights.router_bias.copy_(bias)
            self._expected.clear()

    def _input(self, tokens: int) -> torch.Tensor:
        """BF16 [blocks, T, H]. A large batch overflows L2 by itself, and gets two blocks."""
        if tokens not in self._inputs:
            size = (
                len(self._ours) if tokens <= 16 else 4 if tokens <= 512 else 2,
                tokens,
                self._layers.shape.hidden,
            )
            generator = torch.Generator("cuda").manual_seed(tokens)
            self._inputs[tokens] = torch.randn(size, device="cuda", generator=generator).bfloat16()
        return self._inputs[tokens]

    def _run(self, block: int, x: torch.Tensor) -> torch.Tensor:
        with set_forward_context(None, self._layers.runner.vllm_config, len(x)):
            return self._blocks[block](x)
