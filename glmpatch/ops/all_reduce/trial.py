"""The all-reduce and its norm, between the projection before it and the one after."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from vllm.models.common.ops import fused_allreduce_rms_norm as stock

from glmpatch.host.gpus import NODE_GPUS
from glmpatch.ops.adoption import from_every_rank, random_input
from glmpatch.ops.all_reduce import adapter
from glmpatch.ops.all_reduce.state import STATE, Exchange, outbox_for
from glmpatch.ops.choices import Choices
from glmpatch.ops.testbed import ranks
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal
from glmpatch.ops.testbed.engine import Layers
from glmpatch.ops.testbed.timing import graph_time_us
from glmpatch.ops.testbed.trial import KernelTrial
from glmpatch.plan import Config, Shape
from glmpatch_kernels.exchange import cases, reference
from glmpatch_kernels.exchange.config import MOST_TOKENS, AllReduceConfig, all_reduce_candidates
from glmpatch_kernels.nvfp4_moe.config import MoeConfig
from glmpatch_kernels.nvfp4_moe.op import moe_block
from glmpatch_kernels.overlap import beside_previous_kernel
from glmpatch_kernels.projection.config import GemmConfig
from glmpatch_kernels.projection.op import linear

# Those kernels of o_proj and down that can push.
_O_PROJ = GemmConfig(depth=4, blocks=132)
_MOE = MoeConfig(up_stages=3, down_cute=True, down_warps=12)


class AllReduceTrial(KernelTrial):
    op, config_type, slot = "all_reduce", AllReduceConfig, STATE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        hidden = layers.shape.hidden
        self._norms = [norm for layer in layers.decoder for norm in adapter.norms_of(layer, hidden)]
        self._producers = [
            each
            for layer in layers.decoder
            for each in adapter.producers_of(layer, len(layers.decoder))
        ]
        self._mailboxes = ranks.mailboxes(layers, self.op, adapter.rooms(hidden))

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        return [asdict(config) for config in all_reduce_candidates() if tokens <= MOST_TOKENS]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        case = AllReduceConfig(**config), NODE_GPUS, MOST_TOKENS, shape.hidden
        return partial(cases.rehearse_all_reduce, *case)

    def error(self, tokens: int, config: Config | None) -> float:
        (mailbox,), norm, gain = self._mailboxes, self._norms[0], self._norms[0].weight.data
        torch.manual_seed(tokens)
        case = mailbox.ranks, tokens, len(gain), gain.device
        inputs = [cases.random_terms(*case) for _ in range(ranks.INPUTS)]
        # Stock writes into its inputs.
        producers: list[Callable[[], torch.Tensor]] = [
            each[mailbox.rank].clone for each, _ in inputs
        ]
        for index, produce in enumerate(self._pushers(tokens) if config and config["push"] else ()):
            partials = torch.stack(from_every_rank(produce().cpu())).to(gain.device)
            inputs[index] = partials, inputs[index][1]
            producers[index] = partial(produce, outbox=mailbox.outbox)

        def run(index: int) -> torch.Tensor:
            terms = producers[index](), inputs[index][1].clone()
            return torch.stack(stock.fused_allreduce_rms_norm(*terms, norm))

        def error(index: int, found: torch.Tensor) -> float:
            expected = reference.all_reduce_norm(*inputs[index], gain, norm.variance_epsilon)
            return reference.error(found.unbind(), expected)

        with self.serving(config):
            rounds = [partial(run, index) for index in range(ranks.INPUTS)]
            return ranks.steady_error(rounds, mailbox, error, replicated=True)

    def _pushers(self, tokens: int) -> Iterator[Callable[..., torch.Tensor]]:
        weight = self._layers.attention[0].o_proj.weight.data
        yield partial(linear, random_input(tokens, weight), weight, _O_PROJ)
        for block, copy in self._layers.blocks[:1]:
            weights = copy or block.weights()
            yield partial(moe_block, random_input(tokens, weights.router), weights, _MOE)

    def time_us(self, tokens: int, config: Config | None) -> float:
        """Both sides have projections that can load early. Whole layers then have the plan's."""
        width = self._layers.attention[0].o_proj.weight.shape[1]
        x, residual = (
            torch.randn(tokens, n, device="cuda").bfloat16()
            for n in (width, self._layers.shape.hidden)
        )

        def run(layer: Any) -> None:
            attention = layer.self_attn
            outbox = outbox_for(attention.o_proj, tokens)
            partial_sum = linear(x, attention.o_proj.weight.data, _O_PROJ, outbox)
            normed, _ = stock.fused_allreduce_rms_norm(partial_sum, residual, layer.input_layernorm)
            with beside_previous_kernel():
                linear(normed, attention.fused_qkv_a_proj.weight.data, GemmConfig())

        with self.serving(config):
            return graph_time_us([partial(run, layer) for layer in self._layers.decoder])

    def least_bytes(self, tokens: int) -> float:
        attention = self._layers.attention[0]
        return attention.o_proj.weight.nbytes + attention.fused_qkv_a_proj.weight.nbytes

    def states(self, choices: Choices[AllReduceConfig]) -> dict[Any, Any]:
        return dict.fromkeys(self._norms + self._producers, Exchange(choices, self._mailboxes))
