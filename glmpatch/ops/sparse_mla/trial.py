"""Sparse attention, from the absorbed query and the selected positions to the heads' values."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from vllm.forward_context import set_forward_context

from glmpatch.ops.adoption import Slot
from glmpatch.ops.attention_layers import check_support, row_bytes
from glmpatch.ops.choices import Choices
from glmpatch.ops.sparse_mla.adapter import MAX_TOKENS, STATE, kernel_arguments
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal, arch
from glmpatch.ops.testbed.engine import MOST_REQUESTS, Layers
from glmpatch.ops.testbed.timing import cold_bytes, graph_time_us
from glmpatch.ops.testbed.trial import KernelTrial
from glmpatch.plan import Config, Shape
from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.sparse_mla import cases, layout, reference
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig, candidates

_CONTEXT = 4096
_PAGES = _CONTEXT // layout.PAGE


@dataclass(frozen=True)
class Batch:
    page_table: torch.Tensor
    positions: torch.Tensor
    ql_nope: torch.Tensor
    mqa_q: torch.Tensor
    out: torch.Tensor


class SparseMlaTrial(KernelTrial):
    op = "sparse_mla"
    config_type: Callable[..., Any] = SparseMlaConfig
    slot: Slot[Any] = STATE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        # One indexer's group of layers: stock maps positions to rows in the first, for all.
        self._group = layers.attention[2:6]
        check_support(self._group[0])
        self._row = row_bytes(self._group[0])
        rows = cases.random_rows(_CONTEXT * 4 + layout.PAGE, self._row, "cuda")
        self._pool = rows.view(-1, layout.PAGE, self._row).repeat(MOST_REQUESTS // 2, 1, 1)
        self._batches: dict[int, Batch] = {}
        self._expected: dict[int, torch.Tensor] = {}

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        return [asdict(config) for config in candidates(tokens) if tokens <= MAX_TOKENS]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        scaled = cache_format == "fp8_ds_mla"
        dtype = torch.bfloat16 if scaled or arch() == 90 else torch.float8_e4m3fn
        row = layout.SCALED_ROW if scaled else layout.PLAIN_ROW
        return partial(cases.rehearse, tokens, SparseMlaConfig(**config), row, dtype)

    def error(self, tokens: int, config: Config | None) -> float:
        batch, metadata = self._activate(tokens)
        batch.out.fill_(torch.nan)
        with self.serving(config):
            self._run(0, batch, metadata)
        if tokens not in self._expected:
            layer = self._group[0]
            arguments = kernel_arguments(
                layer, metadata[layer.layer_name], self._cache(0, batch), batch.ql_nope, batch.mqa_q
            )
            self._expected[tokens] = reference.attend(*arguments)
        return worst_row_error(batch.out, self._expected[tokens])

    def time_us(self, tokens: int, config: Config | None) -> float:
        batch, metadata = self._activate(tokens)
        count = max(len(self._group), int(cold_bytes() / self.least_bytes(tokens)))
        calls = [partial(self._run, i, batch, metadata) for i in range(count)]
        with self.serving(config):
            return graph_time_us(calls, warm_up=1 if config else len(self._group))

    def states(self, choices: Choices[SparseMlaConfig]) -> dict[Any, Choices[SparseMlaConfig]]:
        return dict.fromkeys(self._layers.attention, choices)

    def least_bytes(self, tokens: int) -> float:
        return tokens * self._layers.shape.index_topk * self._row

    def _activate(self, tokens: int) -> tuple[Batch, dict[str, Any]]:
        layer, selected = self._group[0], self._layers.shape.index_topk
        if tokens not in self._batches:
            torch.manual_seed(tokens)
            requests = min(tokens, MOST_REQUESTS)
            query = torch.randn(tokens, layout.HEADS, layout.LATENT + layout.ROPE, device="cuda")
            if layer._fp8_query:
                mqa_q = (query / layer._q_scale_float).clamp(-448, 448).to(torch.float8_e4m3fn)
            else:
                mqa_q = query[..., layout.LATENT :].bfloat16()
            order = torch.rand(tokens, _CONTEXT, device="cuda").argsort(1)
            self._batches[tokens] = Batch(
                page_table=torch.randperm(requests * _PAGES, device="cuda")
                .int()
                .view(requests, -1),
                positions=order[:, :selected].sort(1).values.int(),
                ql_nope=query[..., : layout.LATENT].bfloat16(),
                mqa_q=mqa_q,
                out=layer.W_UV.new_empty(tokens, layout.HEADS * layer.v_head_dim),
            )
        batch = self._batches[tokens]
        layer.topk_indices_buffer[:tokens] = batch.positions
        return batch, self._layers.metadata(tokens, batch.page_table, _CONTEXT)

    def _cache(self, call: int, batch: Batch) -> torch.Tensor:
        pages = batch.page_table.numel()
        start = call % (len(self._pool) // pages) * pages
        return self._pool[start : start + pages]

    def _run(self, call: int, batch: Batch, metadata: dict[str, Any]) -> None:
        # Stock's mapping is timed once in a graph, so at most as often as in the model.
        layer = self._group[0 if call == 0 else 1 + (call - 1) % (len(self._group) - 1)]
        own = layer.kv_cache, layer.skip_topk
        layer.kv_cache = self._cache(call, batch).view(layer.kv_cache.dtype)
        layer.skip_topk = True  # the positions are in the buffer already
        try:
            with set_forward_context(metadata, self._layers.runner.vllm_config, len(batch.out)):
                # The first nine arguments are for the indexer and for dense prefill.
                layer._sparse_indexer_and_attn(*[None] * 9, batch.ql_nope, batch.mqa_q, batch.out)
        finally:
            layer.kv_cache, layer.skip_topk = own
