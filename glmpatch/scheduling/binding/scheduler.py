"""Steers vLLM's `AsyncScheduler` with the policies of `glmpatch.scheduling`."""

import itertools
import math
import operator
import os
import time
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import TalliedRequestQueue
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from glmpatch.errors import GlmpatchError
from glmpatch.patching import is_applied, receipts
from glmpatch.scheduling.admission import AdmissionPolicy, Prompt, ShortestFirstQueue
from glmpatch.scheduling.binding.graphs import largest_graph_batches, steering_obstacle
from glmpatch.scheduling.binding.metrics import attach_decisions
from glmpatch.scheduling.chunks import ChunkPolicy
from glmpatch.scheduling.cost import StepTimer
from glmpatch.scheduling.drafts import DraftPolicy
from glmpatch.scheduling.records import SCHEDULER_PATCHES
from glmpatch.scheduling.step import Step

_logger = init_logger("vllm.glmpatch")
# How many requests stand for a larger batch.
_CONTEXT_SAMPLE = 16
_ACCEPTANCE_SAMPLE = 32
_CONTEXT_EVERY = 8  # steps; the mean context of a large batch moves slowly
_DENSE_ADVICE = (
    " Short prompts are slow with vLLM's dense attention: "
    "try --attention-config.sparse_mla_force_mqa=true."
)
_computed = operator.attrgetter("num_computed_tokens")


def use_steered_scheduler(original: Callable[[Any], type]) -> Callable[[Any], type]:
    def get_scheduler_cls(config: Any) -> type:
        chosen = original(config)
        if config.scheduler_cls is not None:
            _decline("--scheduler-cls names another scheduler")
        elif not config.async_scheduling:
            _decline("async scheduling is off")
        elif chosen is AsyncScheduler:
            return SteeredScheduler
        return chosen

    return get_scheduler_cls


def check_target(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """The scheduler is built after the weights have loaded, which is late to find a typo."""
    _target_seconds()
    return original


class SteeredScheduler(AsyncScheduler):
    """Sets the step's token budget, each prefill's part of it, and the draft length."""

    clock = staticmethod(time.monotonic)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Where it cannot steer, the scheduler is vLLM's own, unless it is a user's subclass."""
        if cls is SteeredScheduler and (
            obstacle := steering_obstacle(args[0] if args else kwargs["vllm_config"])
        ):
            _decline(obstacle)
            return AsyncScheduler(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._largest: int = self.max_num_scheduled_tokens
        self._seats: int = self.max_num_active_reqs
        self._chunks: ChunkPolicy | None = None
        self._queue: ShortestFirstQueue[Request] | None = None
        self._drafts: DraftPolicy | None = None
        self._admission: AdmissionPolicy[Request] = AdmissionPolicy()
        self._timer: StepTimer[tuple[Step, ChunkPolicy | None]] = StepTimer()
        self._dense_chunks: ChunkPolicy | None = None
        self._dense_until = 0  # the longest prefill that gets dense attention
        self._prefills: list[Request] = []
        self._caps: dict[Request, int] = {}
        self._refused: tuple[Request, int] | None = None
        self._context = 0.0
        self._calls = 0
        self._placeholders = 0  # drafts that each decode brings to the next step
        self._drafted = 0
        self._warned = False
        self._by_priority = self.scheduler_config.policy == "priority"
        self._decisions: dict[str, int] = {}
        if steering_obstacle(self.vllm_config):
            return
        if is_applied("timed_chunks"):
            graphs = self.vllm_config.compilation_config.prefill_cudagraph_capture_token_sizes
            ranks = self.parallel_config.tensor_parallel_size
            self._chunks = ChunkPolicy(_target_seconds(), self._largest, graphs or (), ranks)
            if not self.vllm_config.attention_config.sparse_mla_force_mqa:
                # The host bounds those steps, so their cost says nothing about any other's.
                self._dense_until = self.vllm_config.model_config.hf_config.index_topk
                largest = min(self._largest, self._dense_until)
                self._dense_chunks = ChunkPolicy(_target_seconds(), largest, graphs or (), ranks)
            receipts.note("timed_chunks", "target_ms", self._chunks.target_s * 1e3)
        if is_applied("short_first") and self.cache_aware_window:
            receipts.declined("short_first", "cache-aware admission orders the queue")
        elif is_applied("short_first"):
            self.waiting = self._queue = ShortestFirstQueue(self._describe_waiting)
            if self.queued_workload_tally is not None:
                self.waiting = TalliedRequestQueue(self._queue, self.queued_workload_tally)
        if is_applied("draft_length"):
            if largest := largest_graph_batches(self.vllm_config):
                self._drafts = DraftPolicy(largest)
            else:
                receipts.declined("draft_length", "it needs MTP with one fixed draft length")

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self._prefills = sorted(self._inflight_prefills)
        self._calls += 1
        if len(self.running) <= _CONTEXT_SAMPLE or self._calls % _CONTEXT_EVERY == 0:
            self._context = self._mean_context()
        expected = self._steer()
        output = super().schedule(throttle_prefills)
        if expected is not None and expected.request_id not in output.num_scheduled_tokens:
            self._refused = expected, len(self.running)
        return output

    def _steer(self) -> Request | None:
        """Returns the waiting request that should be admitted first, if tokens were kept for it."""
        self._caps = {}
        self.max_num_scheduled_tokens, self.max_num_active_reqs = self._largest, self._seats
        if not (self._prefills or self.waiting) or (self._chunks is None and self._queue is None):
            return None
        decodes = len(self.running) - len(self._prefills)
        decode_tokens = decodes * (1 + self._placeholders)
        chunk = max(self._largest - decode_tokens, 0)
        if self._chunks is not None:
            context = max([0, *map(_computed, self._prefills)])
            step = Step(decodes, decode_tokens, self._context, 0, context, self._drafted)
            chunk = self._choose_chunk(self._chunks, step)
        self._decisions["chunk_tokens"] = chunk
        self.max_num_scheduled_tokens = min(decode_tokens + chunk, self._largest)
        expected = None
        if self._queue is not None:
            expected = self._share_by_work(chunk, self._queue)
        else:
            left = chunk
            for request in self._prefills:
                self._caps[request] = min(_work(request), left)
                left -= self._caps[request]
        if sum(map(self._caps.__getitem__, self._prefills)) == chunk:
            # Else the few tokens of a decode that has ended would start one more long prompt.
            self.max_num_active_reqs = 0
        return expected

    def _choose_chunk(self, sparse: ChunkPolicy, step: Step) -> int:
        context, dense = step.prefill_context, self._dense_chunks
        if dense is not None and step.decodes and context < self._dense_until:
            chunk = dense.choose(step)
            end = max([0, *(request.num_tokens for request in self._prefills)])
            if min(end, context + chunk) <= self._dense_until:
                self._report_unreachable(dense)
                return chunk
        chunk = sparse.choose(step)
        self._report_unreachable(sparse)
        return chunk

    def _share_by_work(self, chunk: int, queue: ShortestFirstQueue[Request]) -> Request | None:
        seats = self._seats - len(self.running) - self.num_waiting_for_streaming_input
        waiting = queue.front(chunk, seats, _is_ready) if seats > 0 else []
        if len(self._prefills) == 1 and not waiting:  # the usual step of a long prompt
            request = self._prefills[0]
            self._caps[request] = self._admission.give_all(request, min(_work(request), chunk))
            queue.promoted = self._admission.aged
            self._decisions["passed_prompts"] = 0
            return None
        running = [
            Prompt(self._priority(request), _work(request), request.arrival_time, -1 - i, request)
            for i, request in enumerate(self._prefills)
        ]
        if not (running or waiting):
            return None
        grants = self._admission.share(chunk, running + waiting)
        queue.promoted = self._admission.aged
        head = queue.peek_request() if waiting else None
        if head is not None and not _is_ready(head):  # vLLM passes it by
            head = waiting[0].request
        starting = [prompt for prompt in waiting if grants[prompt.request]]
        if running and starting and not self._may_admit(head, running + starting):
            # Tokens kept for a prompt that cannot start would stall those that hold the cache.
            grants, head = AdmissionPolicy[Request]().share(chunk, running), None
        self._caps = {request: grants[request] for request in self._prefills}
        if head is not None and head is queue.promoted:
            self._caps[head] = max(grants[head], 1 + self.num_spec_tokens)
        self._decisions["passed_prompts"] = sum(
            grants[prompt.request] < min(prompt.work, chunk) for prompt in running
        )
        return head if head is not None and grants.get(head) else None

    def _may_admit(self, head: Request, prompts: list[Prompt[Request]]) -> bool:
        """Whether all can finish without a preemption, and vLLM has not just turned `head` away."""
        free = self.kv_cache_manager.block_pool.get_num_free_blocks() * self.block_size
        if sum(prompt.work + self.block_size for prompt in prompts) > free:
            return False
        refused, running = self._refused or (None, 0)
        return head is not refused or len(self.running) < running

    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """vLLM's last word on a request's tokens in this step. With 0, it passes the request by."""
        if request in self._caps:
            num_new_tokens = min(num_new_tokens, self._caps[request])
        if self.num_prefill_lookahead <= 1:  # nothing to reserve; saves a call for every decode
            return num_new_tokens
        return super()._reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.total_num_scheduled_tokens:
            step, end = self._describe_step(scheduler_output)
            policy = self._dense_chunks if end <= self._dense_until else self._chunks
            self._timer.submitted((step, policy))
            if self._drafts is not None and not scheduler_output.skip_drafts:
                length = self._drafts.choose(max(step.decodes, 1), step.decode_context)
                scheduler_output.num_spec_tokens_to_schedule = length
                self._decisions["draft_length"] = length
            self._placeholders = scheduler_output.num_spec_tokens_to_schedule
            self._drafted = 0 if scheduler_output.skip_drafts else self._placeholders
        super()._update_after_schedule(scheduler_output)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            self._learn(scheduler_output, model_runner_output)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _learn(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> None:
        (step, policy), seconds = self._timer.completed(self.clock())
        if policy is not None and seconds is not None and step.prefill_tokens:
            policy.observe(step, seconds)
        if self._drafts is None:
            return
        if seconds is not None and not step.prefill_tokens:
            self._drafts.observe_time(step, seconds)
        drafts = scheduled.scheduled_spec_decode_tokens
        outcomes = (
            (len(drafts[name]), len(tokens) - 1)
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False)
            if tokens and name in drafts
        )
        self._drafts.observe_drafts(list(itertools.islice(outcomes, _ACCEPTANCE_SAMPLE)))

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        if (stats := super().make_stats(*args, **kwargs)) is not None:
            attach_decisions(stats, self._decisions)
        return stats

    def _describe_step(self, output: SchedulerOutput) -> tuple[Step, int]:
        """Also says how far its longest prefill gets. Called before vLLM counts its tokens."""
        prefills, scheduled = self._prefills, output.num_scheduled_tokens
        if admitted := output.scheduled_new_reqs:
            prefills = list({*prefills, *(self.requests[new.req_id] for new in admitted)})
        decodes, prefill_tokens, scored, end = len(scheduled), 0, 0, 0
        for request in prefills:
            if tokens := scheduled.get(request.request_id):
                decodes -= 1
                prefill_tokens += tokens
                scored += tokens * request.num_computed_tokens
                end = max(end, request.num_computed_tokens + tokens)
        decode_tokens = output.total_num_scheduled_tokens - prefill_tokens
        context = scored / (prefill_tokens or 1)
        step = Step(decodes, decode_tokens, self._context, prefill_tokens, context, self._drafted)
        return step, end

    def _mean_context(self) -> float:
        sample = self.running[:: len(self.running) // _CONTEXT_SAMPLE + 1]
        lengths = [each.num_computed_tokens for each in sample if not each.is_prefill_chunk]
        return sum(lengths) / max(len(lengths), 1)

    def _describe_waiting(self, request: Request) -> tuple[int, int, float]:
        done = request.num_computed_tokens or self.kv_cache_manager.get_num_cached_tokens(request)
        return self._priority(request), request.num_tokens - done, request.arrival_time

    def _priority(self, request: Request) -> int:
        return request.priority if self._by_priority else 0

    def _report_unreachable(self, chunks: ChunkPolicy) -> None:
        self._decisions["target_unreachable"] = int(chunks.unreachable)
        if chunks.unreachable and not self._warned:
            self._warned = True
            _logger.warning(
                "No prefill chunk holds GLMPATCH_ITL_MS=%g under this load. "
                "Prefill goes on, in the shortest steps that are worth taking.%s",
                chunks.target_s * 1e3,
                _DENSE_ADVICE if chunks is self._dense_chunks else "",
            )


def _is_ready(request: Request) -> bool:
    """False while its grammar compiles."""
    structured = request.structured_output_request
    return structured is None or structured.is_grammar_ready


def _work(request: Request) -> int:
    return request.num_tokens - request.num_computed_tokens


def _decline(reason: str) -> None:
    for patch in SCHEDULER_PATCHES:
        if is_applied(patch.name):
            receipts.declined(patch.name, reason)


def _target_seconds() -> float:
    text = os.environ.get("GLMPATCH_ITL_MS", "").strip() or "100"
    try:
        if 0 < (milliseconds := float(text)) < math.inf:
            return milliseconds / 1e3
    except ValueError:
        pass
    raise GlmpatchError(f"GLMPATCH_ITL_MS must be a positive number of milliseconds, not {text!r}.")
