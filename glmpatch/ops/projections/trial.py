"""From the normed hidden state to the queries and the cached keys; and o_proj."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from vllm.forward_context import set_forward_context

from glmpatch.ops.adoption import arch
from glmpatch.ops.o_proj import adapter as o_proj
from glmpatch.ops.projections.adapter import cache_slots, read_weights
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal
from glmpatch.ops.testbed.engine import Layers
from glmpatch.ops.testbed.timing import graph_time_us
from glmpatch.ops.testbed.trial import KernelTrial
from glmpatch.plan import Config, Shape
from glmpatch_kernels.projection import cases, op, reference
from glmpatch_kernels.projection.config import (
    GemmConfig,
    QueryConfig,
    gemm_candidates,
    query_candidates,
)
from glmpatch_kernels.projection.layout import Queries
from glmpatch_kernels.sparse_mla.layout import PAGE, PLAIN_ROW, SCALED_ROW

# Past the first three layers one in four has an indexer, about as in the whole model.
_LAYERS = slice(3, None)


class ProjectionsTrial(KernelTrial):
    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        self._weights = {layer: read_weights(layer) for layer in layers.attention[_LAYERS]}

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        return [asdict(config) for config in query_candidates(tokens)]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        row = SCALED_ROW if cache_format == "fp8_ds_mla" else PLAIN_ROW
        ours = QueryConfig(**config)
        return partial(cases.rehearse_queries, tokens, ours, shape.hidden, row, arch() >= 100)

    def error(self, tokens: int, config: Config | None) -> float:
        errors = []
        with self._step(tokens) as (x, positions):
            for layer, weights in list(self._weights.items())[2:4]:  # without an indexer, and with
                slots = cache_slots(layer, weights)
                for cache in filter(None, slots):
                    cache.cache[: tokens + 1] = 0
                queries = self._run(layer, x, positions, config)
                errors.append(reference.error(x, positions, weights, *slots, queries()))
        return torch.tensor(errors).max().item()

    def time_us(self, tokens: int, config: Config | None) -> float:
        with self._step(tokens) as inputs:
            calls = [partial(self._run, layer, *inputs, config) for layer in self._weights]
            return graph_time_us(calls, warm_up=len(calls))

    def least_bytes(self, tokens: int) -> float:
        tensors = [t for w in self._weights.values() for t in (w.qkv_a, w.q_b, w.w_uk)]
        for indexer in filter(None, (weights.indexer for weights in self._weights.values())):
            tensors += [indexer.key_and_weights, indexer.query]
        return sum(tensor.nbytes for tensor in tensors) / len(self._weights)

    @contextmanager
    def _step(self, tokens: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each token is a request of its own, at a position in its first page."""
        torch.manual_seed(tokens)
        x = torch.randn(tokens, self._layers.shape.hidden, device="cuda").bfloat16()
        positions = torch.full((tokens,), PAGE - 7, device="cuda")
        pages = torch.arange(1, tokens + 1, device="cuda")
        table = pages.int()[:, None].repeat(1, 4096 // PAGE)
        metadata = self._layers.metadata(tokens, table, PAGE - 6)
        slots = dict.fromkeys(metadata, pages * PAGE + positions)
        with set_forward_context(
            metadata, self._layers.runner.vllm_config, tokens, slot_mapping=slots
        ):
            yield x, positions

    def _run(
        self, layer: Any, x: torch.Tensor, positions: torch.Tensor, config: Config | None
    ) -> Any:
        """Returns a function that gathers the `Queries`, so that gathering is not timed."""
        if config is not None:
            weights = self._weights[layer]
            slots, selection = cache_slots(layer, weights), layer.topk_indices_buffer
            ours = op.prepare_attention(
                x, positions, weights, *slots, selection, QueryConfig(**config)
            )
            return lambda: ours
        # Stock's own forward, stopped where it hands over to attention.
        layer._sparse_indexer_and_attn = _hand_over
        try:
            layer(positions, x)
        except _HandedOver as stop:
            _, _, _, _, index_query, _, shares, _, _, latent, query, _ = stop.args
        finally:
            del layer._sparse_indexer_and_attn
        return lambda: Queries(
            query if layer._fp8_query else torch.cat((latent, query), dim=2), index_query, shares
        )


class _HandedOver(Exception):
    pass


def _hand_over(*tensors: Any) -> None:
    raise _HandedOver(*tensors)


class OutputTrial(KernelTrial):
    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        self._linears = [layer.o_proj for layer in layers.attention]
        o_proj.require_covered(self._linears[0])

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        return [asdict(config) for config in gemm_candidates(tokens)]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        depth = shape.heads * shape.v_head
        return partial(cases.rehearse_linear, tokens, GemmConfig(**config), shape.hidden, depth)

    def error(self, tokens: int, config: Config | None) -> float:
        weight = self._linears[0].weight.data
        return o_proj.error(weight, tokens, lambda x: self._run(self._linears[0], x, config))

    def time_us(self, tokens: int, config: Config | None) -> float:
        x = torch.randn(tokens, self._linears[0].weight.shape[1], device="cuda").bfloat16()
        return graph_time_us([partial(self._run, linear, x, config) for linear in self._linears])

    def least_bytes(self, tokens: int) -> float:
        return self._linears[0].weight.nbytes

    def _run(self, linear: Any, x: torch.Tensor, config: Config | None) -> torch.Tensor:
        return op.linear(x, linear.weight.data, GemmConfig(**config)) if config else linear(x)[0]
