"""Many simulations at once, one process for each core."""

import functools
import logging
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from bench.recording import Row
from bench.scheduler import agents
from bench.scheduler.against_stock import Comparison, compare
from bench.scheduler.simulation import BLOCK, Engine, build_config, only_patches
from bench.scheduler.workloads import Setting

_Result = TypeVar("_Result")
_BATCH = 20  # loads, which share the cost of switching the patches
_FIGURES = ("prefill", "latency", "wait", "excess_wait_s")


def random_loads(seeds: range, seconds: float) -> Iterator[Row]:
    """The summary so far after each batch, from the first seed on, for as long as there is time."""
    deadline, found = time.monotonic() + seconds, []
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    for comparisons in _in_parallel(compare, batches):
        found += comparisons
        for each in comparisons:
            if not each.holds:
                print(f"Lost to stock: {each}", flush=True)
        yield _summary(found)
        if time.monotonic() > deadline:
            break


def _summary(comparisons: Sequence[Comparison]) -> Row:
    row: Row = {
        "case": "scheduler/random",
        "first_seed": comparisons[0].seed,
        "count": len(comparisons),
        "with_preemption": sum(each.preemptions > 0 for each in comparisons),
        "as_stock": sum((each.prefill, each.latency) == (1, 1) for each in comparisons),
        "failed_seeds": [each.seed for each in comparisons if not each.holds],
    }
    for figure in _FIGURES:
        values = {each.seed: getattr(each, figure) for each in comparisons}
        worst = max(values, key=values.__getitem__)
        row[figure] = {
            "best": min(values.values()),
            "mean": statistics.fmean(values.values()),
            "worst": values[worst],
            "worst_seed": worst,
        }
    return row


def agent_settings(settings: Sequence[Setting]) -> list[Row]:
    """A row for each agent load under each setting."""
    runs = [(load, setting) for load in agents.CACHE_TOKENS for setting in settings]
    return list(_in_parallel(simulate_agents, runs))


def simulate_agents(run: tuple[str, Setting]) -> Row:
    load, setting = run
    with only_patches(setting.patches):
        outcomes = Engine(setting, agents.CACHE_TOKENS[load] // BLOCK).serve(_agent_calls())
    scores = agents.score(_agent_calls(), outcomes)
    return {"case": f"scheduler/{load}", "setting": agents.name(setting), **scores}


def best_of_each_side(rows: Sequence[Row]) -> list[Row]:
    ranked = sorted(rows, key=agents.rank)
    best = {(row["case"], row["setting"].partition("-")[0]): row for row in ranked}
    return [best[side] for side in sorted(best)]


_agent_calls = functools.cache(agents.load)


def _in_parallel(function: Callable[[Any], _Result], inputs: Sequence[Any]) -> Iterator[_Result]:
    build_config(Setting(drafts=1))  # vLLM inspects the model once, before the processes fork
    cores, quiet = len(os.sched_getaffinity(0)), (logging.WARNING,)  # it warns of every config
    with multiprocessing.get_context("fork").Pool(cores, logging.disable, quiet) as pool:
        yield from pool.imap(function, inputs)
