"""Runs a workload, and turns its timings into metrics."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from glmpatch.evaluation.benchmark import streams
from glmpatch.evaluation.benchmark.streams import Request, Stream
from glmpatch.evaluation.benchmark.workloads import Workload
from glmpatch.evaluation.client import Client

Metrics = dict[str, float]
PERCENTILES = (50, 90, 99)
_Result = TypeVar("_Result")


def alternate(runs: Sequence[Callable[[], _Result]], repeat: int) -> list[_Result]:
    """One run of each variant: A B in even repeats and B A in odd ones, so that drift cancels."""
    order = -1 if repeat % 2 else 1
    return [run() for run in runs[::order]][::order]


def measure(client: Client, workload: Workload, requests: Sequence[Request]) -> Metrics:
    before = client.counters()
    answers = streams.send(client, requests, workload.users)
    return timed(answers, workload.long_prefills) | counted(client.counters() - before)


def counted(counters: Counter[str]) -> Metrics:
    """From what vLLM's counters gained in a run. Other servers have none."""
    metrics = {}
    if drafts := counters["vllm:spec_decode_num_drafts_total"]:
        accepted = counters["vllm:spec_decode_num_accepted_tokens_total"]
        metrics["acceptance_length"] = 1 + accepted / drafts
    if queries := counters["vllm:prefix_cache_queries_total"]:
        metrics["prefix_cache_hit_rate"] = counters["vllm:prefix_cache_hits_total"] / queries
    return metrics


def timed(answers: Sequence[Stream], long_prefills: int = 0) -> Metrics:
    """The last `long_prefills` answers are to long prompts, and follow one that is not timed."""
    split = len(answers) - long_prefills
    decoding, long = answers[: split - bool(long_prefills)], answers[split:]
    gaps = [gap for each in decoding for gap in itertools.pairwise(each.chunks)]
    if long:  # Stalls are too few to move a percentile of all gaps, so keep those that can be one.
        gaps = [(a, b) for a, b in gaps if any(a < w.chunks[0] and w.sent < b for w in long)]
    seconds = {
        "latency": [each.latency_s for each in answers],
        "ttft": [each.chunks[0] - each.sent for each in long or answers],
        "tpot": [
            (each.chunks[-1] - each.chunks[0]) / (each.output_tokens - 1)
            for each in decoding
            if each.output_tokens > 1
        ],
        "itl": [end - begin for begin, end in gaps],
    }
    metrics = {
        f"{name}_p{percentile}_ms": 1000 * float(np.percentile(values, percentile))
        for name, values in seconds.items()
        for percentile in PERCENTILES
        if values
    }
    duration_s = max(each.chunks[-1] for each in answers) - min(each.sent for each in answers)
    read = sum(each.input_tokens for each in answers)
    written = sum(each.output_tokens for each in answers)
    return metrics | {
        "latency_mean_ms": 1000 * float(np.mean(seconds["latency"])),
        "output_tokens_per_s": written / duration_s,
        "total_tokens_per_s": (read + written) / duration_s,
        "input_tokens": read,
        "output_tokens": written,
    }
