"""Ends a worker whose kernel waits too long for a peer, and keeps the op out of the next start.

A step cannot fall back halfway. If this thread cannot run, the kernel traps a little later.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.logger import init_logger

from glmpatch.plan import stalls
from glmpatch_kernels.exchange.layout import Watch

SERVING_LIMIT_S = 40.0
# During warm-up a rank may compile for minutes while the others wait.
_STARTING_LIMIT_S = 600.0
_TRAP_DELAY_S = 10.0
_POLL_S = 0.1
_logger = init_logger("vllm.glmpatch")
_watchdogs: list["Watchdog"] = []


class Watchdog:
    def __init__(self, op: str, rank: int, device: torch.device) -> None:
        self._op, self._rank = op, rank
        self.watch = Watch.create(_STARTING_LIMIT_S + _TRAP_DELAY_S, device)
        self._awaited = self.watch.awaited.numpy()
        self._limit_s, self._is_serving = _STARTING_LIMIT_S, False
        _watchdogs.append(self)
        threading.Thread(target=self._run, name=f"watchdog of {op}", daemon=True).start()

    @torch.inference_mode()
    def set_serving(self, is_serving: bool) -> None:
        self._is_serving = is_serving
        self._limit_s = SERVING_LIMIT_S if is_serving else _STARTING_LIMIT_S
        self.watch.patience_ns.fill_(int((self._limit_s + _TRAP_DELAY_S) * 1e9))

    @contextlib.contextmanager
    def as_if_serving(self) -> Iterator[None]:
        before = self._is_serving
        self.set_serving(True)
        try:
            yield
        finally:
            self.set_serving(before)

    def _run(self) -> None:
        while True:
            time.sleep(_POLL_S)
            if awaited := int(self._awaited[0]):
                self._follow(awaited - 1)

    def _follow(self, peer: int) -> None:
        """Returns if the wait ends in time."""
        started, record = time.monotonic(), None
        if self._is_serving:
            # Now, because vLLM soon kills this process if the peer has died.
            record = self._record(peer)
            _logger.warning("glmpatch: %s: rank %d waits for rank %d", self._op, self._rank, peer)
        while awaited := int(self._awaited[0]):
            if (waited := time.monotonic() - started) > self._limit_s:
                if record is None or awaited - 1 != peer:
                    self._record(awaited - 1)
                _logger.error(
                    "glmpatch: %s: rank %d has waited %.0f s for rank %d, so the server ends. "
                    "The next start leaves this op to stock vLLM, until you run `glmpatch tune`.",
                    *(self._op, self._rank, waited, awaited - 1),
                )
                os._exit(1)  # The main thread is stuck behind the kernel.
            time.sleep(_POLL_S)
        if record:
            with contextlib.suppress(OSError):
                record.unlink()

    def _record(self, peer: int) -> Path | None:
        try:
            return stalls.record(self._op, self._rank, peer)
        except OSError as error:
            _logger.error("glmpatch: %s: the next start will not know of this: %s", self._op, error)
            return None


def after_warm_up(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_or_warm_up_model(worker: Any) -> Any:
        result = original(worker)
        for watchdog in _watchdogs:
            watchdog.set_serving(True)
        return result

    return compile_or_warm_up_model
