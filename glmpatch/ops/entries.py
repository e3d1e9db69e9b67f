"""Finds an op's entry in the plans."""

from collections.abc import Mapping

from glmpatch.ops import OPS
from glmpatch.plan import Entry, Shape
from glmpatch.plan.entry import Key
from glmpatch.plan.store import find, plan_paths


def lookup(
    op: str,
    gpu_name: str,
    shape: Shape,
    cache_format: str | None,
    world_size: int = 1,
    backends: Mapping[str, str] | None = None,
) -> Entry:
    """The current entry for this op on this GPU. Raises `NoEntry` if there is none."""
    key = Key.current(OPS[op], gpu_name, shape, cache_format, world_size, backends)
    return find(key, plan_paths())
