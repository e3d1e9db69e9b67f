"""Stands in for the scheduler, which lives in another process, while a script runs.

The batches depend on the script and the limits alone, so every run and every rank has the same.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from glmpatch.patches.start_check.scripts import Prompt, Step

_MAX_CHUNKS = 3  # of a prompt
_MAX_STEPS = 24  # of a request


@dataclass(frozen=True)
class Limits:
    """The server's. Prompts are cut to fit them, or left out."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    vocab_size: int
    block_sizes: tuple[int, ...]  # of each group of layers
    blocks: int
    max_drafts: int
    default_drafts: int


@dataclass
class _Request:
    prompt: Prompt
    tokens: list[int]
    held: list[int]  # blocks, in each group
    computed: int = 0
    drafts: int = 0

    @property
    def prompt_left(self) -> int:
        return max(len(self.tokens) - self.computed, 0)


class Batches:
    """`seed` decides the requests. `placement` decides only which blocks they get."""

    def __init__(self, limits: Limits, seed: str, placement: str) -> None:
        self._limits, self._random = limits, random.Random(seed)
        # Block 0 is vLLM's null block.
        self._free = random.Random(placement).sample(range(1, limits.blocks), limits.blocks - 1)
        self._unpromised = len(self._free)
        self._running: dict[str, _Request] = {}
        self._finished: set[str] = set()
        self._admitted = 0

    def schedule(self, script: Sequence[Step]) -> Iterator[SchedulerOutput]:
        """Call `update` after each. The last has no tokens, and frees the requests' slots."""
        for step in script:
            if step.alone:
                self._finish(list(self._running))
            for prompt in step.prompts:
                self._admit(prompt)
            drafts = self._limits.default_drafts if step.drafts is None else step.drafts
            while self._running:
                yield self._batch(drafts)
                if not any(request.prompt_left for request in self._running.values()):
                    break
        self._finish(list(self._running))
        yield self._batch(0)

    def update(self, batch: SchedulerOutput, sampled: Mapping[str, Sequence[int]]) -> None:
        for name, tokens in batch.num_scheduled_tokens.items():
            request = self._running[name]
            request.computed += tokens if request.prompt_left else len(sampled[name])
            request.drafts = batch.num_spec_tokens_to_schedule
            if not (request.prompt_left or request.prompt.decodes):
                self._finish([name])

    def _admit(self, prompt: Prompt) -> None:
        limits = self._limits
        each = 1 + limits.max_drafts
        output = each * (_MAX_STEPS if prompt.decodes else 1)
        room = self._unpromised // len(limits.block_sizes) * min(limits.block_sizes)
        length = min(
            prompt.cached + prompt.tokens,
            min(room, limits.max_model_len) - output,
            _MAX_CHUNKS * limits.max_num_batched_tokens // 2,
        )
        # Decodes leave prompts at least half of a step.
        seats = min(limits.max_num_seqs, limits.max_num_batched_tokens // (2 * each))
        if length < 1 or len(self._running) >= seats:
            return
        self._unpromised -= sum(math.ceil((length + output) / n) for n in limits.block_sizes)
        # A real model copies what it has seen: its drafts are accepted, and attention matters.
        motif = self._random.choices(range(limits.vocab_size * 9 // 10), k=math.ceil(length / 3))
        self._admitted += 1
        name = f"request {self._admitted} of {length:,} tokens"
        self._running[name] = _Request(prompt, (motif * 3)[:length], [0] * len(limits.block_sizes))

    def _finish(self, names: Sequence[str]) -> None:
        for name in names:
            del self._running[name]
        self._finished.update(names)

    def _batch(self, drafts: int) -> SchedulerOutput:
        batch = SchedulerOutput.make_empty()
        batch.num_spec_tokens_to_schedule = drafts
        batch.finished_req_ids, self._finished = self._finished, set()
        for name, request in sorted(self._running.items(), key=lambda r: r[1].prompt_left > 0):
            if left := request.prompt_left:
                cached = left - request.prompt.tokens
                room = self._limits.max_num_batched_tokens - batch.total_num_scheduled_tokens
                tokens = min(cached if cached > 0 else left, room)
            elif (tokens := 1 + min(request.drafts, drafts)) > 1:
                batch.scheduled_spec_decode_tokens[name] = [-1] * (tokens - 1)
            if tokens:
                self._add(batch, name, request, tokens)
        return batch

    def _add(self, batch: SchedulerOutput, name: str, request: _Request, tokens: int) -> None:
        batch.num_scheduled_tokens[name] = tokens
        batch.total_num_scheduled_tokens += tokens
        end = request.computed + tokens + self._limits.max_drafts
        before = request.held
        request.held = [
            max(held, math.ceil(end / size))
            for held, size in zip(before, self._limits.block_sizes, strict=True)
        ]
        blocks = tuple(
            [self._free.pop() for _ in range(old, new)]
            for old, new in zip(before, request.held, strict=True)
        )
        if request.computed:
            running = batch.scheduled_cached_reqs
            running.req_ids.append(name)
            running.new_block_ids.append(blocks if any(blocks) else None)
            running.num_computed_tokens.append(request.computed)
            running.num_output_tokens.append(max(request.computed + 1 - len(request.tokens), 0))
            return
        sampling = SamplingParams(
            **request.prompt.sampling,
            seed=self._random.randrange(2**31),
            max_tokens=self._limits.max_model_len - len(request.tokens),
        )
        batch.scheduled_new_reqs.append(
            NewRequestData(
                req_id=name,
                prompt_token_ids=request.tokens,
                prefill_token_ids=request.tokens,
                sampling_params=sampling,
                block_ids=blocks,
                num_computed_tokens=0,
                mm_features=[],
                pooling_params=None,
                lora_request=None,
            )
        )
