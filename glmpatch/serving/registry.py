"""The launchers that run on this machine. Each keeps its server's receipts, and answers for it."""

import contextlib
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from glmpatch.host import channel
from glmpatch.patching.receipt_reports import Receipt, receipt_problems, writer_of

_CHECKS, TUNING, _FAILED_TRIES = "checks", "tuning", "failed tries"


class Dropped(NamedTuple):
    """What a server runs without, although it was asked for."""

    patch: str | None  # None for all: the server is stock
    kind: str  # that of a `Failure`; "check" if the patch withdrew itself; or "version" of vLLM
    cause: str
    remembered: bool = False  # from an earlier start

    def __str__(self) -> str:
        what = f"DROPPED {self.patch}" if self.patch else "FELL BACK TO STOCK"
        return f"{what}{', as in an earlier start' if self.remembered else ''}: {self.cause}"


@dataclass
class Node:
    """One launcher, as it was when asked. `writers` must each leave a receipt of just `patches`."""

    name: str  # of its channel
    pid: int
    port: int | None
    cluster: str | None
    writers: list[str]
    patches: list[str]
    host: str | None = None
    tls: bool = False
    ready: bool = False
    given_up: list[Dropped] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)  # seconds, once each has ended
    own_receipts: dict[str, Receipt] = field(default_factory=dict)  # by role and pid

    def is_ready(self) -> bool:
        return self.ready

    def dropped(self) -> list[Dropped]:
        """What the launcher left out, and the patches that failed their check in the workers."""
        failed = {
            name: Dropped(name, "check", entry["failed"])
            for receipt in self.receipts()
            for name, entry in receipt["patches"].items()
            if "failed" in entry
        }
        return [*self.given_up, *failed.values()]

    def fallback(self) -> str | None:
        """Why the patched server gave way to a stock one, if it did."""
        return next((each.cause for each in self.given_up if each.patch is None), None)

    def receipts(self) -> list[Receipt]:
        """The API servers' receipts, then the engine's, then the workers' by rank."""
        found = [each for node in self._answers_for() for each in list(node.own_receipts.values())]
        return sorted(found, key=lambda receipt: (receipt["role"], receipt["rank"]))

    def problems(self) -> list[str]:
        return list(self.problems_by_patch())

    def problems_by_patch(self) -> dict[str, str | None]:
        writers = [writer for node in self._answers_for() for writer in node.writers]
        return receipt_problems(self.receipts(), writers=writers, patches=self.patches)

    def has_all_receipts(self) -> bool:
        return set(map(writer_of, self.receipts())) >= set(self.writers)

    def _answers_for(self) -> list["Node"]:
        """The node that serves HTTP also answers for the headless nodes that it can see."""
        if self.port is None or self.cluster is None:
            return [self]
        peers = [node for node in _nodes(self.name.rpartition("-")[0]) if node.port is None]
        return [self, *(node for node in peers if node.cluster == self.cluster)]


class Registration:
    """A launcher's own node. Reports of its server that are no receipts go to `listener`."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.listener: Callable[[dict[str, Any]], None] = lambda _: None
        self._phase, self._since = _CHECKS, time.monotonic()

    def enter(self, phase: str) -> None:
        """Ends the phase before. One that comes again adds to its time."""
        now, phases = time.monotonic(), self.node.phases
        self.node.phases = phases | {self._phase: phases.get(self._phase, 0) + now - self._since}
        self._phase, self._since = phase, now

    def describe(self, patches: Sequence[str], dropped: Sequence[Dropped]) -> None:
        """Of the next try."""
        self.node.patches, self.node.given_up = list(patches), list(dropped)
        if self.node.fallback():  # The last resort has nothing to prove.
            self.node.writers = []

    def forget_try(self) -> None:
        """Its time, and the wait for the next try, become one phase."""
        self.enter(_FAILED_TRIES)
        phases = self.node.phases
        kept = {name: phases[name] for name in (_CHECKS, TUNING)}
        self.node.phases = kept | {_FAILED_TRIES: sum(phases.values()) - sum(kept.values())}
        self.node.own_receipts = {}

    def answer(self, request: dict[str, Any] | None) -> dict[str, Any] | None:
        if request is None:
            return vars(self.node)
        if receipt := request.get("receipt"):  # With one rank, the engine's process has two.
            self.node.own_receipts[f"{receipt['role']} {request['pid']}"] = receipt
        else:
            self.listener(request)
        return None


@contextlib.contextmanager
def registered(
    *,
    port: int | None,
    cluster: str | None,
    writers: Sequence[str],
    patches: Sequence[str],
    host: str | None = None,
    tls: bool = False,
) -> Iterator[Registration]:
    name = f"{_prefix(None)}-{uuid.uuid4().hex}"
    own = Registration(
        Node(name, os.getpid(), port, cluster, list(writers), list(patches), host, tls)
    )
    with channel.answering(name, own.answer):
        yield own


def running_nodes(temporary_folder: str | None = None) -> list[Node]:
    """Every live launcher of this user with that TMPDIR, or else with this process's."""
    return _nodes(_prefix(temporary_folder))


def node_named(name: str) -> Node | None:
    """None once its launcher has ended."""
    try:
        node = Node(**channel.ask(name, None))
    except OSError:
        return None
    node.given_up = [Dropped(*each) for each in node.given_up]
    return node


def _nodes(prefix: str) -> list[Node]:
    return sorted(filter(None, map(node_named, channel.names(prefix))), key=lambda node: node.pid)


def _prefix(temporary_folder: str | None) -> str:
    """TMPDIR only tells groups of launchers apart. The 3 is the version of what they say."""
    folder = os.path.abspath(temporary_folder or os.environ.get("TMPDIR") or "/tmp")
    return f"glmpatch-3-{os.geteuid()}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"
