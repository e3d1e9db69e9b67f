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

    def upcoming(self, prefills: Sequence[Request]) -> Step:
        """The next step's decodes, before any prefill tokens are added."""
        is_done = self._scheduler._needs_no_more_steps
        drafts = [
            len(request.spec_token_ids)
            for request in self._scheduler.running
            if not (request.is_prefill_chunk or is_done(request))
        ]
        context = max((request.num_computed_tokens for request in prefills), default=0)
        return Step(len(drafts), len(drafts) + sum(drafts), self._context, 0, context, self.drafted)

    def scheduled(self, output: SchedulerOutput, prefills: Sequence[Request]) -> tuple[Step, int]:
        """Also says how far its longest prefill gets. Call it before vLLM counts its tokens."""
        admitted = (self._scheduler.requests[new.req_id] for new in output.scheduled_new_reqs)
        decodes, prefill_tokens, scored, end = len(output.num_scheduled_tokens), 0, 0, 0
        for request in {*prefills, *admitted}:
            if tokens := output.num_scheduled_tokens.get(request.request_id):
                decodes -= 1
                prefill_tokens += tokens
                scored += tokens * request.num_computed_tokens
                end = max(end, request.num_computed_tokens + tokens)
        decode_tokens = output.total_num_scheduled_tokens - prefill_tokens
        context = scored / (prefill_tokens or 1)
        step = Step(decodes, decode_tokens, self._context, prefill_tokens, context, self.drafted)
        return step, end
