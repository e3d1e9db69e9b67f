"""Follows one try at a start, and says whether, why and through whose fault it has failed."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import psutil

from glmpatch.patching import blame
from glmpatch.patching.blame import Raised, Scope

# Seconds with no sign of progress that make a hang. Outside our own work a volume may stall, or
# vLLM may time kernels on the GPU, and a wrong verdict there would cost every patch.
_IN_A_PATCH_S, _ELSEWHERE_S = 40.0, 300.0
# Ranks share the cores, and a compiler that runs inside one shows no sign of progress.
_PER_FURTHER_RANK_S = 10.0
# vLLM gets this long to end by itself, with its own message. Its other ranks may wait for ever.
_LAST_WORDS_S = 10.0
_SAMPLE_S = 1.0
_MIN_BYTES, _MIN_CPU_S = 4 << 20, 0.5
_AFTER_LOADING = (blame.PROFILING, blame.WARM_UP, blame.CAPTURING, blame.API_SERVER)
_STOPPED = [128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)]


@dataclass(frozen=True)
class Failure:
    kind: str  # "raised", "out of memory", "crashed", "hung", "receipts" or "stopped"
    cause: str
    patches: tuple[str, ...] = ()  # those at fault, where that is known
    may_be_ours: bool = True  # Otherwise stock would have it too.
    may_recur: bool = True  # Otherwise a later try that comes up proves nothing.


class _Usage(NamedTuple):
    resident: int = 0
    read: int = 0
    helpers_cpu_s: float = 0.0  # of compilers, and of workers that are still importing


class Watch:
    """`take` gets the processes' reports, in any thread. `enter` is told each phase."""

    def __init__(self, enter: Callable[[str], None], ranks: int = 1) -> None:
        self._enter = enter
        self._in_a_patch_s = _IN_A_PATCH_S + (ranks - 1) * _PER_FURTHER_RANK_S
        self._lock = threading.Lock()
        self._open: dict[int, list[Scope]] = {}
        self._raised: dict[int, Raised | None] = {}
        self._first_worker: int | None = None  # Its phases stand for all.
        self._has_acted = False
        self._first: Failure | None = None  # Later ones only follow from it.
        self._usage = _Usage()
        self.began = self._moved_at = self._sampled_at = self._failed_at = time.monotonic()
        self.helped_at = self.began  # when a compiler last ran
        self.loaded_at: float | None = None
        self.phase = blame.IMPORTS
        enter(self.phase)

    def take(self, report: dict[str, Any]) -> None:
        with self._lock:
            self._moved_at, pid = time.monotonic(), report["pid"]
            if "open" not in report:
                return
            raised = Raised(*report["raised"]) if "raised" in report else None
            if raised and report["fatal"]:
                self._note_deaths()
                self._note(self._of_exception(raised))
            self._open[pid] = scopes = [Scope(*each) for each in report["open"]]
            self._raised[pid] = raised
            self._has_acted |= any(scope.patch for scope in scopes)
            if phases := [scope.doing for scope in scopes if not scope.patch]:
                self._follow(pid, phases[-1])

    def failure(self, server: int, *, look_for_hangs: bool) -> Failure | None:
        """Of a server that is still there."""
        with self._lock:
            self._note_deaths()
            if self._first:
                return self._first if time.monotonic() > self._failed_at + _LAST_WORDS_S else None
            if time.monotonic() > self._sampled_at + _SAMPLE_S:
                self._sample(server)
            return self._hang() if look_for_hangs else None

    def ended(self, code: int) -> Failure:
        with self._lock:
            self._note_deaths()
            cause = f"vLLM ended with exit code {code} before it was ready"
            failure = self._first or Failure("crashed", cause, may_be_ours=self._has_acted)
            if failure.kind != "crashed":
                return failure
            if code in _STOPPED:
                return Failure("stopped", cause, may_be_ours=False)
            return replace(failure, cause=f"{failure.cause}; {cause}") if self._first else failure

    def late(self, cause: str) -> Failure:
        """A second try would load no faster."""
        with self._lock:
            scope = self._patch_at_work()
            patches = _patches(scope) if scope else ()
            is_loading = self.phase == blame.LOADING
            return Failure("hung", cause, patches, not is_loading, bool(self.loaded_at))

    def _follow(self, pid: int, phase: str) -> None:
        if phase in (blame.IMPORTS, blame.ENGINE):
            return
        self._first_worker = self._first_worker or pid
        if pid == self._first_worker or phase == blame.API_SERVER:
            self.phase = phase
            self._enter(phase)
        if phase in _AFTER_LOADING and not self.loaded_at:
            self.loaded_at, self._has_acted = time.monotonic(), True

    def _note(self, failure: Failure) -> None:
        if not self._first:
            self._first, self._failed_at = failure, time.monotonic()

    def _note_deaths(self) -> None:
        # The engine outlives its workers, which know more.
        for pid, scopes in reversed(self._open.items()):
            if (scopes or self._raised[pid]) and not _is_alive(pid):
                if raised := self._raised[pid]:
                    self._note(self._of_exception(raised))
                else:
                    cause = f"process {pid} died {_where(scope := _innermost(scopes))}"
                    self._note(Failure("crashed", cause, _patches(scope), self._has_acted))

    def _of_exception(self, raised: Raised) -> Failure:
        is_the_checkpoints = raised.in_checkpoint and not raised.is_out_of_memory
        after_ours = (self._has_acted or raised.after_a_patch) and not is_the_checkpoints
        return Failure(
            "out of memory" if raised.is_out_of_memory else "raised",
            f"{raised.text} ({_where(raised)})",
            _patches(raised),
            may_be_ours=bool(raised.patch) or after_ours,
        )

    def _hang(self) -> Failure | None:
        scope = self._patch_at_work()
        limit_s = self._in_a_patch_s if scope else _ELSEWHERE_S
        if time.monotonic() < self._moved_at + limit_s:
            return None
        blamed = scope or Scope(None, self.phase, self.began)
        cause = f"it made no progress for {limit_s:g} s {_where(blamed)}"
        return Failure("hung", cause, _patches(blamed), may_recur=bool(scope or self.loaded_at))

    def _patch_at_work(self) -> Scope | None:
        """None while a rank reads weights, since the others may only be waiting for that."""
        innermost = [_innermost(scopes) for scopes in self._open.values() if scopes]
        if any(scope.doing == blame.LOADING and not scope.patch for scope in innermost):
            return None
        # The rank that hangs is the furthest behind.
        return min((s for s in innermost if s.patch), key=lambda s: s.since, default=None)

    def _sample(self, server: int) -> None:
        self._sampled_at = now = time.monotonic()
        new, old = _usage(server, {server, *self._open}), self._usage
        if helped := abs(new.helpers_cpu_s - old.helpers_cpu_s) > _MIN_CPU_S:
            self.helped_at = now
        if helped or max(abs(new.resident - old.resident), abs(new.read - old.read)) > _MIN_BYTES:
            self._usage, self._moved_at = new, now


def _innermost(scopes: list[Scope]) -> Scope:
    """A patch's, if there is one."""
    return next((scope for scope in reversed(scopes) if scope.patch), scopes[-1])


def _patches(scope: Scope | Raised) -> tuple[str, ...]:
    return (scope.patch,) if scope.patch else ()


def _where(scope: Scope | Raised) -> str:
    phases = (blame.IMPORTS, blame.ENGINE, blame.SETTING_UP, blame.LOADING, *_AFTER_LOADING)
    return f"in the phase '{scope.doing}'" if scope.doing in phases else f"while {scope.doing}"


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _usage(server: int, may_spin: Collection[int]) -> _Usage:
    """Summed over the server's processes."""
    resident, read, cpu_s, processes = 0, 0, 0.0, []
    with contextlib.suppress(psutil.Error):
        processes = [root := psutil.Process(server), *root.children(recursive=True)]
    for process in processes:
        # A sandbox's /proc may lack the counters of I/O.
        with contextlib.suppress(psutil.Error, OSError, ValueError, AttributeError):
            times = process.cpu_times()
            cpu_s += times.children_user + (0 if process.pid in may_spin else times.user)
            resident += process.memory_info().rss
            counters = process.io_counters()
            read += counters.read_chars + counters.read_bytes
    return _Usage(resident, read, cpu_s)
