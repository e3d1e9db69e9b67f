"""Many simulations at once, one process for each core."""

import argparse
import functools
import itertools
import json
import logging
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from bench import recording
from bench.recording import Row
from bench.scheduler import agents
from bench.scheduler.against_stock import Comparison, compare
from bench.scheduler.simulation import BLOCK, Engine, build_config, only_patches
from bench.scheduler.workloads import Setting
from glmpatch.host.files import write_json

_Result = TypeVar("_Result")
_BATCH = 20  # loads, which share the cost of switching the patches
_METRICS = ("prefill", "latency", "wait", "excess_wait_s")


def simulate_random_loads(args: argparse.Namespace) -> int:
    """Records the summary so far after each batch, for as long as there is time."""
    seeds = range(args.first_seed, args.first_seed + args.loads)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    deadline, found = time.monotonic() + 60 * args.minutes, []
    for comparisons in _in_parallel(compare, batches):
        found += comparisons
        for each in comparisons:
            if not each.holds:
                print(f"Lost to stock: {each}")
        row = _summary(found)
        write_json(args.out / "scheduler-random.json", [row | recording.stamp()])
        if time.monotonic() > deadline:
            break
    print(json.dumps(row, indent=2))
    return int(bool(row["failed_seeds"]))


def _summary(comparisons: Sequence[Comparison]) -> Row:
    row: Row = {
        "case": "scheduler/random",
        "first_seed": comparisons[0].seed,
        "count": len(comparisons),
        "with_preemption": sum(each.preemptions > 0 for each in comparisons),
        "as_stock": sum((each.prefill, each.latency) == (1, 1) for each in comparisons),
        "failed_seeds": [each.seed for each in comparisons if not each.holds],
    }
    for metric in _METRICS:
        values = {each.seed: getattr(each, metric) for each in comparisons}
        worst = max(values, key=values.__getitem__)
        row[metric] = {
            "best": min(values.values()),
            "mean": statistics.fmean(values.values()),
            "worst": values[worst],
            "worst_seed": worst,
        }
    return row


def simulate_agents(args: argparse.Namespace) -> int:
    """Records a row for each agent load under each setting."""
    runs = list(itertools.product(agents.CACHE_TOKENS, agents.matching(args.only)))
    rows = [row | recording.stamp() for row in _in_parallel(_agents_row, runs)]
    ranked = sorted(rows, key=lambda row: (row["within_limits"], -row["latency_mean_ms"]))
    best = {(row["case"], row["setting"].partition("-")[0]): row for row in ranked}
    print("Simulated, on a model of one rank on an H200. The best of each variant:")
    print(*(json.dumps(best[variant]) for variant in sorted(best)), sep="\n")
    write_json(args.out / "scheduler-agents-simulated.json", rows)
    return 0


def _agents_row(run: tuple[str, Setting]) -> Row:
    load, setting = run
    with only_patches(setting.patches):
        outcomes = Engine(setting, agents.CACHE_TOKENS[load] // BLOCK).serve(_agent_calls())
    scores = agents.score(_agent_calls(), outcomes)
    return {"case": f"scheduler/{load}", "setting": agents.name(setting), **scores}


_agent_calls = functools.cache(agents.load)


def _in_parallel(function: Callable[[Any], _Result], inputs: Sequence[Any]) -> Iterator[_Result]:
    build_config(Setting(drafts=1))  # vLLM inspects the model once, before the processes fork
    cores, quiet = len(os.sched_getaffinity(0)), (logging.WARNING,)  # it warns of every config
    with multiprocessing.get_context("fork").Pool(cores, logging.disable, quiet) as pool:
        yield from pool.imap(function, inputs)
