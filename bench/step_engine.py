"""One variant of `bench.step`: an engine that steps in this process."""

import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams

import glmpatch
from bench import ceilings, rank
from bench.engines import Phases
from bench.step import CASES, Case
from glmpatch.checkpoint import files
from glmpatch.envs import Env
from glmpatch.ops.testbed.one_rank import IN_PROCESS

_SAMPLES, _STEPS = 5, 12


def arguments(model: str, cases: Sequence[Case], together: bool, **options: Any) -> dict[str, Any]:
    """For `LLM`. `options` are those of `rank.engine_args`."""
    context = max(case.context for case in cases) + 4096
    cached = max(context + 1024, *(case.requests * (case.context + 1024) for case in cases))
    defaults: dict[str, Any] = {
        "cache_tokens": cached if together else None,
        "max_num_batched_tokens": 2048 if together else 8192,
        "max_model_len": context,
        "max_num_seqs": 32,
        "enable_prefix_caching": False,
        "worker_cls": rank.WORKER,
        "drafts": cases[0].drafts,
        "decode_graphs": sorted({case.requests for case in cases}),
        "prefill_graphs": [case.context for case in cases if case.prefill] or [16],
    }
    config = files.read_json(Path(model, files.CONFIG))
    return rank.engine_args(config, **IN_PROCESS, **defaults | options)


class Engine:
    def __init__(self, model: str, cases: Sequence[Case], together: bool, **options: Any) -> None:
        self.llm = LLM(model, **arguments(model, cases, together, **options)).llm_engine
        self.core = self.llm.engine_core.engine_core
        self.worker = self.core.model_executor.driver_worker.worker
        self.shared: list[int] = []  # what every prompt begins with
        self._random = random.Random(0)
        self._running: list[str] = []
        self._context = 0

    def fill(self, case: Case) -> None:
        """Bring the case's requests to where they decode."""
        self._keep(case.requests if case.context == self._context else 0)
        self._context = case.context
        waiting = {
            self._submit(case.context, 4000) for _ in range(case.requests - len(self._running))
        }
        self._running += sorted(waiting)
        while waiting:
            waiting -= {output.request_id for output in self.llm.step()}

    def time_us(self, case: Case) -> list[float]:
        if case.prefill:
            self._keep(0)
            return [self._time_prefill(case) for _ in range(4)][1:]
        self.fill(case)
        # Two steps are in flight, so single steps say little. The first sample is a warm-up.
        samples = [self._time_steps() for _ in range(1 + _SAMPLES)][1:]
        assert len(self.llm.step()) == case.requests, "not every request was in the batch"
        return samples

    def _time_steps(self, steps: int = _STEPS) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self.llm.step()
        return (time.perf_counter() - start) * 1e6 / steps

    def _time_prefill(self, case: Case) -> float:
        self._submit(case.context, 1)
        start = time.perf_counter()
        while self.llm.has_unfinished_requests():
            self.llm.step()
        return (time.perf_counter() - start) * 1e6

    def _submit(self, context: int, new_tokens: int) -> str:
        name = f"r{self._random.getrandbits(48)}"
        own = self._random.choices(range(300, 19000), k=context - len(self.shared))
        prompt = {"prompt_token_ids": self.shared + own}
        params = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        self.llm.add_request(name, prompt, params)
        return name

    def _keep(self, requests: int) -> None:
        self.llm.abort_request(self._running[requests:])
        del self._running[requests:]


def measure(model: str, names: Sequence[str], together: bool) -> Phases:
    engine = Engine(model, [CASES[name] for name in names], together)
    engine.fill(CASES[names[0]])
    torch.cuda.synchronize()
    yield None
    samples = {name: engine.time_us(CASES[name]) for name in names}
    patches = {name: each for name, each in glmpatch.status().items() if each["state"] != "off"}
    launched = sorted(name for name, each in patches.items() if each["launches"])
    if Env.read().patching:
        assert launched, f"no patch launched a kernel: {patches}"
    else:
        assert not patches, f"stock has the patches {list(patches)}"
    yield {
        "samples_us": samples,
        "kv_tokens": engine.worker.kv_tokens(),
        "patches": launched,
        "bytes_per_us": ceilings.bytes_per_us(),
    }
