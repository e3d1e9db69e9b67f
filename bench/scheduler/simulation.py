"""vLLM's real scheduler on the CPU, in front of a modelled GPU with a virtual clock."""

import contextlib
import functools
import heapq
import json
import os
import random
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm import SamplingParams
from vllm import config as configs
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, MLAAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

import glmpatch
from bench.scheduler import step_costs, workloads
from bench.scheduler.workloads import Call, Outcome, Setting, Trace
from glmpatch import envs
from glmpatch.checkpoint.configs import model_config
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.patches.scheduler.lengths import table_of
from glmpatch.patching import activation

BLOCK = 64


@contextlib.contextmanager
def only_patches(names: Sequence[str]) -> Iterator[None]:
    off = [patch.name for patch in SCHEDULER_PATCHES if patch.name not in names]
    switches = {envs.PATCHING: "on", envs.ENABLE: ",".join(names), envs.DISABLE: ",".join(off)}
    try:
        with mock.patch.dict(os.environ, switches):
            activation.activate(SCHEDULER_PATCHES)
            yield
    finally:
        glmpatch.activate()


@functools.cache
def _model() -> tuple[Any, object]:
    """Also returns the model's folder, which lasts as long as a reference to it."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "config.json").write_text(json.dumps(model_config("rank")))
    length = workloads.MAX_MODEL_LEN
    return configs.ModelConfig(folder.name, skip_tokenizer_init=True, max_model_len=length), folder


def build_config(
    setting: Setting,
    cache_options: dict[str, Any] | None = None,
    usual_drafts: int = 0,
    **scheduler_options: Any,
) -> Any:
    """With `usual_drafts`, the setting's drafts are the launcher's longest, not a user's count."""
    model, parallel = _model()[0], configs.ParallelConfig()
    speculative = None
    if setting.drafts:
        table = table_of(usual_drafts, []) if usual_drafts else None
        speculative = configs.SpeculativeConfig(
            method="mtp",
            num_speculative_tokens=setting.drafts,
            num_speculative_tokens_per_batch_size=table,
            target_model_config=model,
            target_parallel_config=parallel,
        )
    options = {
        "max_num_batched_tokens": setting.chunk,
        "max_num_seqs": workloads.MAX_REQUESTS,
        "long_prefill_token_threshold": setting.threshold,
        "long_prefill_token_threshold_adaptive": setting.adaptive,
        "cache_aware_admission_window": setting.window,
        "cache_aware_admission_threshold": 0,
        "async_scheduling": True,
    } | scheduler_options
    config = configs.VllmConfig(
        model_config=model,
        parallel_config=parallel,
        speculative_config=speculative,
        attention_config=configs.AttentionConfig(sparse_mla_force_mqa=True),
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(
            block_size=BLOCK, enable_prefix_caching=True, **cache_options or {}
        ),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=model.max_model_len, is_encoder_decoder=False, **options
        ),
    )
    # With no GPU, vLLM leaves out the part of its set-up that sizes the graphs.
    compilation = config.compilation_config
    compilation.cudagraph_mode = configs.CUDAGraphMode.FULL_AND_PIECEWISE
    compilation.prefill_cudagraph_capture_token_sizes = setting.graphs
    compilation.decode_cudagraph_capture_request_sizes = list(workloads.REQUEST_GRAPHS)
    config._set_cudagraph_sizes()
    return config


def _quick_hash(value: object) -> bytes:
    """SHA-256 would take a fifth of a simulation's time."""
    return hash(value).to_bytes(8, "little", signed=True)


class Engine:
    """Keeps two steps in flight, as vLLM's engine does. Use it inside `only_patches`."""

    def __init__(
        self, setting: Setting, blocks: int = 2600, jitter: float = 0.02, **scheduler_options: Any
    ) -> None:
        """`jitter` is the standard deviation of a step's time, as a share of it."""
        self.setting = setting
        self.acceptance = workloads.ACCEPTANCE["published"]
        self.now = 0.0
        self.traces: dict[str, Trace] = {}
        self.prefilled: Counter[str] = Counter()  # tokens, by request
        self.preemptions = 0
        self._jitter = jitter
        # A request's drafts meet the same luck under any scheduler.
        self._luck: dict[str, random.Random] = {}
        self._prefilling: set[str] = set()
        self._ended: list[str] = []
        self._gpu_free_at = 0.0
        self._queue: deque[tuple[float, Any, Any]] = deque()
        self._rng = random.Random(0)
        config = build_config(setting, **scheduler_options)
        config.cache_config.num_gpu_blocks = blocks
        spec = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=576, dtype=torch.uint8)
        group = KVCacheGroup({"layer": spec}, FullAttentionManager.config(), BLOCK)
        cache = KVCacheConfig(
            blocks, [], [group], hash_block_size=BLOCK, cache_hit_alignment_tokens=BLOCK
        )
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, cache, StructuredOutputManager(config), BLOCK, collect_stats=True
        )
        self.scheduler.clock = lambda: self.now
        init_none_hash(_quick_hash)
        self._hasher = get_request_block_hasher(
            BLOCK, _quick_hash, config.num_hash_lookahead_tokens
        )

    @property
    def busy(self) -> bool:
        return bool(self._queue) or self.scheduler.has_requests()

    def add(self, trace: Trace, prompt: list[int], priority: int = 0) -> Any:
        request = Request(
            str(len(self.traces)),
            prompt,
            SamplingParams(max_tokens=trace.output_tokens, ignore_eos=True),
            None,
            arrival_time=self.now,
            priority=priority,
            block_hasher=self._hasher,
        )
        self.traces[request.request_id] = trace
        seed = hash((trace.arrival, trace.prompt_tokens, trace.output_tokens))
        self._luck[request.request_id] = random.Random(seed)
        self.scheduler.add_request(request)
        return request

    def serve(self, calls: Sequence[Call]) -> list[Outcome]:
        """Serves a load to its end, on an engine that has served nothing yet."""
        followers = defaultdict(list)
        for index, call in enumerate(calls):
            followers[call.after].append(index)
        events: list[tuple[float, int]] = []  # a call's first is its arrival, a second its hang-up
        names: dict[int, str] = {}
        unfinished: dict[str, int] = {}
        ends: dict[int | None, float] = {}

        def end(index: int | None, time: float) -> None:
            ends[index] = time
            for follower in followers[index]:
                heapq.heappush(events, (time + calls[follower].delay, follower))

        end(None, 0)
        while events or self.busy:
            if not self.busy:
                self.now = max(self.now, events[0][0])
            while events and events[0][0] <= self.now:
                time, index = heapq.heappop(events)
                if index not in names:
                    call = calls[index]
                    trace = Trace(time, len(call.prompt), call.output_tokens)
                    names[index] = self.add(trace, call.prompt, call.priority).request_id
                    unfinished[names[index]] = index
                    if call.patience is not None:
                        heapq.heappush(events, (time + call.patience, index))
                elif names[index] in unfinished:
                    self.scheduler.finish_requests(names[index], RequestStatus.FINISHED_ABORTED)
                    end(unfinished.pop(names[index]), time)
            self.step()
            while self._ended:
                end(unfinished.pop(self._ended.pop()), self.now)
        return [self._outcome(names[index], ends[index]) for index in range(len(calls))]

    def _outcome(self, name: str, end: float) -> Outcome:
        trace = self.traces[name]
        first = trace.times[0] if trace.times and trace.times[0] <= end else None
        return Outcome(trace.arrival, first, end, self.prefilled[name])

    def step(self) -> Any:
        """Schedules a step if it can, and completes one if it must. Returns what it scheduled."""
        scheduled = None
        if self.scheduler.should_schedule():
            scheduled = self.scheduler.schedule()
            self._queue.append(self._execute(scheduled))
        if len(self._queue) == 2 or (self._queue and not self.scheduler.should_schedule()):
            done_at, finished, output = self._queue.popleft()
            self.now = max(self.now, done_at)
            for outputs in self.scheduler.update_from_output(finished, output).values():
                for each in outputs.outputs:
                    self.traces[each.request_id].times.append(self.now)
                    if each.finished:
                        self._ended.append(each.request_id)
        return scheduled

    def seconds(self, tokens: int, scored: int) -> float:
        padded = next((size for size in self.setting.graphs if size >= tokens), tokens)
        decoding = tokens <= step_costs.LARGEST_DECODE
        return step_costs.seconds(tokens, tokens if decoding else padded, scored)

    def _execute(self, scheduled: Any) -> tuple[float, Any, Any]:
        names, sampled, scored = list(scheduled.num_scheduled_tokens), [], 0
        has_prompt = False
        self.preemptions += len(scheduled.preempted_req_ids or ())
        self._prefilling.update(new.req_id for new in scheduled.scheduled_new_reqs)
        for name, tokens in scheduled.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            if name in self._prefilling:
                self.prefilled[name] += tokens
                has_prompt = True
                if not request.is_prefill_chunk:
                    self._prefilling.remove(name)
            scored += tokens * (request.num_computed_tokens - tokens // 2)
            drafts = len(scheduled.scheduled_spec_decode_tokens.get(name, ()))
            draw = self._luck[name].random() if drafts else 1
            accepted = sum(draw < chance for chance in self.acceptance[:drafts])
            sampled.append([] if request.is_prefill_chunk else [7] * (1 + accepted))
        done_at = self.now
        if names:
            seconds = self.seconds(scheduled.total_num_scheduled_tokens, scored)
            if has_prompt:
                seconds = max(seconds, step_costs.PREFILL_S)
            seconds *= self._rng.gauss(1, self._jitter)
            done_at = max(self.now, self._gpu_free_at) + seconds
            # The output leaves before the step drafts.
            drafting = 0 if scheduled.skip_drafts else scheduled.num_spec_tokens_to_schedule
            self._gpu_free_at = done_at + step_costs.DRAFT_S * drafting
        return done_at, scheduled, ModelRunnerOutput(names, sampled)
