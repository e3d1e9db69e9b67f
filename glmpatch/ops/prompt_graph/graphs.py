"""Captures an unbroken graph beside each of vLLM's piecewise ones, and picks one for each step."""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from glmpatch.ops.adoption import Declined, Slot, require
from glmpatch.ops.prompt_graph.adapter import NAME, STATE, Step, by_token, longest_context
from glmpatch.patching import blame, receipts
from glmpatch_kernels.prompt_attention.config import PromptConfig
from glmpatch_kernels.prompt_attention.layout import Rows
from glmpatch_kernels.sparse_mla.layout import PAGE

# Of a token and a key, for the indexer to score. With more, stock's step waits for the GPU too.
_MOST_PAIRS = 2**26
# Stands for vLLM's attention metadata in our steps, which need none.
_OURS: dict[str, Any] = {}


class _ModelGraphs:
    """Those of the target, or of the draft's first pass."""

    def __init__(self, runner: Any, model: Any, *, is_draft: bool) -> None:
        layers = [each for each in model.modules() if isinstance(each, DeepseekV32Attention)]
        states = list(filter(None, map(STATE.get, layers)))
        require(len(states) == len(layers), f"it has not adopted {type(model).__name__}")
        self._choices, self._indexer = states[0], layers[0].indexer
        self._model, attention = model, runner.vllm_config.attention_config
        # The later drafts reuse the first one's selection, so that has to hold every key.
        self._cache_only = is_draft or attention.sparse_mla_force_mqa
        self._buffers, self._decode_tokens = runner.input_buffers, runner.decode_query_len
        # The first call at a size captures, and later ones replay.
        self.run = BreakableCUDAGraphWrapper(self._forward, runner.vllm_config)
        self.longest: dict[int, int] = {}  # context, by the graph's tokens

    def capture(self, inputs: dict[str, Any]) -> None:
        tokens = len(inputs["positions"])
        if config := self._choices[tokens]:
            self.longest[tokens] = longest_context(self._indexer, tokens, config)
            with blame.on(NAME, "capturing its graphs"):
                self.run(config, **inputs)

    def _forward(self, config: PromptConfig, **inputs: Any) -> Any:
        tokens, buffers = len(inputs["positions"]), self._buffers
        starts, selected = buffers.query_start_loc, self._indexer.topk_tokens
        rows = Rows.of(starts, buffers.seq_lens, tokens, self._decode_tokens, selected)
        with by_token(Step(rows, config, self.longest[tokens], self._cache_only)):
            return self._model(**inputs)


class _Graphs:
    def __init__(self, runner: Any) -> None:
        config, tables = runner.vllm_config, runner.block_tables
        groups = (group for groups in runner.attn_groups for group in groups)
        require(
            set(tables.block_sizes) == {PAGE} and not any(g.kernel_block_size for g in groups),
            f"only blocks of {PAGE} tokens are covered",
        )
        self.models = {runner.cudagraph_manager: _ModelGraphs(runner, runner.model, is_draft=False)}
        if (draft := runner.speculator) is not None:
            graphs = _ModelGraphs(runner, draft.model, is_draft=True)
            self.models[draft.prefill_cudagraph_manager] = graphs
        require(
            all(manager.use_breakable_cg for manager in self.models),
            "vLLM captures no graph for a step with a prompt",
        )
        self.capturing = True
        self._selected = config.model_config.hf_config.index_topk
        self._decode_tokens = runner.decode_query_len
        self._sharded_from = config.attention_config.sparse_mla_shard_q_min_tokens

    def serves(self, batch: Any) -> bool:
        """It asks only what the scheduler said, so all ranks agree."""
        size, new = batch.num_tokens_after_padding, batch.num_scheduled_tokens
        contexts = batch.seq_lens_cpu_upper_bound.numpy()[: len(new)].astype(np.int64)
        room = min(graphs.longest.get(size, 0) for graphs in self.models.values())
        is_long, is_prompt = contexts > self._selected, new > self._decode_tokens
        # At TP=8 stock then gives each rank an eighth of the tokens.
        sharded = new[is_prompt].sum() >= self._sharded_from and (is_long & is_prompt).any()
        return (
            contexts.max() <= room
            and (new * contexts)[is_long].sum() <= _MOST_PAIRS
            and not sharded
        )


_GRAPHS = Slot[_Graphs](f"{NAME}s")


def capture_beside_stock(original: Callable[..., int]) -> Callable[..., int]:
    def capture_model(runner: Any, *, profile_only: bool = False) -> int:
        _GRAPHS.set(runner.model_state, None)
        if not any(map(STATE.get, runner.model.modules())):
            return original(runner, profile_only=profile_only)
        try:
            graphs = _Graphs(runner)
        except Declined as reason:
            receipts.withdrawn(NAME, str(reason))
            return original(runner, profile_only=profile_only)
        for manager in graphs.models:
            _GRAPHS.set(manager, graphs)
        size = original(runner, profile_only=profile_only)
        graphs.capturing = False
        if profile_only:  # vLLM throws these graphs away, and no reference may keep them.
            graphs.models.clear()
        else:
            _GRAPHS.set(runner.model_state, graphs)
            longest = graphs.models[runner.cudagraph_manager].longest
            receipts.note(NAME, "longest_context_by_tokens", dict(sorted(longest.items())))
        return size

    return capture_model


def choose_route(original: Callable[..., Any]) -> Callable[..., Any]:
    def prepare_attn(model_state: Any, batch: Any, mode: Any, *args: Any, **kwargs: Any) -> Any:
        graphs = _GRAPHS.get(model_state)
        if graphs and mode == CUDAGraphMode.PIECEWISE and graphs.serves(batch):
            receipts.launched(NAME, "replay")
            return _OURS
        return original(model_state, batch, mode, *args, **kwargs)

    return prepare_attn


def run_graph(original: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
    def run_pw_graph(manager: Any, model: Any, inputs: dict[str, Any]) -> Any:
        if graphs := _GRAPHS.get(manager):
            if get_forward_context().attn_metadata is _OURS:
                return graphs.models[manager].run(**inputs)
            if graphs.capturing:
                graphs.models[manager].capture(inputs)
        return original(manager, model, inputs)

    return run_pw_graph
