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
from glmpatch.patching.receipt_files import Receipt, read_receipts, receipt_problems

# The name carries the version of the format.
_RECORD = "node.v1.json"
_READY = "ready"


@dataclass(frozen=True)
class Node:
    """One launcher. `writers` must each leave a receipt that shows exactly `patches`."""

    folder: Path
    pid: int
    port: int | None
    cluster: str | None
    writers: list[str]
    patches: list[str]

    def is_ready(self) -> bool:
        return (self.folder / _READY).exists()

    def mark_ready(self) -> None:
        (self.folder / _READY).touch()

    def receipts(self) -> list[Receipt]:
        return read_receipts(node.folder for node in self._answers_for())

    def problems(self) -> list[str]:
        writers = [writer for node in self._answers_for() for writer in node.writers]
        return receipt_problems(self.receipts(), writers=writers, patches=self.patches)

    def _answers_for(self) -> list["Node"]:
        """The node that serves HTTP also answers for the headless nodes that it can see."""
        if self.port is None or self.cluster is None:
            return [self]
        peers = [node for node in running_nodes() if node.cluster == self.cluster]
        return [self, *(node for node in peers if node.port is None)]


@contextlib.contextmanager
def registered(
    *, port: int | None, cluster: str | None, writers: Sequence[str], patches: Sequence[str]
) -> Iterator[Node]:
    folder = Path(tempfile.mkdtemp(dir=_root()))
    fields = {
        "pid": os.getpid(),
        "port": port,
        "cluster": cluster,
        "writers": list(writers),
        "patches": list(patches),
    }
    try:
        with (folder / "draft").open("w") as record:
            # The lock ends with this process, however that ends: it is the sign of life.
            fcntl.flock(record, fcntl.LOCK_EX)
            json.dump(fields, record)
            record.flush()
            (folder / "draft").rename(folder / _RECORD)
            yield _read(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def running_nodes(temporary_folder: str | None = None) -> list[Node]:
    """Every live launcher of this user with that TMPDIR, or else with this process's.

    Folders that killed ones left behind are removed.
    """
    nodes = []
    for path in _root(temporary_folder).glob(f"*/{_RECORD}"):
        with contextlib.suppress(FileNotFoundError), path.open() as record:
            try:
                fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                nodes.append(_read(path.parent))
            else:
                shutil.rmtree(path.parent, ignore_errors=True)
    return sorted(nodes, key=lambda node: node.pid)


def _read(folder: Path) -> Node:
    return Node(folder, **json.loads((folder / _RECORD).read_text()))


def _root(temporary_folder: str | None = None) -> Path:
    root = Path(temporary_folder or tempfile.gettempdir(), f"glmpatch-servers-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700)
    if root.lstat().st_uid != os.getuid() or root.is_symlink() or not root.is_dir():
        raise GlmpatchError(f"{root} is not a folder of this user. Remove it, or set TMPDIR.")
    return root
