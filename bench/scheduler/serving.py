"""Runs a setting's loads against a real server on one GPU."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

from bench.scheduler import workloads
from bench.scheduler.workloads import Setting, Trace
from glmpatch.errors import GlmpatchError, printable
from glmpatch.patches.scheduler_records import SCHEDULER_PATCHES
from glmpatch.serving.process import running_server

_TIMEOUT_S = 300
_ENCODING_S = 0.5  # the time that the threads get to start before the load does


def measure(
    model: Path, setting: Setting, extra_args: Sequence[str], log: Path
) -> dict[str, dict[str, float]]:
    """The scores of each load."""
    loads = workloads.loads(setting)
    if setting == workloads.LARGEST:  # a rival only for the lone prompt
        del loads["mixed"]
    args = [*server_args(setting), *extra_args]
    with running_server(str(model), args=args, env=server_env(setting), log_path=log) as server:
        for traces in loads.values():
            send(server.url, traces)
        states = [receipt["patches"] for receipt in server.receipts()]
    for name in (patch.name for patch in SCHEDULER_PATCHES):
        for state in (each[name] for each in states):
            if (state["state"] == "applied" and not state["declined"]) != (name in setting.patches):
                raise GlmpatchError(f"{setting.name} ran with {name} as {state}. See {log}.")
    return {name: workloads.score(traces) for name, traces in loads.items() if name != "warm-up"}


def server_env(setting: Setting) -> dict[str, str]:
    """Only the scheduler differs between the sides: the kernel patches are the same on both."""
    return {
        "GLMPATCH_ENABLE": ",".join(setting.patches),
        "GLMPATCH_ITL_MS": f"{workloads.TARGET_S * 1e3:g}",
    }


def server_args(setting: Setting) -> list[str]:
    speculation = None
    if setting.drafts:
        speculation = {
            "method": "mtp",
            "num_speculative_tokens": setting.drafts,
            "moe_backend": "triton",
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_rates": workloads.ACCEPTANCE[setting.acceptance][
                : setting.drafts
            ],
        }
    graphs = {
        "prefill_cudagraph_capture_token_sizes": [256, 1024] if setting.drafts else setting.graphs,
        "decode_cudagraph_capture_request_sizes": workloads.REQUEST_GRAPHS,
    }
    options = {
        "served-model-name": "rank",
        "tensor-parallel-size": 1,
        # As at TP=8, the worker has its own process, so launching never delays a completion.
        "distributed-executor-backend": "mp",
        "max-model-len": workloads.MAX_MODEL_LEN,
        "max-num-seqs": workloads.MAX_REQUESTS,
        "max-num-batched-tokens": 1024 if setting.drafts else setting.chunk,
        "long-prefill-token-threshold": setting.threshold,
        "prefill-schedule-interval": setting.interval,
        "speculative-config": json.dumps(speculation),
        "compilation-config": json.dumps(graphs),
    }
    return [f"--{name}={value}" for name, value in options.items()]


def send(url: str, traces: Sequence[Trace]) -> None:
    """Streams each request from its arrival, and fills in its times."""
    common = {
        "model": "rank",
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    bodies = [
        json.dumps(common | {"prompt": trace.prompt(), "max_tokens": trace.output_tokens})
        for trace in traces
    ]
    start = time.perf_counter() + _ENCODING_S
    with ThreadPoolExecutor(len(traces)) as pool:
        list(pool.map(lambda trace, body: _stream(url, trace, body, start), traces, bodies))


def _stream(url: str, trace: Trace, body: str, start: float) -> None:
    time.sleep(max(start + trace.arrival - time.perf_counter(), 0))
    tokens, line = 0, b""
    with requests.Session() as session:
        session.trust_env = False
        session.headers["Content-Type"] = "application/json"
        try:
            answer = session.post(f"{url}/v1/completions", body, stream=True, timeout=_TIMEOUT_S)
            for line in filter(None, answer.iter_lines(chunk_size=None)):
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if event.get("choices"):
                        trace.times.append(time.perf_counter() - start)
                    tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        except requests.RequestException as error:
            raise GlmpatchError(f"A request failed: {error}") from error
    if tokens != trace.output_tokens:
        raise GlmpatchError(
            f"A request got {tokens} of {trace.output_tokens} tokens. "
            f"Its answer ends: {printable(line.decode(errors='replace'))}"
        )
