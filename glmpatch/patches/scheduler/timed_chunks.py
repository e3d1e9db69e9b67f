"""`timed_chunks`: a chunk policy for sparse attention, and one for vLLM's dense attention."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import Request

from glmpatch.patches.scheduler.chunks import ChunkPolicy
from glmpatch.patches.scheduler.step import Step
from glmpatch.patches.scheduler.variables import target_seconds
from glmpatch.patching import receipts

_logger = init_logger("vllm.glmpatch")
_DENSE_ADVICE = (
    " If prompt_graph is not at work, short prompts are slow with vLLM's dense attention: "
    "try --attention-config.sparse_mla_force_mqa=true."
)


def check_target(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """The scheduler is built after the weights have loaded, which is late to find a typo."""
    target_seconds()
    return original


class TimedChunks:
    def __init__(self, config: Any, largest: int) -> None:
        """`largest` is the most tokens in a step."""
        target = target_seconds()
        graphs = config.compilation_config.prefill_cudagraph_capture_token_sizes or ()
        ranks = config.parallel_config.tensor_parallel_size
        self._sparse = self._dense = ChunkPolicy(target, largest, graphs, ranks)
        self._dense_until = 0  # the longest prefill that gets dense attention
        if not config.attention_config.sparse_mla_force_mqa:
            # The host bounds those steps, so their cost says nothing about any other's.
            self._dense_until = config.model_config.hf_config.index_topk
            self._dense = ChunkPolicy(target, min(largest, self._dense_until), graphs, ranks)
        self._warned = False
        self.unreachable = False
        receipts.note("timed_chunks", "target_ms", target * 1e3)

    def choose(self, step: Step, prefills: Sequence[Request]) -> int:
        if step.decodes and step.prefill_context < self._dense_until:
            chunk = self._dense.choose(step)
            end = max((request.num_tokens for request in prefills), default=0)
            if min(end, step.prefill_context + chunk) <= self._dense_until:
                self._report(self._dense, _DENSE_ADVICE)
                return chunk
        chunk = self._sparse.choose(step)
        self._report(self._sparse)
        return chunk

    def observe(self, step: Step, end: int, seconds: float) -> None:
        """`end` is how far the step's longest prefill got."""
        (self._dense if end <= self._dense_until else self._sparse).observe(step, seconds)

    def _report(self, policy: ChunkPolicy, advice: str = "") -> None:
        self.unreachable = policy.unreachable
        if policy.unreachable and not self._warned:
            self._warned = True
            _logger.warning(
                "No prefill chunk holds GLMPATCH_ITL_MS=%g under this load. "
                "Prefill goes on, in the shortest steps that are worth taking.%s",
                policy.target_s * 1e3,
                advice,
            )
