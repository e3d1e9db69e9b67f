"""Steers vLLM's `AsyncScheduler` with the policies of `glmpatch.patches.scheduler`."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from glmpatch.patches.scheduler import (
    DRAFT_LENGTH,
    SCHEDULER_PATCHES,
    SHORT_FIRST,
    STEERING_REFUSES,
)
from glmpatch.patches.scheduler.cost import Step, StepTimer
from glmpatch.patches.scheduler.drafts import DraftPolicy
from glmpatch.patches.scheduler.graphs import (
    default_length,
    draft_lengths,
    largest_graph_batches,
    unsupported_reason,
)
from glmpatch.patches.scheduler.metrics import attach_decisions
from glmpatch.patches.scheduler.short_first import ShortFirst
from glmpatch.patching import is_applied, receipts
from glmpatch.patching.features import Features
from glmpatch.patching.record import Patch

# Requests that stand for a larger batch.
_ACCEPTANCE_SAMPLE, _CONTEXT_SAMPLE = 32, 16


def use_steered_scheduler(original: Callable[[Any], type]) -> Callable[[Any], type]:
    def get_scheduler_cls(config: Any) -> type:
        chosen = original(config)
        is_steered = _can_steer(Features.from_values(vars(config))) and chosen is AsyncScheduler
        return SteeredScheduler if is_steered else chosen

    return get_scheduler_cls


def _can_steer(features: Features) -> bool:
    if reason := features.refusal(STEERING_REFUSES):
        for patch in SCHEDULER_PATCHES:
            _acts(patch, reason)
    return not reason


def _acts(patch: Patch, reason: str | None) -> bool:
    """Whether the patch is applied, with no `reason` to stay stock."""
    if is_applied(patch.name) and reason:
        receipts.declined(patch.name, reason)
    return is_applied(patch.name) and not reason


class SteeredScheduler(AsyncScheduler):
    """Sets each prefill's part of the step's token budget, and the draft length."""

    clock = staticmethod(time.monotonic)
    max_num_active_reqs: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Where it cannot steer, the scheduler is vLLM's own, unless it is a user's subclass."""
        config = args[0] if args else kwargs["vllm_config"]
        if cls is SteeredScheduler and not _can_steer(Features.from_vllm_config(config)):
            return AsyncScheduler(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_num_seqs = self.max_num_active_reqs
        self._order: ShortFirst | None = None
        self._drafts: DraftPolicy | None = None
        self._drafted = 0  # by the step before
        self._timer: StepTimer[Step] = StepTimer()
        self._prefills: list[Request] = []
        self._reserved: dict[Request, int] = {}  # tokens, for prompts that go first
        self._left = 0  # tokens for the other prompts
        self._decisions: dict[str, int] = {}
        config = self.vllm_config
        if _acts(SHORT_FIRST, Features.from_vllm_config(config).refusal(SHORT_FIRST.unsupported)):
            self._order = ShortFirst(self)
        default = default_length(config)
        if _acts(DRAFT_LENGTH, unsupported_reason(config)):
            self._drafts = DraftPolicy(largest_graph_batches(config), default)
        elif is_applied(DRAFT_LENGTH.name) and draft_lengths(config):
            # Our table only names the graphs to capture.
            lookup = [default] * (self.max_num_running_reqs + 1)
            self.dynamic_sd_lookup = lookup if default else None

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        prefilling = self.running if self._inflight_prefills else ()
        self._prefills = [request for request in prefilling if request.is_prefill_chunk]
        self._reserved, self._left = {}, self.max_num_scheduled_tokens
        self.max_num_active_reqs = self._max_num_seqs
        if self._order:
            self._order.early_ends.step()
        running, waiting = self.get_request_counts()
        has_prompts = self._prefills or (waiting and running < self._max_num_seqs)
        if has_prompts and self._order:
            self._divide_budget(self._order)
        output = super().schedule(throttle_prefills)
        if has_prompts and self._order:
            self._order.settle()
        return output

    def _divide_budget(self, order: ShortFirst) -> None:
        """Decodes get their tokens first, wherever they stand among the prefills."""
        decode_tokens = sum(
            1 + len(request.spec_token_ids)
            for request in self.running
            if not (request.is_prefill_chunk or self._needs_no_more_steps(request))
        )
        chunk = max(self.max_num_scheduled_tokens - decode_tokens, 0)
        self._reserved = order.plan(chunk, self._prefills)
        passed = set(self._prefills).difference(self._reserved) if self._reserved else ()
        self._decisions.update(passed_prompts=len(passed), chunk_tokens=chunk)
        self._left = chunk - sum(self._reserved.values())

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """vLLM asks this before it admits a request. With False, it goes on to the next."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        has_tokens = self._left > 0 or request in self._reserved
        return not self._order or self._order.admits(request, has_tokens)

    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """vLLM's last word on a request's tokens in this step. With 0, it passes the request by."""
        if request.is_prefill_chunk or request.status != RequestStatus.RUNNING:
            self._left += self._reserved.get(request, 0)
            # vLLM pads a prompt's one uncached token to the size of a decode.
            if num_new_tokens <= request.num_tokens - num_computed_tokens:
                num_new_tokens = min(num_new_tokens, max(self._left, 0))
            self._left -= num_new_tokens
        if self.num_prefill_lookahead <= 1:  # nothing to reserve; saves a call for every decode
            return num_new_tokens
        return super()._reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.total_num_scheduled_tokens and self._drafts:
            self._timer.submitted(step := self._describe(scheduler_output))
            self._drafted = 0
            if not scheduler_output.skip_drafts:
                length = self._drafts.choose(len(scheduler_output.num_scheduled_tokens), step)
                scheduler_output.num_spec_tokens_to_schedule = length
                self._drafted = self._decisions["draft_length"] = length
        super()._update_after_schedule(scheduler_output)

    def _describe(self, output: SchedulerOutput) -> Step:
        """Call it before vLLM counts the step's tokens."""
        admitted = (self.requests[new.req_id] for new in output.scheduled_new_reqs)
        prefills = {
            request: tokens
            for request in (*self._prefills, *admitted)
            if (tokens := output.num_scheduled_tokens.get(request.request_id))
        }
        prefill_tokens = sum(prefills.values())
        scored = sum(tokens * each.num_computed_tokens for each, tokens in prefills.items())
        sample = self.running[:: len(self.running) // _CONTEXT_SAMPLE + 1]
        contexts = [each.num_computed_tokens for each in sample if each not in prefills]
        return Step(
            decodes=len(output.num_scheduled_tokens) - len(prefills),
            decode_tokens=output.total_num_scheduled_tokens - prefill_tokens,
            decode_context=sum(contexts) / (len(contexts) or 1),
            prefill_tokens=prefill_tokens,
            prefill_context=scored / (prefill_tokens or 1),
            drafted_before=self._drafted,
            is_full=output.total_num_scheduled_tokens >= self.max_num_scheduled_tokens,
        )

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if scheduler_output.total_num_scheduled_tokens and self._drafts:
            self._learn(self._drafts, scheduler_output, model_runner_output)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _learn(
        self, policy: DraftPolicy, scheduled: SchedulerOutput, output: ModelRunnerOutput
    ) -> None:
        step, seconds = self._timer.completed(self.clock())
        if seconds is not None:
            policy.observe_time(step, seconds)
        drafts = scheduled.scheduled_spec_decode_tokens
        outcomes = (
            (len(drafts[name]), len(tokens) - 1)
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False)
            if tokens and name in drafts
        )
        policy.observe_drafts(list(itertools.islice(outcomes, _ACCEPTANCE_SAMPLE)))

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        if (stats := super().make_stats(*args, **kwargs)) is not None:
            attach_decisions(stats, self._decisions)
        return stats
