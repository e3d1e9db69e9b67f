"""Coding agents at work: the load, its limits, and the stock settings that it is tried with."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from bench.scheduler.workloads import LARGEST_CHUNK, Call, Outcome, Setting, fresh_tokens
from glmpatch.errors import GlmpatchError

# The load and its limits were fixed before any run. A request meets the limits or not as a whole.
_FIRST_TOKEN_LIMIT_S = 1.0
_LIMIT_PER_NEW_TOKEN_S = 0.25e-3  # on top of that: 2.5 times what an H200 takes to prefill it
_OUTPUT_TOKEN_LIMIT_S = 0.1  # the mean, after the first

CACHE_TOKENS = {"agents": 960_000, "agents_tight": 320_000}
"""By load. The first holds every conversation, and the second about half of them."""
_DRAFTS = 3
_SYSTEM_TOKENS = 12_000
_TASKS = 10
_TASKS_START_WITHIN_S = 80
_TEAM = 3  # agents on every third task

_CHUNKS = (512, 768, 960, 2048, LARGEST_CHUNK)
STOCK = [
    Setting(
        chunk=chunk, threshold=int(chunk * share), adaptive=adaptive, window=window, drafts=_DRAFTS
    )
    for chunk in _CHUNKS
    for share in (0, 3 / 4, 1 / 2, 1 / 3, 1 / 4, 1 / 8)
    for adaptive in (False, True)[: 1 + bool(share)]
    for window in (0, 32)
]
OURS = [replace(each, patches=("short_first",)) for each in STOCK if not each.threshold]
MEASURED = [
    Setting(("short_first",), chunk=960, window=32, drafts=_DRAFTS),
    Setting(chunk=960, window=32, drafts=_DRAFTS),
    Setting(chunk=LARGEST_CHUNK, threshold=6144, drafts=_DRAFTS),
]
"""What a GPU run compares. In simulation: our best, and stock's by latency and by the limits."""


def name(setting: Setting) -> str:
    variant = "-".join(setting.patches) or "stock"
    threshold = f"{setting.threshold}{'-adaptive' * setting.adaptive}"
    return f"{variant}-chunk{setting.chunk}-threshold{threshold}-window{setting.window}"


def matching(globs: Sequence[str]) -> list[Setting]:
    known = [*OURS, *STOCK]
    if found := [each for each in known if any(fnmatchcase(name(each), glob) for glob in globs)]:
        return found
    raise GlmpatchError(f"--only matches no setting. One of them is {name(known[0])}.")


def load(seed: int = 0) -> list[Call]:
    """Every prompt begins with the same system prompt and tools, which the first call caches.

    A task opens with 16K to 64K tokens of files. Each agent on it takes 6 to 10 turns, and runs a
    tool for 2 s on average between them. The tool's output has a median of 600 tokens.
    """
    rng = random.Random(seed)
    system = fresh_tokens(rng, _SYSTEM_TOKENS)
    calls = [Call(system, 1, 0)]
    for task in range(_TASKS):
        start = rng.uniform(0, _TASKS_START_WITHIN_S)
        files = system + fresh_tokens(rng, rng.randint(16_384, 65_536))
        for agent in range(1 if task % 3 else _TEAM):
            prompt = files + fresh_tokens(rng, rng.randint(100, 500))
            calls.append(Call(prompt, rng.randint(40, 200), start + agent / 10, after=0))
            for _ in range(rng.randint(5, 9)):
                # The answer comes back through the chat template, so it is prefilled again.
                tool = min(600 * rng.lognormvariate(0, 1), 12_000)
                prompt = prompt + fresh_tokens(rng, calls[-1].output_tokens + tool)
                pause = rng.expovariate(1 / 2)
                calls.append(Call(prompt, rng.randint(40, 200), pause, after=len(calls) - 1))
    return calls


def score(calls: Sequence[Call], outcomes: Sequence[Outcome], pace: float = 1) -> dict[str, float]:
    """`pace` scales the limits, for a model with that share of the layers."""
    late, slow = [], []
    openings: list[Outcome] = []
    turns: list[Outcome] = []
    for call, outcome in zip(calls, outcomes, strict=True):
        if call.after is None:
            continue
        new_tokens = len(call.prompt) - len(calls[call.after].prompt)
        limit = _FIRST_TOKEN_LIMIT_S + _LIMIT_PER_NEW_TOKEN_S * new_tokens
        late.append(outcome.wait > pace * limit)
        streaming = outcome.latency - outcome.wait
        slow.append(streaming > pace * _OUTPUT_TOKEN_LIMIT_S * (call.output_tokens - 1))
        (turns if call.after else openings).append(outcome)
    waits = [turn.wait for turn in turns]
    return {
        "requests": len(late),
        "within_limits": len(late) - sum(map(max, late, slow)),
        "late": sum(late),
        "slow": sum(slow),
        "turn_ttft_mean_ms": 1e3 * statistics.fmean(waits),
        "turn_ttft_p95_ms": 1e3 * float(np.percentile(waits, 95)),
        "opening_ttft_mean_ms": 1e3 * statistics.fmean(each.wait for each in openings),
        "latency_mean_ms": 1e3 * statistics.fmean(each.latency for each in openings + turns),
        "prefill_tokens": sum(outcome.prefill_tokens for outcome in outcomes),
        "seconds": max(outcome.end for outcome in outcomes),
    }
