"""One indexer's layers on random caches, through which a trial sends steps of any mix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from glmpatch.ops.adoption import random_input
from glmpatch.ops.attention_layers import row_bytes
from glmpatch.ops.prompt_graph import adapter
from glmpatch.ops.split.step import SplitStep
from glmpatch.ops.testbed.engine import LONGEST_CONTEXT, MOST_REQUESTS, Layers
from glmpatch.ops.testbed.timing import eager_times_us, graph_time_us
from glmpatch_kernels.indexer import cases as index_cases
from glmpatch_kernels.prompt_attention import cases, layout
from glmpatch_kernels.prompt_attention.config import PromptConfig
from glmpatch_kernels.sparse_mla import cases as mla_cases
from glmpatch_kernels.sparse_mla import layout as mla

STREAMS = [(4096, cases.DECODE)] * 4
"""Those beside a prompt."""
GROUP_OF_LAYERS = slice(2, 6)

# A prime number of different pages, repeated until the indexer's keys are several times L2.
_PAGES, _COPIES = 2053, 16
_CHECKED_ROWS = 24


def checked_rows(tokens: int) -> list[int]:
    return torch.linspace(0, tokens - 1, _CHECKED_ROWS).long().tolist()


class AttentionTestbed:
    def __init__(self, layers: Layers) -> None:
        self._layers, self.group = layers, layers.attention[GROUP_OF_LAYERS]
        first = self.group[0]
        adapter.check_support(first)
        torch.manual_seed(0)  # Ranks select for each other, so they need the same keys.
        rows = mla_cases.random_rows(_PAGES * mla.PAGE, row_bytes(first), "cuda")
        rows = rows.view(_PAGES, mla.PAGE, -1).repeat(_COPIES, 1, 1)
        # So that no layer finds in L2 what the last has read.
        self._caches = {layer: rows[number:] for number, layer in enumerate(self.group)}
        index_pages = index_cases.random_pages(_PAGES, mqa_logits_use_mx_scales(), "cuda")
        self._caches[first.indexer.k_cache] = index_pages.repeat(_COPIES, 1, 1)
        orders = torch.rand(MOST_REQUESTS, len(rows) - len(self.group), device="cuda").argsort()
        self._page_table = orders[:, : LONGEST_CONTEXT // mla.PAGE].int().contiguous()

    def time_us(
        self,
        requests: Sequence[cases.Request],
        config: PromptConfig | None = None,
        split: SplitStep | None = None,
    ) -> float:
        """Of one layer. Without a config it runs as in vLLM's own graphs.

        A step with a prompt then leaves the graph, and the host launches its kernels while the GPU
        runs the layer's experts. So it costs their time, or the host's beyond that of the experts.
        """
        leaves_graph = config is None and any(new > cases.DECODE for _, new in requests)
        hidden_us = self._experts_us(sum(new for _, new in requests)) if leaves_graph else 0
        with self.step(requests, config, split) as (_, tensors):
            calls = [partial(each._sparse_indexer_and_attn, *tensors) for each in self.group]
            if not leaves_graph:
                return graph_time_us(calls, warm_up=len(calls))
            host_us, gpu_us = eager_times_us(calls)
        return max(gpu_us, host_us - hidden_us)

    @contextmanager
    def step(
        self,
        requests: Sequence[cases.Request],
        config: PromptConfig | None = None,
        split: SplitStep | None = None,
    ) -> Iterator[tuple[adapter.Step, tuple[Any, ...]]]:
        """Yields the step, and the arguments of `_sparse_indexer_and_attn`."""
        layer, tokens = self.group[0], sum(new for _, new in requests)
        starts, lengths = cases.boundaries(requests, "cuda")
        rows = layout.Rows.of(starts, lengths, tokens, cases.DECODE, layer.indexer.topk_tokens)
        step = adapter.Step(rows, config or PromptConfig(), False, split)
        positions, page_table = rows.contexts.long() - 1, self._page_table[: len(requests)]
        metadata = self._layers.ragged_metadata(starts.cpu(), lengths.cpu(), page_table)
        own = {module: module.kv_cache for module in self._caches}
        for module, cache in self._caches.items():
            module.kv_cache = cache.view(module.kv_cache.dtype)
        try:
            with (
                set_forward_context(metadata, self._layers.runner.vllm_config, tokens),
                adapter.by_token(step) if config else nullcontext(),
            ):
                yield step, _random_tensors(layer, positions)
        finally:
            for module, cache in own.items():
                module.kv_cache = cache

    def _experts_us(self, tokens: int) -> float:
        block = self._layers.decoder[-1].mlp
        with set_forward_context(None, self._layers.runner.vllm_config, tokens):
            return graph_time_us([partial(block, random_input(tokens, block.gate.weight))])


def _random_tensors(layer: Any, positions: torch.Tensor) -> tuple[Any, ...]:
    """The indexer's are the same on all ranks, and the heads' are not."""
    tokens = len(positions)
    torch.manual_seed(tokens)
    index_query, index_weights = index_cases.random_query(tokens, "cuda")
    torch.manual_seed(tokens + 1 + get_tp_group().rank_in_group)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(tokens, *shape, device="cuda").bfloat16()

    q_nope, q_pe = normal(mla.HEADS, layout.NOPE + mla.ROPE).split([layout.NOPE, mla.ROPE], dim=2)
    ql_nope, mqa_q = normal(mla.HEADS, mla.LATENT), layer.rotary_emb(positions, q_pe.clone())[0]
    if layer._fp8_query:
        mqa_q = (torch.cat((ql_nope, mqa_q), 2) / layer._q_scale_float).to(torch.float8_e4m3fn)
    return (
        *(positions, normal(layer.q_lora_rank), q_nope, q_pe, index_query, None, index_weights),
        *(normal(mla.LATENT), normal(mla.ROPE), ql_nope, mqa_q, normal(mla.HEADS * layout.VALUE)),
    )
