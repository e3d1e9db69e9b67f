"""Puts the replays into vLLM's runner. Each wrapper is stock's for any batch but a replayed one."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from glmpatch.ops.adoption import Slot, on_every_rank, require, require_supported
from glmpatch.patches.step_graph import STEP_GRAPH
from glmpatch.patches.step_graph.capture import StepGraphs, keep_outcome
from glmpatch.patches.step_graph.steps import Steps
from glmpatch.patching import receipts

_NAME = "step_graph"
_STEPS = Slot[Steps](_NAME)
# Their builders make a decode step's metadata on the GPU alone.
_BACKENDS = {"FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE", "DEEPSEEK_V32_INDEXER"}


def _check_support(runner: Any) -> None:
    sampler, draft = runner.sampler, runner.speculator
    require_supported(STEP_GRAPH)
    require(type(draft) is MTPSpeculator, "MTP is off")
    require(runner.cudagraph_manager.graphs, "vLLM captures no full graph of a decode step")
    require(type(sampler) is Sampler, "a watermark is not supported")
    for unsupported, feature in (
        (draft.draft_logits, "sampling the drafts"),
        (sampler.logits_processors[3:], "a custom logits processor"),
        (sampler.trace_replay_state, "replaying a trace"),
        (sampler.return_sampling_mask, "returning the sampling mask"),
    ):
        require(not unsupported, f"{feature} is not supported")
    backends = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    require(backends <= _BACKENDS, f"{', '.join(sorted(backends - _BACKENDS))} is not supported")


def capture_after_stock(original: Callable[..., int]) -> Callable[..., int]:
    @torch.inference_mode()
    def capture_model(runner: Any, *, profile_only: bool = False) -> int:
        owners = [each for each in (runner, runner.model_state, runner.speculator) if each]
        for owner in owners:
            _STEPS.set(owner, None)
        size, made = original(runner, profile_only=profile_only), []
        free = torch.accelerator.get_memory_info()[0]
        with set_current_vllm_config(runner.vllm_config):
            if not on_every_rank(_NAME, lambda: _check_support(runner)):
                return size
            if not on_every_rank(_NAME, lambda: made.append(Steps(runner)), "capturing its graphs"):
                return size
        torch.accelerator.empty_cache()
        if not profile_only and (shapes := made[0].by_shape):
            receipts.note(_NAME, "requests", sorted({requests for requests, _ in shapes}))
            receipts.note(_NAME, "drafts", sorted({each - 1 for _, each in shapes}))
            for owner in owners:
                _STEPS.set(owner, made[0])
        return size + max(0, free - torch.accelerator.get_memory_info()[0])

    return capture_model


def advance(original: Callable[..., Any]) -> Callable[..., Any]:
    def prepare_inputs(runner: Any, output: Any, state: Any, shape: Any, loras: int) -> Any:
        steps = _STEPS.get(runner)
        if steps and (batch := steps.advance(output, state, shape)):
            receipts.launched(_NAME, "inputs")
            return batch
        batch = original(runner, output, state, shape, loras)
        if steps:
            steps.began_in_stock(batch, output, state, shape)
        return batch

    return prepare_inputs


def _replaying(owner: Any, batch: Any) -> Steps | None:
    steps = _STEPS.get(owner)
    return steps if steps and batch is steps.batch else None


def _known(read: Callable[[StepGraphs], Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a method whose work the graph of the inputs has done."""

    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(owner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            steps = _replaying(owner, batch)
            return read(steps.graphs) if steps else original(owner, batch, *args, **kwargs)

        return method

    return replacement


known_tables = _known(lambda graphs: graphs.inputs.result.tables)
known_metadata = _known(lambda graphs: graphs.inputs.result.metadata)
known_counts = _known(lambda graphs: graphs.inputs.result.counts)


def verify(original: Callable[..., Any]) -> Callable[..., Any]:
    def sample(runner: Any, hidden_states: torch.Tensor, batch: Any, grammar: Any) -> Any:
        if (steps := _replaying(runner, batch)) is None:
            return original(runner, hidden_states, batch, grammar)
        if grammar is not None or steps.verification is None:
            sampled = original(runner, hidden_states, batch, grammar)
            return keep_outcome(steps.graphs.outcome, sampled)
        receipts.launched(_NAME, "verification")
        steps.verification.replay()
        return steps.verification.result

    return sample


def draft(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def propose(speculator: Any, input_batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        steps = _replaying(speculator, input_batch)
        graph = steps.graphs.drafts if steps else None
        if not (steps and graph and steps.graphs.length == kwargs.get("num_speculative_tokens")):
            return original(speculator, input_batch, *args, **kwargs)
        receipts.launched(_NAME, "drafts")
        graph.replay()
        return graph.result

    return propose
