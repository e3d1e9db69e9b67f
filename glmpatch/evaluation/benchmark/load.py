"""Runs a workload, and turns its timings into figures."""

import importlib
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from glmpatch.evaluation.benchmark import streams
from glmpatch.evaluation.benchmark.workloads import Request, Workload
from glmpatch.evaluation.client import Client, ServerError

PERCENTILES = (50, 90, 99)
_RUN_TIMEOUT_S = 1800


def engine() -> ModuleType:
    """vLLM's own benchmark, whose detailed results `figures_of` reads as well as ours."""
    return importlib.import_module("vllm.benchmarks.serve")


def measure(client: Client, workload: Workload, requests: Sequence[Request]) -> dict[str, float]:
    """Return the figures of one run. Any request that fails, fails the run."""
    before = client.counters()
    answers = streams.send(client, requests, workload.concurrency, _RUN_TIMEOUT_S)
    counted = client.counters() - before
    if errors := [each.error for each in answers if each.error]:
        raise ServerError(f"{len(errors)} of {len(requests)} requests failed: {errors[0]}")
    figures = figures_of(_timings(answers), workload)
    if drafts := counted["vllm:spec_decode_num_drafts_total"]:
        accepted = counted["vllm:spec_decode_num_accepted_tokens_total"]
        figures["acceptance_length"] = 1 + accepted / drafts
    if queries := counted["vllm:prefix_cache_queries_total"]:
        figures["prefix_cache_hit_rate"] = counted["vllm:prefix_cache_hits_total"] / queries
    return figures


def figures_of(raw: dict[str, Any], workload: Workload) -> dict[str, float]:
    """`raw` has the keys of vLLM's result, with one entry for each request, in seconds."""
    main = slice(workload.count if workload.long_prefills else None)
    starts, ttfts, gaps = raw["start_times"], raw["ttfts"], raw["itls"][main]
    timings = zip(raw["latencies"][main], ttfts, raw["output_lens"], strict=False)
    seconds = {
        "latency": raw["latencies"],
        "ttft": ttfts,
        "tpot": [(whole - first) / (tokens - 1) for whole, first, tokens in timings if tokens > 1],
        "itl": list(itertools.chain.from_iterable(gaps)),
    }
    if workload.long_prefills:
        # Stalls are too few to move a percentile of all gaps, so keep the gaps that can be one.
        long = slice(-workload.long_prefills, None)
        waits = [(start, start + t) for start, t in zip(starts[long], ttfts[long], strict=True)]
        seconds["ttft"] = ttfts[long]
        seconds["itl"] = [
            end - begin
            for start, first, stream in zip(starts, ttfts, gaps, strict=False)
            for begin, end in itertools.pairwise(itertools.accumulate([start + first, *stream]))
            if any(begin < done and sent < end for sent, done in waits)
        ]
    figures = {
        f"{name}_p{percentile}_ms": 1000 * float(np.percentile(values, percentile))
        for name, values in seconds.items()
        for percentile in PERCENTILES
        if values
    }
    return figures | {
        "latency_mean_ms": 1000 * float(np.mean(raw["latencies"])),
        "output_tokens_per_s": raw["output_throughput"],
        "total_tokens_per_s": raw["total_token_throughput"],
        "input_tokens": raw["total_input_tokens"],
        "output_tokens": raw["total_output_tokens"],
    }


def _timings(answers: Sequence[streams.Stream]) -> dict[str, Any]:
    seconds = max(each.chunks[-1] for each in answers) - min(each.sent for each in answers)
    read = sum(each.input_tokens for each in answers)
    written = sum(each.output_tokens for each in answers)
    return {
        "start_times": [each.sent for each in answers],
        "ttfts": [each.chunks[0] - each.sent for each in answers],
        "itls": [np.diff(each.chunks).tolist() for each in answers],
        "latencies": [each.chunks[-1] - each.sent for each in answers],
        "output_lens": [each.output_tokens for each in answers],
        "output_throughput": written / seconds,
        "total_token_throughput": (read + written) / seconds,
        "total_input_tokens": read,
        "total_output_tokens": written,
    }
