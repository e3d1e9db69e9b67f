"""Receipts on disk: the engine and each worker write one, and the launcher judges them."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from glmpatch.patching.activation import status
from glmpatch.patching.builtin import RECEIPTS_VARIABLE

# {"version", "role": "engine" | "worker" | "api", "rank": int | None, "pid", "patches": status()}
Receipt = dict[str, Any]

_VERSION = 1
_REFRESH_S = 1.0


def after_warm_up(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_or_warm_up_model(worker: Any) -> Any:
        result = original(worker)
        _publish("worker", worker.rank)
        return result

    return compile_or_warm_up_model


def after_engine_start(original: Callable[..., None]) -> Callable[..., None]:
    def start(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _publish("engine", None)

    return start


def publish_api_server(rank: int) -> None:
    """For a patch that runs in an API server, which otherwise leaves no receipt."""
    if os.environ.get(RECEIPTS_VARIABLE):
        _publish("api", rank)


def _publish(role: str, rank: int | None) -> None:
    """Write the receipt now, and again whenever it changes while the server runs."""
    path = Path(os.environ[RECEIPTS_VARIABLE], f"{role}-{os.getpid()}.receipt")
    header = {"version": _VERSION, "role": role, "rank": rank, "pid": os.getpid()}

    def write(previous: str) -> str:
        text = json.dumps({**header, "patches": status()}, default=str)
        if text != previous:
            draft = path.with_suffix(f".{threading.get_ident()}")
            draft.write_text(text)
            draft.replace(path)
        return text

    def refresh(text: str) -> None:
        while True:
            time.sleep(_REFRESH_S)
            # A full disk, or a note that changes as it is read, must not disturb serving.
            with contextlib.suppress(OSError, RuntimeError):
                text = write(text)

    threading.Thread(target=refresh, args=(write(""),), name="receipt", daemon=True).start()


def read_receipts(folders: Iterable[Path]) -> list[Receipt]:
    """The API servers' receipts, then the engine's, then the workers' by rank."""
    found = []
    for path in (path for folder in folders for path in folder.glob("*.receipt")):
        with contextlib.suppress(FileNotFoundError):  # Its server has just stopped.
            found.append(json.loads(path.read_text()))
    readable = [receipt for receipt in found if receipt.get("version") == _VERSION]
    return sorted(readable, key=lambda receipt: (receipt["role"], receipt["rank"]))


def writer_of(receipt: Receipt) -> str:
    name = {"engine": "engine", "worker": "rank {}", "api": "API server {}"}[receipt["role"]]
    return name.format(receipt["rank"])


def receipt_problems(
    receipts: Sequence[Receipt], *, writers: Iterable[str], patches: Collection[str]
) -> list[str]:
    """Whatever keeps the receipts from proving that those writers run just those patches."""
    present = {writer_of(receipt) for receipt in receipts}
    problems = [f"{writer} left no receipt" for writer in writers if writer not in present]
    for receipt in receipts:
        writer, entries = writer_of(receipt), receipt["patches"]
        applied = [name for name, entry in entries.items() if entry["state"] == "applied"]
        problems += [f"{writer} lacks patch {name}" for name in patches if name not in applied]
        for name in applied:
            if name not in patches:
                problems.append(f"{writer} runs patch {name}, which should be off")
            elif entries[name]["chosen"] and not entries[name]["launches"]:
                problems.append(f"{writer} chose patch {name} but launched none of its kernels")
    return problems
