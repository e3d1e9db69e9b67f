"""Each process of a server hands the launcher a receipt, and the launcher judges them."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from glmpatch.patching import blame
from glmpatch.patching.activation import status

# {"version", "role": "engine" | "worker" | "api", "rank": int | None, "pid", "patches": status()}
Receipt = dict[str, Any]

_VERSION = 1
_REFRESH_S = 1.0


def after_warm_up(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_or_warm_up_model(worker: Any) -> Any:
        result = blame.warming_up(original)(worker)
        _publish("worker", worker.rank)
        return result

    return compile_or_warm_up_model


def after_engine_start(original: Callable[..., None]) -> Callable[..., None]:
    def start(*args: Any, **kwargs: Any) -> None:
        blame.starting_the_engine(original)(*args, **kwargs)
        blame.starting_the_api(_publish)("engine", None)

    return start


def after_api_warm_up(original: Callable[..., None]) -> Callable[..., None]:
    def warmup(renderer: Any, *args: Any, **kwargs: Any) -> None:
        original(renderer, *args, **kwargs)
        _publish("api", renderer.api_process_rank)

    return warmup


def _publish(role: str, rank: int | None) -> None:
    """Send the receipt now, and again whenever it changes while the server runs."""
    header = {"version": _VERSION, "role": role, "rank": rank, "pid": os.getpid()}

    def send(sent: str) -> str:
        text = json.dumps(receipt := {**header, "patches": status()}, default=str)
        return text if text != sent and blame.tell({"receipt": receipt}) else sent

    def refresh(sent: str) -> None:
        while True:
            time.sleep(_REFRESH_S)
            # A note that changes as it is read must not disturb serving.
            with contextlib.suppress(RuntimeError):
                sent = send(sent)

    threading.Thread(target=refresh, args=(send(""),), name="receipt", daemon=True).start()


def writer_of(receipt: Receipt) -> str:
    name = {"engine": "engine", "worker": "rank {}", "api": "API server {}"}[receipt["role"]]
    return name.format(receipt["rank"])


def receipt_problems(
    receipts: Sequence[Receipt], *, writers: Iterable[str], patches: Collection[str]
) -> dict[str, str | None]:
    """Whatever keeps the receipts from proving that those writers run just those patches.

    Each has the patch at fault, if it is one patch's.
    """
    present = {writer_of(receipt) for receipt in receipts}
    problems = dict.fromkeys(f"{each} left no receipt" for each in writers if each not in present)
    for receipt in receipts:
        writer, entries = writer_of(receipt), receipt["patches"]
        applied = [name for name, entry in entries.items() if entry["state"] == "applied"]
        problems |= {f"{writer} lacks patch {n}": None for n in patches if n not in applied}
        for name in applied:
            if name not in patches:
                problems[f"{writer} runs patch {name}, which should be off"] = None
            elif entries[name]["chosen"] and not entries[name]["launches"]:
                problems[f"{writer} chose patch {name} but launched none of its kernels"] = name
    return problems
