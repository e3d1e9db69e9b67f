"""What "never loses to stock" means, and its test on random loads."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bench.scheduler.random_loads import Load, random_load
from bench.scheduler.simulation import BLOCK, Engine, only_patches
from bench.scheduler.workloads import Call, Outcome

# Fixed before any run.
MAX_PREFILL = 1.03
MAX_LATENCY = 1.03
WAIT_FACTOR = 2
WAIT_CONSTANT_S = 2.0  # about the two steps of 8,192 tokens that are in flight


class Comparison(NamedTuple):
    """Ours over stock's, on one load."""

    seed: int
    prefill: float  # tokens computed for prompts
    latency: float  # mean seconds from arrival to the last token
    wait: float  # mean seconds to the first token
    excess_wait_s: float  # the most by which a first token came later than twice stock's wait
    preemptions: int  # stock's

    @property
    def holds(self) -> bool:
        return (
            self.prefill <= MAX_PREFILL
            and self.latency <= MAX_LATENCY
            and self.excess_wait_s <= WAIT_CONSTANT_S
        )


def compare(seeds: Sequence[int], patches: Sequence[str] = ("short_first",)) -> list[Comparison]:
    """Both get every request at the same time: a turn follows stock's answer to the last."""
    loads = [random_load(seed) for seed in seeds]
    with only_patches(()):
        stock = [serve(load, load.calls) for load in loads]
    comparisons = []
    with only_patches(patches):
        for seed, load, (theirs, preemptions) in zip(seeds, loads, stock, strict=True):
            calls = [
                replace(call, delay=outcome.arrival, after=None)
                for call, outcome in zip(load.calls, theirs, strict=True)
            ]
            ours, _ = serve(load, calls)
            comparisons.append(Comparison(seed, *ratios(ours, theirs), preemptions))
    return comparisons


def serve(load: Load, calls: Sequence[Call]) -> tuple[list[Outcome], int]:
    """Also counts the preemptions."""
    blocks = load.cache_tokens // BLOCK + 2
    engine = Engine(
        load.setting, blocks, jitter=0, max_num_seqs=load.max_num_seqs, policy=load.policy
    )
    return engine.serve(calls), engine.preemptions


def ratios(ours: Sequence[Outcome], stock: Sequence[Outcome]) -> tuple[float, float, float, float]:
    """The metrics of a `Comparison`."""
    pairs = list(zip(ours, stock, strict=True))
    # It is no waste to answer a client who gave up on stock.
    counted = [(a, b) for a, b in pairs if a.first_token is None or b.first_token is not None]
    return (
        sum(a.prefill_tokens for a, _ in counted) / sum(b.prefill_tokens for _, b in counted),
        statistics.fmean(a.latency for a in ours) / statistics.fmean(b.latency for b in stock),
        statistics.fmean(a.wait for a in ours) / statistics.fmean(b.wait for b in stock),
        max(a.wait - WAIT_FACTOR * b.wait for a, b in pairs),
    )
