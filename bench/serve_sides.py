"""Starts the sides of a comparison through the launcher, on `rank`, and lets them take turns."""

import argparse
import json
import os
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from bench import recording
from bench.scheduler.workloads import ACCEPTANCE
from glmpatch.checkpoint import configs, generated, tokenizer
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.client import Client
from glmpatch.host.files import make_writable
from glmpatch.host.gpus import HOPPER, visible_gpus
from glmpatch.serving.at_work import AtWork, at_work
from glmpatch.serving.process import running_server
from glmpatch.serving.supervisor import exit_on_signals

OURS = "glmpatch"
DRAFTS = 3
SHARED_TOKENS = 32_768
# Enough for every case, and little enough that two servers may fit on a GPU.
_CONTEXT, _CACHE_TOKENS, _REQUESTS = 40_960, 57_344, 64
TOKEN_BYTES = 79 * 656 + 22 * 132  # the larger cache format, with the draft layer
_SPARE_BYTES = 2**30
_TIMEOUT_S = 120
_WORDS = tokenizer.word_ids(configs.model_config("rank")["vocab_size"])
_BEGAN = time.monotonic()

Figures = dict[str, float]
"""Of one turn. `us` is the result; the others show that the load was what it should be."""


@dataclass(frozen=True)
class Side:
    name: str
    environment: Mapping[str, str]
    args: Sequence[str] = ()
    once: bool = False  # A second rival takes one turn.


def ours() -> Side:
    """The launcher's defaults, or what the environment makes of them, with fixed drafts."""
    disabled = f"{os.environ.get('GLMPATCH_DISABLE', '')} draft_length"
    return Side(OURS, {"GLMPATCH": "on", "GLMPATCH_DISABLE": disabled})


def server_args(worker: str, graphs: Mapping[str, Any], *, hopper: bool) -> list[str]:
    """What every side adds to the launcher's defaults."""
    speculation = {
        "num_speculative_tokens": DRAFTS,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": ACCEPTANCE["published"][:DRAFTS],
    }
    if hopper:
        speculation["moe_backend"] = "triton"  # for the draft's BF16 experts; needs no downloads
    options = {
        "tensor-parallel-size": 1,
        "distributed-executor-backend": "mp",  # As at TP=8, the worker has its own process.
        "worker-cls": f"bench.serve_worker.{worker}",
        "max-model-len": _CONTEXT,
        "max-num-seqs": _REQUESTS,
        "kv-cache-memory-bytes": _CACHE_TOKENS * TOKEN_BYTES,
        "gpu-memory-utilization": 0.1,  # With a fixed cache, only what must be free at the start.
        "speculative-config": json.dumps(speculation),
        "compilation-config": json.dumps(graphs),
    }
    return [f"--{name}={value}" for name, value in options.items()]


def prompt(seed: str, length: int) -> list[int]:
    return random.Random(seed).choices(_WORDS, k=length)


def say(text: str) -> None:
    print(f"[{time.monotonic() - _BEGAN:4.0f} s] {text}", flush=True)


class Server:
    """One side. It imports at once, in the background, but takes the GPU only when told to."""

    def __init__(self, side: Side, model: Path, args: Sequence[str], log: Path) -> None:
        self.name, self.once = side.name, side.once
        self._gpu_is_free = model.with_name(f"{side.name}.go")
        self._cancel, self._stack = threading.Event(), ExitStack()
        path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        environment = {
            "BENCH_GPU_IS_FREE": str(self._gpu_is_free),
            "GLMPATCH_DOCTOR": "off",  # It would find the GPU full.
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
        }
        server = running_server(
            str(model),
            args=[*args, *side.args],
            env=environment | dict(side.environment),
            log_path=log,
            cancel=self._cancel,
        )
        thread = self._stack.enter_context(ThreadPoolExecutor(1))
        self._started = thread.submit(self._stack.enter_context, server)

    def take_gpu(self) -> None:
        self._gpu_is_free.touch()

    @cached_property
    def client(self) -> Client:
        """Waits until the server is ready."""
        return Client(self._started.result().url, timeout_s=_TIMEOUT_S)

    def at_work(self) -> AtWork:
        return at_work(self._started.result().receipts())

    def call_worker(self, method: str) -> Any:
        return self.client.json("/collective_rpc", {"method": method})["results"][0]

    def complete(self, tokens: Sequence[int], new_tokens: int) -> float:
        """Stream one answer, and return the microseconds to its end."""
        body = {
            "prompt": tokens,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        client, start = self.client, time.perf_counter()
        stream = client.request("/v1/completions", body)
        elapsed_us = (time.perf_counter() - start) * 1e6
        # Only the last event is read: parsing all would delay the other users' threads.
        last = stream.rpartition(b"data: {")[2].partition(b"\n")[0]
        usage = (json.loads(b"{" + last).get("usage") if b'"usage"' in last else None) or {}
        if usage.get("completion_tokens") != new_tokens:
            raise GlmpatchError(
                f"{self.name} did not send {new_tokens} tokens. Its answer ends: {stream[-300:]!r}"
            )
        return elapsed_us

    def stop(self) -> None:
        self._cancel.set()
        self._started.exception()
        self._stack.close()


class Case(Protocol):
    def warm_up(self, server: Server) -> object: ...

    def measure(self, server: Server, turn: int) -> Figures: ...


def parser(description: str | None) -> argparse.ArgumentParser:
    result = recording.parser(description)
    result.add_argument("--turns", type=int, choices=range(1, 21), default=2, metavar="N")
    result.add_argument("--logs", type=Path, default=Path("runs", "bench"), metavar="DIR")
    result.add_argument(
        "--together", action="store_true", help="load all sides at once: the GPU must hold them"
    )
    result.add_argument("vllm_args", nargs="*", help="after --: more arguments for every side")
    return result


def run(
    benchmark: str,
    args: argparse.Namespace,
    cases: Mapping[str, Case],
    sides: Sequence[Side],
    worker: str,
    graphs: Mapping[str, Any],
) -> int:
    """Our side comes first, so that its launcher has the GPU to itself if it must tune."""
    if not (names := recording.matching(cases, args.cases)):
        return 0
    if not (gpus := visible_gpus()):
        raise GlmpatchError("This benchmark needs a GPU, and CUDA shows none.")
    gpu, logs = gpus[0], make_writable(args.logs)
    make_writable(args.out)
    common = server_args(worker, graphs, hopper=gpu.generation == HOPPER)

    def record(row: recording.Row) -> None:
        recording.show(row)
        recording.save(args.out, benchmark, gpu.name, [row | {"vllm_args": args.vllm_args}])

    exit_on_signals()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        generated.write_folder(model := Path(scratch, "rank"), configs.model_config("rank"))
        servers = []
        for side in sides:
            log = logs / f"{benchmark}-{side.name}.log"
            servers.append(Server(side, model, [*common, *args.vllm_args], log))
            stack.callback(servers[-1].stop)
        say(f"Starting {', '.join(side.name for side in sides)}. The logs are in {logs}")
        chosen = {name: cases[name] for name in names}
        compare(servers, chosen, args.turns, record, together=args.together)
    return 0


def compare(
    servers: Sequence[Server],
    cases: Mapping[str, Case],
    turns: int,
    record: Callable[[recording.Row], None],
    *,
    together: bool = False,
) -> None:
    """Record a case's row as soon as it has a rival, and again after each further rival."""
    found: dict[str, dict[str, list[Figures]]] = {name: defaultdict(list) for name in cases}
    patches: dict[str, list[str]] = {}
    beside_ours: list[str] = []
    started: dict[str, Figures] = {}
    for group in _groups(servers, list(cases.values()), together):
        patches |= {server.name: server.at_work().patches for server in group}
        started |= {server.name: server.call_worker("start_up_costs") for server in group}
        beside_ours = beside_ours or [server.name for server in group]
        for name, case in cases.items():
            for turn in range(turns):
                due = [server for server in group if not (turn and server.once)]
                for server in reversed(due) if turn % 2 else due:
                    found[name][server.name].append(figures := case.measure(server, turn))
                    shown = ", ".join(f"{key} {value:.6g}" for key, value in figures.items())
                    say(f"{name}, {server.name}: {shown}")
            if len(found[name]) > 1:
                record(_row(name, found[name], patches, beside_ours) | {"start_up": started})


def _groups(
    servers: Sequence[Server], cases: Sequence[Case], together: bool
) -> Iterator[list[Server]]:
    """Yield as many warm servers at a time as the GPU holds, judged by those already on it."""
    for server in servers if together else ():
        server.take_gpu()
    group: list[Server] = []
    has_room = True
    for server in servers:
        if not has_room:
            yield group
            while group:
                group.pop().stop()
        server.take_gpu()
        say(f"{server.name} is up: {server.at_work().summary()}")
        if server.name == OURS and not server.at_work().ops:
            raise GlmpatchError("\n".join(["No kernel of ours runs:", *server.at_work().lines()]))
        for case in reversed(cases):  # The first case then finds its prefix still cached.
            case.warm_up(server)
        group.append(server)
        free, total = server.call_worker("free_and_total_bytes")
        has_room = together or free > (total - free) / len(group) + _SPARE_BYTES
        say(f"{server.name} is warm; {free / 2**30:.1f} of {total / 2**30:.1f} GiB are free")
    yield group


def _row(
    name: str,
    found: Mapping[str, Sequence[Figures]],
    patches: Mapping[str, list[str]],
    beside_ours: Sequence[str],
) -> recording.Row:
    times = {side: [turn["us"] for turn in turns] for side, turns in found.items()}
    rivals = {side: round(statistics.mean(times[side]), 2) for side in found if side != OURS}
    rival = min(rivals, key=lambda side: rivals[side])
    row = recording.comparison(name, times[rival], times[OURS])
    for prefix, side in (("stock", rival), ("glmpatch", OURS)):
        for key in found[side][0]:
            row[f"{prefix}_{key}"] = round(statistics.mean(each[key] for each in found[side]), 2)
    return row | {
        "rival": rival,
        "rivals_us": rivals,
        "turns": len(times[OURS]),
        "alternated": rival in beside_ours,
        "patches": patches[OURS],
        "stock_patches": patches[rival],
    }
