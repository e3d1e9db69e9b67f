"""Runs the settings' loads against real servers on one GPU."""

import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import requests

from bench.scheduler import workloads
from bench.scheduler.workloads import Setting, Trace
from glmpatch.errors import GlmpatchError, printable
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.serving.process import running_server

_TIMEOUT_S = 300
_ENCODING_S = 0.5  # the time that the threads get to start before the load does
_TOKEN_BYTES = 53_941  # of cache, over 78 layers


class Server:
    """It imports at once, in the background, but takes the GPU only when told to."""

    def __init__(self, model: Path, setting: Setting, args: Sequence[str], log: Path) -> None:
        """`args` are all of vLLM's arguments that differ from the launcher's defaults."""
        self._log, self._cancel, self._stack = log, threading.Event(), ExitStack()
        self._setting = setting
        self._gpu_is_free = log.with_suffix(".go")
        path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
        environment = server_env(setting) | {
            "BENCH_GPU_IS_FREE": str(self._gpu_is_free),
            "GLMPATCH_DOCTOR": "off",  # it would find the GPU full
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
        }
        args = ["--worker-cls=bench.scheduler.worker.BenchmarkWorker", *args]
        server = running_server(
            str(model), args=args, env=environment, log_path=log, cancel=self._cancel
        )
        thread = self._stack.enter_context(ThreadPoolExecutor(1))
        self.started = thread.submit(self._stack.enter_context, server)

    def take_gpu(self) -> None:
        self._gpu_is_free.touch()

    def serve(self, traces: Sequence[Trace]) -> None:
        send(self.started.result().url, traces)

    def check_patches(self) -> None:
        for receipt in self.started.result().receipts():
            for name in (patch.name for patch in SCHEDULER_PATCHES):
                state = receipt["patches"][name]
                active = state["state"] == "applied" and not state["declined"]
                if active != (name in self._setting.patches):
                    raise GlmpatchError(
                        f"{self._setting.name} had {name} as {state}. See {self._log}."
                    )

    def stop(self) -> None:
        self._cancel.set()
        self.started.exception()
        self._stack.close()


def server_env(setting: Setting) -> dict[str, str]:
    """Only the scheduler differs between the sides: the kernel patches are the same on both."""
    return workloads.switches(setting.patches, os.environ.get("GLMPATCH_DISABLE", "").split())


def server_args(setting: Setting, overrides: Mapping[str, object] | None = None) -> list[str]:
    speculation, acceptance = None, workloads.ACCEPTANCE[setting.acceptance]
    if setting.drafts:
        speculation = {
            "method": "mtp",
            "num_speculative_tokens": setting.drafts,
            "moe_backend": "triton",
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_rates": acceptance[: setting.drafts],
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
        "max-model-len": 8192 if setting.drafts else workloads.MAX_MODEL_LEN,
        # The same on any card. Two servers with drafts fit on an H200.
        "kv-cache-memory-bytes": _TOKEN_BYTES
        * (30_000 if setting.drafts else workloads.CACHE_TOKENS),
        "gpu-memory-utilization": 0.1,
        "max-num-seqs": workloads.MAX_REQUESTS,
        "max-num-batched-tokens": 1024 if setting.drafts else setting.chunk,
        "long-prefill-token-threshold": setting.threshold,
        # Without it, a short prompt holds up every stream for 130 ms or more, on either side.
        "attention-config": json.dumps({"sparse_mla_force_mqa": True}),
        "speculative-config": json.dumps(speculation),
        "compilation-config": json.dumps(graphs),
        **(overrides or {}),
    }
    flags = ["--long-prefill-token-threshold-adaptive"] * setting.adaptive
    return [f"--{name}={value}" for name, value in options.items()] + flags


def send(url: str, traces: Sequence[Trace]) -> None:
    """Streams each request from its arrival, and fills in its times."""
    bodies = [request_body(trace.prompt(), trace.output_tokens) for trace in traces]
    start = time.perf_counter() + _ENCODING_S
    with ThreadPoolExecutor(len(traces)) as pool:
        list(pool.map(lambda trace, body: stream(url, trace, body, start), traces, bodies))


def request_body(prompt: list[int], output_tokens: int) -> str:
    body = {"model": "rank", "prompt": prompt, "max_tokens": output_tokens, "temperature": 0}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(body | streaming | {"ignore_eos": True})


def stream(url: str, trace: Trace, body: str, start: float) -> dict[str, Any]:
    """Sends the request at its arrival after `start`, fills in its times, and returns its usage."""
    time.sleep(max(start + trace.arrival - time.perf_counter(), 0))
    usage: dict[str, Any] = {}
    line = b""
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
                    usage = event.get("usage") or usage
        except requests.RequestException as error:
            raise GlmpatchError(f"A request failed: {error}") from error
    if (tokens := usage.get("completion_tokens", 0)) != trace.output_tokens:
        raise GlmpatchError(
            f"A request got {tokens} of {trace.output_tokens} tokens. "
            f"Its answer ends: {printable(line.decode(errors='replace'))}"
        )
    return usage
