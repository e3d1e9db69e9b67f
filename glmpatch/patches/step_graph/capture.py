"""Captures vLLM's own code for a decode step of a given number of requests.

That code reads the requests' settings from buffers that vLLM takes turns with, and a graph needs
one address. So it is captured on copies, which `Mirrors` keeps.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens
from vllm.v1.worker.gpu.model_runner import BatchReqState

from glmpatch.patches.step_graph import sampling
from glmpatch.patching.wrapping import replaced


class Mirrors:
    """Copies of these `UvaBackedTensor`s in the GPU's memory."""

    def __init__(self, *sources: Any) -> None:
        self._pairs = [(source, source.gpu.clone()) for source in sources]

    def refresh(self) -> None:
        for source, copy in self._pairs:
            copy.copy_(source.gpu)

    @contextmanager
    def in_place_of_sources(self) -> Iterator[None]:
        self.refresh()
        with ExitStack() as stack:
            for source, copy in self._pairs:
                stack.enter_context(replaced(source, "gpu", copy))
            yield


@dataclass(frozen=True)
class Graph:
    """`result` is what the captured call returned. Each replay fills its tensors again."""

    replay: Callable[[], None]
    result: Any


@dataclass(frozen=True)
class Inputs:
    tables: Any
    metadata: dict[str, Any]
    counts: Any  # of each request's drafts


@dataclass(frozen=True)
class StepGraphs:
    batch: Any  # the `InputBatch` that they read
    inputs: Graph
    verification: dict[str, Graph]  # by the kind of sampling
    outcome: torch.Tensor  # int32 [2, requests]: tokens sampled and rejected, which `drafts` reads
    drafts: Graph | None
    length: int  # of the drafts that the step verifies, and of those that `drafts` makes


def keep_outcome(outcome: torch.Tensor, sampled: tuple[Any, ...]) -> tuple[Any, ...]:
    """Takes and returns the result of the runner's `sample`."""
    torch.stack(sampled[1:], out=outcome)
    return sampled


class Capture:
    """Use it inside vLLM's `graph_capture`, while the runner has no request."""

    def __init__(self, runner: Any, mirrors: list[Mirrors]) -> None:
        self._runner, self._mirrors = runner, mirrors
        # Results outlive their graph's replay, so they cannot share the pool of the model's.
        self._pool = torch.cuda.graph_pool_handle()

    def step(self, requests: int, each: int) -> StepGraphs | None:
        """For requests of `each` tokens. None if the model has no graph for those."""
        runner = self._runner
        shape = runner.cudagraph_manager.dispatch(requests, requests * each, each, 0)
        if shape.cg_mode != CUDAGraphMode.FULL or shape.uniform_token_count != each:
            return None
        batch = self._batch(requests, shape)
        hidden = runner.cudagraph_manager.hidden_states[: shape.num_tokens].zero_()
        outcome = batch.seq_lens.new_zeros(2, requests)
        inputs = self._graph(partial(self._inputs, batch))
        verification = {}
        for kind, settings in sampling.KINDS.items():
            if kind == "plain" or batch.num_tokens <= sampling.MOST_ROWS:
                for slot in range(requests):
                    runner.sampler.add_request(slot, settings)
                runner.sampler.apply_staged_writes()
                verification[kind] = self._graph(
                    lambda: keep_outcome(outcome, runner.sample(hidden, batch, None))
                )
        drafts = None
        if self._drafts_have_graphs(requests, shape):
            given = (batch, inputs.result, hidden, outcome, each - 1)
            drafts = self._graph(partial(self._drafts, *given))
        return StepGraphs(batch, inputs, verification, outcome, drafts, each - 1)

    def _batch(self, requests: int, shape: Any) -> Any:
        each, slots = shape.uniform_token_count, np.arange(requests, dtype=np.intp)
        zeros, output = np.zeros(requests, dtype=np.int32), SchedulerOutput.make_empty()
        output.scheduled_spec_decode_tokens = {str(slot): [0] * (each - 1) for slot in slots}
        state = BatchReqState(
            req_ids=list(output.scheduled_spec_decode_tokens),
            num_scheduled_tokens=zeros + each,
            num_tokens=requests * each,
            num_draft_tokens_np=zeros + each - 1,
            idx_mapping_np=slots,
            prefill_len_np=zeros,
            num_computed_prefill_tokens_np=zeros,
            is_prefilling_np=zeros.astype(bool),
            max_seq_len_np=None,
            has_prefill=False,
            prefill_runs_as_decode_np=None,
            decode_graph_eligible=True,
        )
        batch = self._runner.prepare_inputs(output, state, shape, 0)
        # Whatever the host decides from a length must hold for all lengths.
        batch.seq_lens_cpu_upper_bound[:requests] = self._runner.max_model_len
        return batch

    def _inputs(self, batch: Any) -> Inputs:
        """What differs from the last step, if that had the same requests."""
        runner = self._runner
        states, buffers = runner.req_states, runner.input_buffers
        slots, starts = batch.idx_mapping, batch.query_start_loc
        computed = states.num_computed_tokens.gpu
        prepare_pos_seq_lens(slots, starts, computed, buffers.positions, buffers.seq_lens)
        combine_sampled_and_draft_tokens(
            *(buffers.input_ids, slots, states.last_sampled_tokens, starts, batch.seq_lens),
            *(states.prefill_len.gpu, states.draft_tokens, batch.cu_num_logits, batch.num_tokens),
        )
        tables = runner.prepare_attn(batch)
        metadata = runner.model_state.prepare_attn(
            batch, CUDAGraphMode.FULL, *tables, runner.attn_groups, runner.kv_cache_config
        )
        return Inputs(tables, metadata, runner._get_num_drafted_and_verified(batch))

    def _drafts_have_graphs(self, requests: int, target: Any) -> bool:
        draft, each = self._runner.speculator, target.uniform_token_count
        shapes = [draft.prefill_cudagraph_manager.dispatch(requests, target.num_tokens, each, 0)]
        if (length := each - 1) > 1:
            if not draft.supports_decode_metadata_update:
                return False
            later = draft.decode_cudagraph_manager
            shape = later.dispatch(requests, requests, 1, 0)
            shapes.append(later.specialize_spec_tokens(shape, length))
        return all(shape.cg_mode == CUDAGraphMode.FULL for shape in shapes)

    def _drafts(self, batch: Any, inputs: Inputs, hidden: Any, outcome: Any, length: int) -> Any:
        runner = self._runner
        states, settings = runner.req_states, runner.sampler.sampling_states
        draft = runner.speculator
        with ExitStack() as stack:
            stack.enter_context(runner.draft_context())
            for manager in (draft.prefill_cudagraph_manager, draft.decode_cudagraph_manager):
                pause = partial(_replay_between, manager.run_fullgraph)
                stack.enter_context(replaced(manager, "run_fullgraph", pause))
            return draft.propose(
                *(batch, inputs.metadata, None, hidden, None, *outcome),
                *(states.last_sampled_tokens, states.next_prefill_tokens),
                *(settings.temperature.gpu, settings.seeds.gpu),
                num_speculative_tokens=length,
            )

    def _graph(self, call: Callable[[], Any]) -> Graph:
        with ExitStack() as stack:
            for mirrors in self._mirrors:
                stack.enter_context(mirrors.in_place_of_sources())
            call()  # to compile and allocate
            # Nothing follows the last draft's own graph.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with BreakableCUDAGraphCapture(self._pool) as capture:
                result = call()
        return Graph(capture.replay, result)


def _replay_between(run_fullgraph: Callable[[Any], None], shape: Any) -> None:
    """A capture cannot hold another graph, so it pauses there, and does not run that one yet."""

    def replay() -> None:
        if not BreakableCUDAGraphCapture.is_active():
            run_fullgraph(shape)

    if capture := BreakableCUDAGraphCapture.current():
        capture.add_eager(replay)
