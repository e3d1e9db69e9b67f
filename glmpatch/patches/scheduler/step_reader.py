"""Reads from vLLM's scheduler what a step's cost depends on."""

from collections.abc import Sequence

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from glmpatch.patches.scheduler.step import Step

_CONTEXT_SAMPLE = 16  # requests that stand for a larger batch
_CONTEXT_EVERY = 8  # steps; the mean context of a large batch moves slowly


class StepReader:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._context = 0.0
        self.drafted = 0  # by the step before

    def refresh(self) -> None:
        """Once before each step is scheduled."""
        running = self._scheduler.running
        if len(running) <= _CONTEXT_SAMPLE or self._scheduler.current_step % _CONTEXT_EVERY == 0:
            sample = running[:: len(running) // _CONTEXT_SAMPLE + 1]
            lengths = [each.num_computed_tokens for each in sample if not each.is_prefill_chunk]
            self._context = sum(lengths) / max(len(lengths), 1)

    def scheduled(self, output: SchedulerOutput, prefills: Sequence[Request]) -> Step:
        """Call it before vLLM counts the step's tokens."""
        admitted = (self._scheduler.requests[new.req_id] for new in output.scheduled_new_reqs)
        decodes, prefill_tokens, scored = len(output.num_scheduled_tokens), 0, 0
        for request in {*prefills, *admitted}:
            if tokens := output.num_scheduled_tokens.get(request.request_id):
                decodes -= 1
                prefill_tokens += tokens
                scored += tokens * request.num_computed_tokens
        decode_tokens = output.total_num_scheduled_tokens - prefill_tokens
        context = scored / (prefill_tokens or 1)
        return Step(decodes, decode_tokens, self._context, prefill_tokens, context, self.drafted)
