"""One variant of `bench.drafts`."""

from typing import Any
from unittest import mock

import torch

import glmpatch
from bench.drafts import CHANCES, COSTS, DEFAULT, LENGTHS
from bench.engines import Phases
from bench.step import Case
from bench.step_engine import Engine
from glmpatch.patches.scheduler import lengths
from glmpatch.patching.features import DRAFT_TABLE

_MAX_NUM_SEQS, _SHARED_TOKENS = 64, 4032
# A smaller batch needs more steps to show that acceptance has changed.
_LEARNING_STEPS = {1: 384, 4: 192, 16: 96, 64: 64}
_TIMED_STEPS = 128  # Whole rounds of the policy's probes.


class Drafting(Engine):
    @property
    def _policy(self) -> Any:
        return self.core.scheduler._drafts

    def steered(self, kind: str, requests: int) -> tuple[float, list[int]]:
        """The mean step, and each step's length. The policy comes from the case before."""
        self._begin(kind, requests)
        self._time_steps(_LEARNING_STEPS[requests])
        chosen, choose = [], self._policy.choose

        def noting(*args: Any) -> int:
            chosen.append(choose(*args))
            return chosen[-1]

        with mock.patch.object(self._policy, "choose", noting):
            step_us = self._time_steps(_TIMED_STEPS)
        assert len(self.llm.step()) == requests, "not every request was in the batch"
        return step_us, chosen

    def pinned(self, requests: int) -> dict[int, list[float]]:
        """Samples of the step's time, for each length that has graphs."""
        self._begin("published", requests)
        if self._policy is None:
            return {DEFAULT: self._samples()}
        found = {}
        for length, limit in lengths.max_requests(lengths.LONGEST, DEFAULT, _MAX_NUM_SEQS).items():
            if requests <= limit:
                with mock.patch.object(self._policy, "choose", lambda *_, length=length: length):
                    found[length] = self._samples()
        return found

    def drafts_us(self, requests: int) -> list[float]:
        """The GPU's time for all drafts of a step."""
        self.fill(Case(requests))
        speculator, pairs = self.worker.model_runner.speculator, []
        propose = speculator.propose

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(2_000_000)  # Keeps the host ahead.
            start.record()
            drafts = propose(*args, **kwargs)
            end.record()
            pairs.append((start, end))
            return drafts

        self._time_steps(16)
        with mock.patch.object(speculator, "propose", timed):
            self._time_steps(64)
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in pairs]

    def _begin(self, kind: str, requests: int) -> None:
        self._keep(0)
        self.worker.accept(CHANCES[kind])
        self.fill(Case(requests))

    def _samples(self) -> list[float]:
        self._time_steps(5)
        return [self._time_steps(8) for _ in range(3)]


def measure_lengths(model: str, variant: str, names: list[str]) -> Phases:
    varied = variant == "varied"
    engine = Drafting(
        model,
        [Case(_MAX_NUM_SEQS, drafts=lengths.LONGEST if varied else DEFAULT)],
        together=False,
        acceptance=CHANCES["published"],
        speculative={DRAFT_TABLE: lengths.table_of(DEFAULT, []) if varied else None},
        max_num_seqs=_MAX_NUM_SEQS,
        enable_prefix_caching=True,
        prefill_graphs=[512],
        decode_graphs=None,
    )
    engine.shared = list(range(300, 300 + _SHARED_TOKENS))
    engine.fill(Case(1))
    torch.cuda.synchronize()
    yield None
    yield {
        "steered": {name: engine.steered(*LENGTHS[name]) for name in names if varied},
        # Last, or the policy would have learned from these steps.
        "pinned": {n: engine.pinned(n) for n in sorted({LENGTHS[name][1] for name in names})},
        "start_up": engine.worker.start_up_costs() | {"kv_tokens": engine.worker.kv_tokens()},
    }


def measure_costs(model: str, variant: str, names: list[str]) -> Phases:
    cases = [Case(COSTS[name], drafts=DEFAULT) for name in names]
    speculative = {"draft_lm_head_quantization": "fp8"} if variant == "fp8_head" else {}
    engine = Drafting(model, cases, together=True, speculative=speculative, cache_bytes=2**30)
    engine.fill(cases[0])
    torch.cuda.synchronize()
    yield None
    found = {name: engine.drafts_us(COSTS[name]) for name in names}
    if variant == "draft_nvfp4":
        assert not glmpatch.status()[variant]["declined"], glmpatch.status()[variant]
    yield found
