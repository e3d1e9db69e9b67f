"""Knows when a step repeats the last one's requests, and may therefore be replayed."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture

from glmpatch.patches.scheduler.graphs import default_length
from glmpatch.patches.step_graph import sampling
from glmpatch.patches.step_graph.capture import Capture, Graph, Mirrors, StepGraphs

# With more, a step takes the GPU longer than stock's takes the host.
_MAX_REQUESTS = 16
_MAX_AT_OTHER_LENGTHS = 8  # than the default one: each costs start-up time


def shapes_of(config: Any) -> list[tuple[int, int]]:
    """(Requests, tokens of each) of the steps with drafts, the largest first."""
    longest = config.num_speculative_tokens
    most = config.get_decode_cudagraph_query_lens(1 + longest)
    default = 1 + (default_length(config) or longest)
    limits = dict.fromkeys(most, _MAX_AT_OTHER_LENGTHS) | {default: _MAX_REQUESTS}
    shapes = [
        (n + 1, each) for each in most if each > 1 for n in range(min(most[each], limits[each]))
    ]
    return sorted(shapes, key=math.prod, reverse=True)


class Steps:
    """`batch` is the current step's if that is replayed; then `graphs` are its own."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        settings = runner.sampler.sampling_states
        self._blocks = Mirrors(runner.block_tables.num_blocks)
        self._settings = Mirrors(
            runner.req_states.prefill_len, settings.temperature, settings.top_p, settings.seeds
        )
        capture = Capture(runner, [self._blocks, self._settings])
        with graph_capture(runner.device):
            captured = ((shape, capture.step(*shape)) for shape in shapes_of(runner.vllm_config))
            self.by_shape = {shape: graphs for shape, graphs in captured if graphs}
            torch.accelerator.synchronize()
        self._last: Any = None
        self.batch: Any = None
        self.graphs: StepGraphs
        self.verification: Graph | None = None

    def began_in_stock(self, batch: Any, output: Any, state: Any, shape: Any) -> None:
        """Stock has written what stays the same while the requests do."""
        self._last = batch if self._is_plain(output, state, shape) else None
        self.batch = None

    def advance(self, output: Any, state: Any, shape: Any) -> Any:
        """Replay the step's inputs and return its `InputBatch`; or None if stock must make them."""
        runner, last = self._runner, self._last
        if (
            last is None
            or output.scheduled_new_reqs
            or (state.req_ids, state.num_tokens) != (last.req_ids, last.num_tokens)
            or not self._is_plain(output, state, shape)
        ):
            return None
        if self.batch is None:
            self._take_over(last)
        # The last step's results leave on that stream, from tensors that the graphs fill again.
        runner.main_stream.wait_stream(runner.output_copy_stream)
        self._blocks.refresh()
        self.graphs.inputs.replay()
        computed = runner.req_states.num_computed_tokens_np[state.idx_mapping_np]
        longest = np.zeros(last.num_reqs_after_padding, dtype=np.int32)
        longest[: last.num_reqs] = computed + state.num_scheduled_tokens
        self.batch = replace(
            last,
            req_ids=state.req_ids,
            num_computed_tokens_np=computed,
            seq_lens_cpu_upper_bound=torch.from_numpy(longest),
            has_structured_output_reqs=output.has_structured_output_requests,
        )
        return self.batch

    def _is_plain(self, output: Any, state: Any, shape: Any) -> bool:
        """Whether all requests verify the same number of drafts, and that step has graphs."""
        return bool(
            shape.cg_mode == CUDAGraphMode.FULL
            and (len(state.req_ids), shape.uniform_token_count) in self.by_shape
            and not (state.has_prefill or output.skip_drafts or state.num_draft_tokens_np is None)
            and state.num_draft_tokens_np.min() == shape.uniform_token_count - 1
        )

    def _take_over(self, last: Any) -> None:
        self.graphs = self.by_shape[last.num_reqs, last.num_tokens // last.num_reqs]
        self.graphs.batch.idx_mapping.copy_(last.idx_mapping)
        self.graphs.batch.expanded_idx_mapping.copy_(last.expanded_idx_mapping)
        self._settings.refresh()
        kind = sampling.kind_of(self._runner.sampler, last.idx_mapping_np)
        self.verification = self.graphs.verification.get(kind) if kind else None
