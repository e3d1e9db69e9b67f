"""Reads safetensors headers and small tensors. The library would map whole files, via torch."""

import json
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from glmpatch.checkpoint import files
from glmpatch.errors import GlmpatchError

FLOATS = ("BF16", "F16", "F32")
_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64",
    }.items()
    for dtype in dtypes.split()
}
_LENGTH_BYTES = 8
_MAX_DIMENSIONS = 8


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
    if not names or not all(isinstance(name, str) for name in names):
        raise GlmpatchError(f"{index} has no weight_map from tensor names to file names.")
    paths = sorted(map(Path, set(names)))
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise GlmpatchError(f"{index} names a file outside the checkpoint: {path}.")
    return [folder / path for path in paths]


def read_header(path: Path) -> dict[str, Stored]:
    """A file's tensors, once it is clear that they fill it exactly."""
    with _opened(path) as file:
        size, prefix = path.stat().st_size, file.read(_LENGTH_BYTES)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise GlmpatchError(f"{path} is a Git LFS pointer, not the weights.")
        if size < _LENGTH_BYTES or length > min(size - _LENGTH_BYTES, files.MAX_JSON_BYTES):
            raise GlmpatchError(
                f"{path} is damaged: it has {size:,} bytes and claims a header of {length:,}."
            )
        text = file.read(length)
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise GlmpatchError(f"{path} is damaged: its header is not a JSON object.")
    header.pop("__metadata__", None)
    end = _LENGTH_BYTES + length
    tensors = {name: _stored(path, name, entry, end) for name, entry in header.items()}
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if tensor.start != end:
            raise GlmpatchError(f"{path} is damaged: {name} does not follow the tensor before it.")
        end = tensor.end
    if end != size:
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
        files.require_file(path)
        with path.open("rb", buffering=2**16) as file:
            yield file
    except OSError as error:
        raise GlmpatchError(f"{path} cannot be read: {error.strerror}.") from error


def _stored(path: Path, name: str, entry: Any, data_start: int) -> Stored:
    try:
        dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if (
            len(shape) <= _MAX_DIMENSIONS
            and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end))
            and math.prod(shape) * _BITS[dtype] == 8 * (end - start)
        ):
            return Stored(dtype, shape, path, data_start + start, data_start + end)
    except (KeyError, TypeError, ValueError):
        pass
    raise GlmpatchError(f"{path} is damaged: the type, shape and size of {name} disagree.")


def _floats(data: bytes, dtype: str) -> tuple[float, ...]:
    if dtype == "F16":
        return struct.unpack(f"<{len(data) // 2}e", data)
    if dtype == "BF16":  # the upper half of an F32
        data = b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2))
    return struct.unpack(f"<{len(data) // 4}f", data)
