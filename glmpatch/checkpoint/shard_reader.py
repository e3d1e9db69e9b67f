"""Reads safetensors headers and small tensors, without torch."""

import json
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from safetensors import SafetensorError, safe_open

from glmpatch.checkpoint import files
from glmpatch.errors import GlmpatchError
from glmpatch.host.files import file_size

FLOATS = ("BF16", "F16", "F32")
_LENGTH_BYTES = 8


class Stored(NamedTuple):
    """A tensor, and the range of its file that holds it."""

    dtype: str
    shape: tuple[int, ...]
    path: Path
    start: int
    end: int


def shard_paths(folder: Path) -> list[Path]:
    """The files that vLLM would load: those in the index, or with no index all there are."""
    index = folder / files.INDEX
    if not index.exists() and not index.is_symlink():
        if paths := sorted(folder.glob("*.safetensors")):
            return paths
        raise GlmpatchError(f"{folder} has no .safetensors files.")
    weight_map = files.read_json(index).get("weight_map")
    names = weight_map.values() if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and name.isprintable() for name in names):
        raise GlmpatchError(f"{index} has no weight_map from tensor names to file names.")
    paths = sorted(map(Path, set(names)))
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise GlmpatchError(f"{index} names a file outside the checkpoint: {path}.")
    return [folder / path for path in paths]


def read_header(path: Path) -> dict[str, Stored]:
    """A file's tensors, once the reader that vLLM uses has accepted it."""
    size = file_size(path)
    with _opened(path) as file:
        if (prefix := file.read(_LENGTH_BYTES)) == b"version ":
            raise GlmpatchError(f"{path} is a Git LFS pointer, not the weights.")
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            if "not fully covered" not in str(error):  # That is its size, which is named below.
                raise GlmpatchError(f"{path}, of {size:,} bytes, is damaged. {error}.") from error
        # The library does not tell where a tensor lies, and reads BF16 only through torch.
        header = json.loads(file.read(int.from_bytes(prefix, "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    if not all(isinstance(entry, dict) for entry in header.values()):
        raise GlmpatchError(f"{path} is damaged: its header does not name each tensor's fields.")
    tensors = {
        name: Stored(e["dtype"], tuple(e["shape"]), path, *(start + n for n in e["data_offsets"]))
        for name, e in header.items()
    }
    if size != (end := max((tensor.end for tensor in tensors.values()), default=start)):
        state = "cut short" if size < end else "too long"
        raise GlmpatchError(f"{path} is {state}: it has {size:,} bytes, not {end:,}.")
    return tensors


def read_floats(tensors: Iterable[Stored]) -> Iterator[tuple[Stored, tuple[float, ...]]]:
    """The values of small tensors of the FLOATS types.

    They are read in file order, where neighbours share a buffer: each read of a network volume
    is slow, and the real checkpoint has 115,000 scalars.
    """
    by_file = defaultdict(list)
    for tensor in tensors:
        by_file[tensor.path].append(tensor)
    for path, group in by_file.items():
        with _opened(path) as file:
            for tensor in sorted(group, key=lambda tensor: tensor.start):
                file.seek(tensor.start)
                yield tensor, _floats(file.read(tensor.end - tensor.start), tensor.dtype)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb", buffering=2**16) as file:
            yield file
    except OSError as error:
        raise GlmpatchError(f"{path} cannot be read: {error.strerror or error}.") from error


def _floats(data: bytes, dtype: str) -> tuple[float, ...]:
    if dtype == "F16":
        return struct.unpack(f"<{len(data) // 2}e", data)
    if dtype == "BF16":  # the upper half of an F32
        data = b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2))
    return struct.unpack(f"<{len(data) // 4}f", data)
