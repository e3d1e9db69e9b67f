"""A layer's indexer and attention in steps with prompt tokens.

Ours are timed in a graph. Stock's leave the graph, and the host launches them while the GPU runs
the layer's experts. So they cost their kernels' time, or the host's beyond that of the experts.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from glmpatch.ops.adoption import random_input
from glmpatch.ops.attention_layers import row_bytes
from glmpatch.ops.choices import Choices
from glmpatch.ops.prompt_graph import adapter
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal, arch
from glmpatch.ops.testbed.engine import Layers
from glmpatch.ops.testbed.timing import eager_times_us, graph_time_us
from glmpatch.ops.testbed.trial import KernelTrial
from glmpatch.plan import Config, Shape
from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.indexer import cases as index_cases
from glmpatch_kernels.indexer import reference as index_reference
from glmpatch_kernels.prompt_attention import cases, layout, reference
from glmpatch_kernels.prompt_attention.config import PromptConfig, candidates
from glmpatch_kernels.sparse_mla import cases as mla_cases
from glmpatch_kernels.sparse_mla import layout as mla

_STREAMS = [(4096, cases.DECODE)] * 4
_CACHED, _SYSTEM_PROMPT, _LONGEST_PROMPT, _LONGEST_TURN = 32_768, 128, 1536, 1024
# The indexer of the largest graph has room for this context.
_LONG, _MAX_LONG_STREAMS = 40_960, 64
_PAGES = 8 * _LONG // mla.PAGE
_CHECKED_ROWS = 24


def _steps(tokens: int) -> list[list[cases.Request]]:
    """Short prompts beside four streams, and beside many long ones. At sizes that stock does not
    shard, also a cached turn."""
    long = [(_LONG - cases.DECODE, cases.DECODE)] * min(tokens // 8, _MAX_LONG_STREAMS)
    turn = [*_STREAMS, (_CACHED, tokens - cases.DECODE * len(_STREAMS))]
    steps = [_with_prompts(streams, tokens) for streams in (_STREAMS, long)]
    return [*steps, turn] if tokens <= _LONGEST_TURN else steps


def _with_prompts(streams: list[cases.Request], tokens: int) -> list[cases.Request]:
    new = tokens - cases.DECODE * len(streams)
    first = min(new, _LONGEST_PROMPT)
    return [*streams, *[(_SYSTEM_PROMPT, new - first)] * (new > first), (0, first)]


class PromptGraphTrial(KernelTrial):
    op, config_type, slot = adapter.NAME, PromptConfig, adapter.STATE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        self._group = layers.attention[2:6]  # One indexer's layers.
        first = self._group[0]
        adapter.check_support(first)
        self._row = row_bytes(first)
        rows = mla_cases.random_rows(_PAGES * mla.PAGE, self._row, "cuda")
        self._caches = dict.fromkeys(self._group, rows.view(_PAGES, mla.PAGE, self._row))
        index_pages = index_cases.random_pages(_PAGES, mqa_logits_use_mx_scales(), "cuda")
        self._caches[first.indexer.k_cache] = index_pages
        orders = torch.rand(_MAX_LONG_STREAMS + 2, _PAGES, device="cuda").argsort()
        self._page_table = orders[:, : _LONG // mla.PAGE].int().contiguous()

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        return [asdict(config) for config in candidates(tokens)]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        row = mla.SCALED_ROW if cache_format == "fp8_ds_mla" else mla.PLAIN_ROW
        return partial(cases.rehearse, PromptConfig(**config), row, arch() >= 100)

    def error(self, tokens: int, config: Config | None) -> float:
        if config is None:
            raise ValueError("stock's attention to prompts is not checked here")
        errors, layer = [], self._group[0]
        rows = torch.linspace(0, tokens - 1, _CHECKED_ROWS).long().tolist()
        for requests in _steps(tokens):
            with self._step(requests, config) as (step, tensors):
                # On a copy, since vLLM may rotate the query in place.
                copy = tuple(None if each is None else each.clone() for each in tensors)
                layer._sparse_indexer_and_attn(*tensors)
                expected = reference.attend(*adapter.kernel_arguments(layer, step, copy), rows)
                keys, selection = adapter.index_keys(layer.indexer, step), layer.topk_indices_buffer
            errors.append(worst_row_error(tensors[-1][rows], expected))
            errors.append(index_reference.error(tensors[4], tensors[6], keys, selection, rows))
        return torch.tensor(errors).max().item()

    def time_us(self, tokens: int, config: Config | None) -> float:
        times, hidden_us = [], 0.0 if config else self._experts_us(tokens)
        for requests in _steps(tokens):
            with self._step(requests, config) as (_, tensors):
                calls = [partial(each._sparse_indexer_and_attn, *tensors) for each in self._group]
                if config:
                    times.append(graph_time_us(calls))
                else:
                    host_us, gpu_us = eager_times_us(calls)
                    times.append(max(gpu_us, host_us - hidden_us))
        return statistics.mean(times)

    def states(self, choices: Choices[PromptConfig]) -> dict[Any, Choices[PromptConfig]]:
        return dict.fromkeys(self._layers.attention, choices)

    def least_bytes(self, tokens: int) -> float:
        return len(_STREAMS) * self._layers.shape.index_topk * self._row

    def _experts_us(self, tokens: int) -> float:
        block = self._layers.decoder[-1].mlp
        with set_forward_context(None, self._layers.runner.vllm_config, tokens):
            return graph_time_us([partial(block, random_input(tokens, block.gate.weight))])

    @contextmanager
    def _step(
        self, requests: list[cases.Request], config: Config | None
    ) -> Iterator[tuple[adapter.Step, tuple[Any, ...]]]:
        """Yields the step, and the arguments of `_sparse_indexer_and_attn`."""
        layer, tokens = self._group[0], sum(new for _, new in requests)
        starts, lengths = cases.boundaries(requests, "cuda")
        rows = layout.Rows.of(starts, lengths, tokens, cases.DECODE, layer.indexer.topk_tokens)
        chosen = PromptConfig(**config or {})
        step = adapter.Step(rows, chosen, adapter.longest_context(layer.indexer, tokens, chosen))
        positions, page_table = rows.contexts.long() - 1, self._page_table[: len(requests)]
        metadata = self._layers.ragged_metadata(starts.cpu(), lengths.cpu(), page_table)
        own = {module: module.kv_cache for module in self._caches}
        for module, cache in self._caches.items():
            module.kv_cache = cache.view(module.kv_cache.dtype)
        try:
            with (
                set_forward_context(metadata, self._layers.runner.vllm_config, tokens),
                self.serving(config),
                adapter.by_token(step) if config else nullcontext(),
            ):
                yield step, _random_tensors(layer, positions)
        finally:
            for module, cache in own.items():
                module.kv_cache = cache


def _random_tensors(layer: Any, positions: torch.Tensor) -> tuple[Any, ...]:
    tokens = len(positions)
    torch.manual_seed(tokens)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(tokens, *shape, device="cuda").bfloat16()

    q_nope, q_pe = normal(mla.HEADS, layout.NOPE + mla.ROPE).split([layout.NOPE, mla.ROPE], dim=2)
    ql_nope, mqa_q = normal(mla.HEADS, mla.LATENT), normal(mla.HEADS, mla.ROPE)
    if layer._fp8_query:
        mqa_q = torch.cat((ql_nope, mqa_q), dim=2).to(torch.float8_e4m3fn)
    index_query, index_weights = index_cases.random_query(tokens, "cuda")
    return (
        *(positions, normal(layer.q_lora_rank), q_nope, q_pe, index_query, None, index_weights),
        *(normal(mla.LATENT), normal(mla.ROPE), ql_nope, mqa_q, normal(mla.HEADS * layout.VALUE)),
    )
