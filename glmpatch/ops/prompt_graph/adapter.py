"""Runs a layer's indexer and attention on our kernels, from what the GPU knows of the step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from glmpatch.ops import attention_layers
from glmpatch.ops.adoption import Slot, require, require_accuracy
from glmpatch.ops.choices import Choices
from glmpatch.ops.indexer import adapter as indexer_adapter
from glmpatch.ops.prompt_graph import MAX_TOKENS
from glmpatch.ops.split.step import SplitStep
from glmpatch.patching import receipts
from glmpatch_kernels.indexer import cases as index_cases
from glmpatch_kernels.indexer import layout as index_layout
from glmpatch_kernels.prompt_attention import cases, layout, op
from glmpatch_kernels.prompt_attention.config import PromptConfig
from glmpatch_kernels.sparse_mla.layout import SelectedKeys

NAME = "prompt_graph"
STATE = Slot[Choices[PromptConfig]](NAME)


@dataclass(frozen=True)
class Step:
    """The same for all layers of a graph."""

    rows: layout.Rows
    config: PromptConfig
    cache_only: bool = False  # A short prompt then reads even this step's keys from the cache.
    split: SplitStep | None = None
    borrows: bool = False  # Then `borrowed_weights` takes the whole attention block.

    @property
    def has_own_keys(self) -> bool:
        return not (self.cache_only or self.split)

    @property
    def cached(self) -> torch.Tensor:
        return self.rows.cached if self.has_own_keys else self.rows.contexts


current_step: ContextVar[Step | None] = ContextVar("step", default=None)
last_rows: ContextVar[torch.Tensor | None] = ContextVar("last_rows", default=None)
"""In a draft's first pass, the only row of each request that is read. Unused ones are 0."""


@contextmanager
def by_token(step: Step) -> Iterator[None]:
    """Inside, attention layers run our kernels, and do not break a graph that is being captured."""
    token = current_step.set(step)
    try:
        yield
    finally:
        current_step.reset(token)


def check_support(layer: Any) -> None:
    attention_layers.check_support(layer)
    indexer_adapter.check_support(layer.indexer)
    widths = (layer.qk_nope_head_dim, layer.v_head_dim)
    require(widths == (layout.NOPE, layout.VALUE), f"(nope, value) = {widths} is not supported")
    require(not layer.use_sp_shardq, "sequence-parallel attention is not supported")
    require(layer.kv_b_proj.weight.dtype == torch.bfloat16, "kv_b_proj is not BF16")


def _check(layer: Any, config: PromptConfig) -> None:
    """Neither kernel has weights of its own. These requests take each of their paths."""
    device, selected = str(layer.W_UV.device), layer.indexer.topk_tokens
    requests = [(selected + 9, 3), (0, 66), (70, 9)]
    step = cases.random_step(requests, 80, selected, attention_layers.row_bytes(layer), device)
    require_accuracy(step.error(step.run(config), [0, 2, 3, 64, 68, 69, 77, 79]), "attention")

    contexts = [[5], [selected + 1, selected + 2], [9 * selected + n for n in range(3)]]
    for each in (contexts, 2 * contexts):  # Few rows and many select in different ways.
        keys = index_cases.ragged_keys(each, mqa_logits_use_mx_scales(), device)
        indexer_adapter.check_selection(keys, selected, {config.indexer})


def _prepare(layers: list[Any]) -> tuple[Choices[PromptConfig], dict[Any, Choices[PromptConfig]]]:
    graphs = get_current_vllm_config().compilation_config
    sizes = [n for n in graphs.prefill_cudagraph_capture_token_sizes or () if n <= MAX_TOKENS]
    require(
        sizes and graphs.cudagraph_mode.has_piecewise_cudagraphs(),
        f"vLLM captures no graph for a step of up to {MAX_TOKENS} tokens with a prompt",
    )
    check_support(layers[0])
    choices = Choices.planned(
        NAME, PromptConfig, attention_layers.cache_format(layers[0]), max(sizes)
    )
    for each in dict.fromkeys(config for _, config in choices.to_compile()):
        _check(layers[0], each)
    return choices, dict.fromkeys(layers, choices)


install_layers = attention_layers.installing(NAME, STATE, _prepare)


def _page_table(name: str) -> torch.Tensor:
    """The first rows of the runner's own table. The kernels go on into those below."""
    return get_forward_context().attn_metadata[name].block_table


def index_keys(indexer: Any, step: Step) -> index_layout.IndexKeys:
    table, rows = _page_table(indexer.k_cache.prefix), (step.cached, step.rows.requests)
    return indexer_adapter.keys_by_token(indexer, table, *rows, indexer.max_model_len)


def kernel_arguments(
    layer: Any, step: Step, tensors: tuple[Any, ...]
) -> tuple[layout.Queries, SelectedKeys, Any, torch.Tensor, float]:
    """The arguments of `_sparse_indexer_and_attn` as the first of `op.attend`."""
    positions, _, q_nope, q_pe, _, _, _, kv_c, k_pe, ql_nope, mqa_q, _ = tensors
    tokens = len(positions)
    # With an FP8 query, vLLM has rotated only a quantised copy.
    q_rope = layer.rotary_emb(positions, q_pe)[0] if layer._fp8_query else mqa_q
    cached = SelectedKeys(
        cache=layer.kv_cache.view(torch.uint8),
        page_table=_page_table(layer.layer_name),
        requests=step.rows.requests,
        positions=layer.topk_indices_buffer[:tokens],
        cache_scale=float(layer._k_scale_float),
    )
    own = None
    if step.has_own_keys:
        heads = layer.kv_b_proj(kv_c)[0].view(tokens, layer.num_local_heads, -1)
        own = layout.OwnKeys(heads, k_pe, step.rows.first)
    return layout.Queries(q_nope, ql_nope, q_rope), cached, own, layer.W_UV, float(layer.scale)


def _attend(layer: Any, step: Step, tensors: tuple[Any, ...]) -> None:
    if layer.indexer is not None and not layer.skip_topk:
        query, weights, keys = tensors[4], tensors[6], index_keys(layer.indexer, step)
        if step.split:
            step.split.select(layer, query, weights, keys)
        else:
            selection, room = (
                layer.topk_indices_buffer[: len(query)],
                layer.indexer.max_total_seq_len,
            )
            indexer_adapter.select(query, weights, keys, selection, step.config.indexer, room)
    if step.split and step.split.config.attention:
        step.split.attend(layer, step.rows.requests, tensors)
    else:
        op.attend(*kernel_arguments(layer, step, tensors), tensors[-1], step.config)


def config_for_last_rows(layer: Any) -> PromptConfig | None:
    """None unless only those are to be served."""
    rows, choices = last_rows.get(), STATE.get(layer)
    if rows is None or choices is None or get_forward_context().attn_metadata is None:
        return None
    return choices[len(rows)]


def _attend_last_rows(layer: Any, config: PromptConfig, tensors: tuple[Any, ...]) -> None:
    """The other rows have already written their keys, and get zeros."""
    positions, _, q_nope, q_pe, index_query, _, weights, _, _, _, mqa_q, output = tensors
    rows, selection = last_rows.get(), layer.topk_indices_buffer
    assert rows is not None
    request = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    is_used = (rows > 0) | (request == 0)
    # An unused one has no keys, and stores the first request's results once more.
    source = request * is_used
    rows = rows[source]
    positions, q_nope = positions[rows], q_nope[rows]
    contexts = (positions.int() + 1) * is_used
    # Outside a graph, vLLM makes no absorbed query for short prompts.
    latent = torch.bmm(q_nope.transpose(0, 1), layer.W_UK_T).transpose(0, 1)
    rope = None if layer._fp8_query else mqa_q[rows]
    out = output.new_empty(len(rows), output.shape[1])
    few = (positions, None, q_nope, q_pe[rows], index_query[rows], None, weights[rows])
    step = Step(layout.Rows(request, contexts, contexts, request), config, cache_only=True)
    _attend(layer, step, (*few, None, None, latent, rope, out))
    selection[rows] = selection[source]
    output.zero_()[rows] = out[source]


def run_attention(original: Callable[..., None]) -> Callable[..., None]:
    def sparse_indexer_and_attn(layer: Any, *tensors: Any) -> None:
        if config := config_for_last_rows(layer):
            receipts.launched(NAME, "last_rows")
            return _attend_last_rows(layer, config, tensors)
        if (step := current_step.get()) is None:
            return original(layer, *tensors)
        receipts.launched(NAME, "attend")
        _attend(layer, step, tensors)

    return sparse_indexer_and_attn
