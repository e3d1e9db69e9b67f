"""Which ops a server's model leaves room for, and their plans. It needs no torch and no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from glmpatch.host.gpus import BLACKWELL
from glmpatch.ops import OPS, Op
from glmpatch.patching.features import Features
from glmpatch.plan import Entry, Shape
from glmpatch.plan.entry import SHARED_LAYOUT_BACKEND, Key
from glmpatch.plan.store import find, plan_paths


@dataclass(frozen=True)
class Setup:
    """What decides a server's plan. `config` is the checkpoint's config.json."""

    config: Mapping[str, Any]
    tensor_parallel_size: int
    kv_cache_dtype: str = "auto"
    attention_backend: str = "auto"
    moe_backend: str = "auto"

    @property
    def shape(self) -> Shape:
        return Shape.from_config(self.config, self.tensor_parallel_size)

    @property
    def backends(self) -> dict[str, str]:
        """Those that were asked for, by the kinds that `Op.backend` names."""
        named = {"attention": self.attention_backend.lower(), "moe": self.moe_backend.lower()}
        return {kind: name.replace("-", "_") for kind, name in named.items() if name != "auto"}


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


def obstacles(setup: Setup, generation: int | None) -> dict[str, str]:
    """The ops that cannot run, each with a reason that names the argument or the model's width.

    `generation` is the GPUs' major compute capability. With None, Blackwell is assumed.
    """
    found = {
        name: _unsupported_reason(op, setup, generation or BLACKWELL) for name, op in OPS.items()
    }
    return {name: reason for name, reason in found.items() if reason}


def _unsupported_reason(op: Op, setup: Setup, generation: int) -> str | None:
    shape, whole = setup.shape, Shape.from_config(setup.config, 1)
    for field, key in zip(fields(Shape), whole.to_config(), strict=True):
        width, supported = getattr(shape, field.name), op.widths.get(field.name)
        if supported is None or width == supported:
            continue
        ranks, rest = divmod(getattr(whole, field.name), supported)
        if field.name in Shape.SHARDED and ranks and not rest:
            return (
                f"--tensor-parallel-size {setup.tensor_parallel_size} gives a rank {width} of "
                f"{key}, and its kernels take {supported}, as with {ranks} ranks"
            )
        return f"the model's {key} is {width} a rank, and its kernels take {supported}"
    if reason := Features.from_values(vars(setup), {}).refusal(op.patch.unsupported):
        return reason
    backend = setup.backends.get("moe", SHARED_LAYOUT_BACKEND)
    if op.backend == "moe" and generation >= BLACKWELL and backend != SHARED_LAYOUT_BACKEND:
        return (
            f"--moe-backend {backend} stores the experts in an order of its own, and on "
            f"Blackwell its kernels read only that of {SHARED_LAYOUT_BACKEND}"
        )
    return None
