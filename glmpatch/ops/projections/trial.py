"""From the normed hidden state to the queries and the cached keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from glmpatch.ops.choices import Choices
from glmpatch.ops.projections.adapter import STATE, LayerState, cache_slots, read_weights
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal, arch
from glmpatch.ops.testbed.engine import Layers
from glmpatch.ops.testbed.timing import graph_time_us, hold
from glmpatch.ops.testbed.trial import KernelTrial
from glmpatch.plan import Config, Shape
from glmpatch_kernels.projection import cases, reference
from glmpatch_kernels.projection.config import GemmConfig, gemm_candidates
from glmpatch_kernels.projection.layout import Queries
from glmpatch_kernels.sparse_mla.layout import PAGE, PLAIN_ROW, SCALED_ROW

# Past the first three layers one in four has an indexer, about as in the whole model.
_LAYERS = slice(3, None)
_ALL_REDUCE_US = 8  # the least that is published for eight GPUs


class ProjectionsTrial(KernelTrial):
    op, config_type, slot = "projections", GemmConfig, STATE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        self._weights = {layer: read_weights(layer) for layer in layers.attention[_LAYERS]}

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        return [asdict(config) for config in gemm_candidates(tokens)]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        row = SCALED_ROW if cache_format == "fp8_ds_mla" else PLAIN_ROW
        ours = GemmConfig(**config)
        return partial(cases.rehearse_queries, tokens, ours, shape.hidden, row, arch() >= 100)

    def error(self, tokens: int, config: Config | None) -> float:
        errors = []
        with self.serving(config), self._step(tokens) as (x, positions):
            for layer, weights in list(self._weights.items())[2:4]:  # without an indexer, and with
                slots = cache_slots(layer, weights)
                for cache in filter(None, slots):
                    cache.cache[: tokens + 1] = 0
                queries = _queries(layer, _up_to_attention(layer, x, positions))
                errors.append(reference.error(x, positions, weights, *slots, queries))
        return torch.tensor(errors).max().item()

    def time_us(self, tokens: int, config: Config | None) -> float:
        """It includes a wait like an all-reduce's, during which ours loads its weights."""

        def run(layer: Any, *inputs: torch.Tensor) -> None:
            hold(_ALL_REDUCE_US)
            _up_to_attention(layer, *inputs)

        with self.serving(config), self._step(tokens) as inputs:
            calls = [partial(run, layer, *inputs) for layer in self._weights]
            return graph_time_us(calls, warm_up=len(calls))

    def least_bytes(self, tokens: int) -> float:
        tensors = [t for w in self._weights.values() for t in (w.qkv_a, w.q_b, w.w_uk)]
        for indexer in filter(None, (weights.indexer for weights in self._weights.values())):
            tensors += [indexer.key_and_weights, indexer.query]
        return sum(tensor.nbytes for tensor in tensors) / len(self._weights)

    def states(self, choices: Choices[GemmConfig]) -> dict[Any, LayerState]:
        return {layer: LayerState(choices, read_weights(layer)) for layer in self._layers.attention}

    @contextmanager
    def _step(self, tokens: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each token is a request of its own, at a position in its first page."""
        torch.manual_seed(tokens)
        x = torch.randn(tokens, self._layers.shape.hidden, device="cuda").bfloat16()
        pages = torch.arange(1, tokens + 1, device="cuda")
        table = pages.int()[:, None].repeat(1, 4096 // PAGE)
        with self._layers.step(tokens, table, PAGE - 6) as positions:
            yield x, positions


class _HandedOver(Exception):
    pass


def _hand_over(*tensors: Any) -> None:
    raise _HandedOver(*tensors)


def _up_to_attention(layer: Any, x: torch.Tensor, positions: torch.Tensor) -> tuple[Any, ...]:
    """The layer's own forward pass, stopped where it calls attention, and that call's arguments."""
    layer._sparse_indexer_and_attn = _hand_over
    try:
        layer(positions, x)
    except _HandedOver as stop:
        return stop.args
    finally:
        del layer._sparse_indexer_and_attn
    raise RuntimeError("the layer did not call its attention")


def _queries(layer: Any, handed_over: tuple[Any, ...]) -> Queries:
    _, _, _, _, index_query, _, head_weights, _, _, latent, query, _ = handed_over
    whole = query if layer._fp8_query else torch.cat((latent, query), dim=2)
    return Queries(whole, index_query, head_weights)
