"""The launchers that run on this machine. Each has a folder, where its ranks leave receipts."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.host.files import write_atomically
from glmpatch.patching.receipt_files import Receipt, read_receipts, receipt_problems

# The name carries the version of the format. The first had no host and no tls.
_RECORD, _RECORDS = "node.v2.json", "node.v[12].json"
_READY = "ready"
_FALLBACK = "fallback"


@dataclass(frozen=True)
class Node:
    """One launcher. `writers` must each leave a receipt that shows exactly `patches`."""

    folder: Path
    pid: int
    port: int | None
    cluster: str | None
    writers: list[str]
    patches: list[str]
    host: str | None = None
    tls: bool = False

    def is_ready(self) -> bool:
        return (self.folder / _READY).exists()

    def mark_ready(self) -> None:
        (self.folder / _READY).touch()

    def fallback(self) -> str | None:
        """Why the patched server gave way to a stock one, if it did."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / _FALLBACK).read_text()
        return None

    def mark_fallback(self, cause: str) -> None:
        for receipt in self.folder.glob("*.receipt"):
            receipt.unlink()
        write_atomically(self.folder / _FALLBACK, cause)

    def receipts(self) -> list[Receipt]:
        return read_receipts(node.folder for node in self._answers_for())

    def problems(self) -> list[str]:
        writers = [writer for node in self._answers_for() for writer in node.writers]
        patches = [] if self.fallback() else self.patches
        return receipt_problems(self.receipts(), writers=writers, patches=patches)

    def _answers_for(self) -> list["Node"]:
        """The node that serves HTTP also answers for the headless nodes that it can see."""
        if self.port is None or self.cluster is None:
            return [self]
        peers = [node for node in running_nodes() if node.cluster == self.cluster]
        return [self, *(node for node in peers if node.port is None)]


@contextlib.contextmanager
def registered(
    *,
    port: int | None,
    cluster: str | None,
    writers: Sequence[str],
    patches: Sequence[str],
    host: str | None = None,
    tls: bool = False,
) -> Iterator[Node]:
    root = _root()
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(tempfile.mkdtemp(dir=root))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            node = Node(folder, os.getpid(), port, cluster, list(writers), list(patches), host, tls)
            fields = {name: value for name, value in vars(node).items() if name != "folder"}
            (draft := folder / "draft").write_text(json.dumps(fields))
            # The lock ends with this process, however that ends: it is the sign of life.
            fcntl.flock(stack.enter_context(draft.open("r+")), fcntl.LOCK_EX)
            draft.rename(folder / _RECORD)
        except OSError as error:
            raise _no_room(root, error) from error
        yield node


def running_nodes(temporary_folder: str | None = None) -> list[Node]:
    """Every live launcher of this user with that TMPDIR, or else with this process's.

    Folders that killed ones left behind are removed.
    """
    nodes = []
    for path in _root(temporary_folder).glob(f"*/{_RECORDS}"):
        with contextlib.suppress(FileNotFoundError), path.open() as record:
            try:
                fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                nodes.append(Node(path.parent, **json.load(record)))
            else:
                shutil.rmtree(path.parent, ignore_errors=True)
    return sorted(nodes, key=lambda node: node.pid)


def _no_room(place: object, error: OSError) -> GlmpatchError:
    return GlmpatchError(f"cannot keep receipts in {place}: {error.strerror}. Set TMPDIR.")


def _root(temporary_folder: str | None = None) -> Path:
    try:
        root = Path(temporary_folder or tempfile.gettempdir(), f"glmpatch-servers-{os.getuid()}")
        with contextlib.suppress(FileExistsError):
            root.mkdir(mode=0o700)
    except OSError as error:
        raise _no_room("the temporary folder", error) from error
    if root.lstat().st_uid != os.getuid() or root.is_symlink() or not root.is_dir():
        raise GlmpatchError(f"{root} is not a folder of this user. Remove it, or set TMPDIR.")
    return root
