"""Runs a workload through the engine of `vllm bench serve`, and turns its timings into figures.

The command itself would import vLLM again for every run, and needs pandas and the model's
tokenizer. The function behind it takes our requests, and counts tokens by the server's usage.
"""

import asyncio
import contextlib
import io
import itertools
import math
import os
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from glmpatch.errors import GlmpatchError, printable
from glmpatch.evaluation.benchmark.workloads import Request, Workload
from glmpatch.evaluation.client import Client, ServerError

PERCENTILES = (50, 90, 99)
_RUN_TIMEOUT_S = 1800


def engine() -> ModuleType:
    """Import vLLM's benchmark, which takes several seconds."""
    try:
        from vllm.benchmarks import serve
    except ImportError as error:
        raise GlmpatchError(f"The benchmark needs vLLM on this machine: {error}") from error
    return serve


def measure(client: Client, workload: Workload, requests: Sequence[Request]) -> dict[str, float]:
    """Return the figures of one run. Any request that fails, fails the run."""
    # vLLM reads /metrics too, but with no key, so it finds nothing behind a proxy.
    before = client.counters()
    raw = _send(client, workload, requests)
    counted = client.counters() - before
    if raw["failed"]:
        reason = next(filter(None, raw["errors"]), "no reason was given").strip().splitlines()[-1]
        raise ServerError(
            f"{raw['failed']} of {len(requests)} requests failed: {printable(reason)}"
        )
    for request, length, gaps in zip(requests, raw["output_lens"], raw["itls"], strict=True):
        # vLLM counts 1 token when there is no usage, and takes a stream that breaks off as whole.
        if length == 1 and gaps:
            raise ServerError("A stream broke off, or the server does not report its usage.")
        if length != request.output_tokens and not workload.own:
            raise ServerError(
                f"A request got {length} of {request.output_tokens} tokens. "
                "Its stream broke off, or the server does not honour ignore_eos."
            )
    figures = figures_of(raw, workload)
    if drafts := counted["vllm:spec_decode_num_drafts_total"]:
        accepted = counted["vllm:spec_decode_num_accepted_tokens_total"]
        figures["acceptance_length"] = 1 + accepted / drafts
    if queries := counted["vllm:prefix_cache_queries_total"]:
        figures["prefix_cache_hit_rate"] = counted["vllm:prefix_cache_hits_total"] / queries
    return figures


def figures_of(raw: dict[str, Any], workload: Workload) -> dict[str, float]:
    """`raw` is vLLM's result, with one entry for each request, in seconds."""
    main = slice(workload.count)
    starts, ttfts, gaps = raw["start_times"], raw["ttfts"], raw["itls"][main]
    timings = zip(raw["latencies"][main], ttfts, raw["output_lens"], strict=False)
    seconds = {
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
        "output_tokens_per_s": raw["output_throughput"],
        "total_tokens_per_s": raw["total_token_throughput"],
        "input_tokens": raw["total_input_tokens"],
        "output_tokens": raw["total_output_tokens"],
    }


def _send(client: Client, workload: Workload, requests: Sequence[Request]) -> dict[str, Any]:
    serve = engine()
    if client.is_local:  # vLLM's client follows proxy variables, and a proxy cannot reach us.
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if exempt != "*" and "127.0.0.1,localhost,::1" not in exempt:
            os.environ["no_proxy"] = f"{exempt},127.0.0.1,localhost,::1".lstrip(",")
    serve.freeze_gc_heap()  # Collecting over all that vLLM imports would show as a stall.
    chat = bool(workload.own)
    run = serve.benchmark(
        task_type=serve.TaskType.GENERATION,
        endpoint_type="openai-chat" if chat else "openai",
        api_url=client.url + ("/v1/chat/completions" if chat else "/v1/completions"),
        base_url=client.url,
        model_id=client.model,
        model_name=client.model,
        tokenizer=None,
        input_requests=[serve.SampleRequest(r.prompt, 0, r.output_tokens) for r in requests],
        logprobs=None,
        request_rate=math.inf,
        burstiness=1.0,
        disable_tqdm=True,
        num_warmups=0,
        profile=False,
        selected_percentile_metrics=[],
        selected_percentiles=[],
        ignore_eos=not chat,
        goodput_config_dict={},
        max_concurrency=workload.concurrency,
        lora_modules=None,
        # Always set, or vLLM would send OPENAI_API_KEY to a server that it was not meant for.
        extra_headers={"Authorization": f"Bearer {client.api_key or 'none'}"},
        extra_body={"temperature": 0},
        ready_check_timeout_sec=0,
    )
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            asyncio.Runner() as runner,
        ):
            runner.get_loop().set_exception_handler(_ignore_unclosed)
            return runner.run(asyncio.wait_for(run, _RUN_TIMEOUT_S))
    except TimeoutError as error:
        raise ServerError(f"The run did not end within {_RUN_TIMEOUT_S} s.") from error


def _ignore_unclosed(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """vLLM leaves its HTTP session open when a run is interrupted, which is no news to the user."""
    if not context["message"].startswith("Unclosed"):
        loop.default_exception_handler(context)
