"""One op's part of a plan, and the key that says where it holds."""

import functools
import hashlib
import importlib.metadata
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from glmpatch.host import links
from glmpatch.plan.shape import Shape
from glmpatch.plan.source import source_hash
from glmpatch_kernels.toolchain import ptxas_version

Config = dict[str, Any]
"""A kernel's launch parameters, as JSON holds them: lists, never tuples."""

# torch is left out because vLLM's version pins it.
_LIBRARIES = ("vllm", "triton", "flashinfer-python", "nvidia-cutlass-dsl")
_BLACKWELL_NAME = re.compile(r"\bG?B\d{3}\b")
SHARED_LAYOUT_BACKEND = "flashinfer_trtllm"
"""vLLM's MoE backend on Blackwell, whose order of the experts our kernels read."""


class Tuned(Protocol):
    """The part of an op's record that its key is made from."""

    @property
    def name(self) -> str: ...
    @property
    def shape_fields(self) -> tuple[str, ...]: ...
    @property
    def packages(self) -> tuple[str, ...]: ...
    @property
    def reads_cache(self) -> bool: ...
    @property
    def backend(self) -> str | None: ...
    @property
    def exchanges(self) -> bool: ...


@dataclass(frozen=True)
class Key:
    """Everything that a measurement depends on."""

    op: str
    gpu: str
    shape: dict[str, int]
    cache_format: str | None
    libraries: dict[str, str]  # for a collective, the driver and the topology too
    source: str
    world_size: int = 1  # ranks that the op exchanges data among
    backend: str | None = None  # stock's; None where there is no choice, or none was recorded

    @classmethod
    def current(
        cls,
        op: Tuned,
        gpu_name: str,
        shape: Shape,
        cache_format: str | None,
        world_size: int = 1,
        backends: Mapping[str, str] | None = None,
    ) -> "Key":
        """The key under the libraries and kernels that are installed now.

        `backends` are those that vLLM was asked for, by kind, in lower case.
        """
        arch = 100 if _BLACKWELL_NAME.search(gpu_name) else 90
        backends = {**_default_backends(arch, cache_format), **(backends or {})}
        libraries = {name: _version(name) for name in _LIBRARIES} | {"ptxas": _ptxas(arch)}
        if op.exchanges:
            node = links.links()
            libraries |= {"driver": node.driver, "topology": node.topology}
        return cls(
            op=op.name,
            gpu=gpu_name,
            shape={field: getattr(shape, field) for field in op.shape_fields},
            cache_format=cache_format if op.reads_cache else None,
            libraries=libraries,
            source=_source_hash(op.packages),
            world_size=world_size if op.exchanges else 1,
            backend=op.backend and backends[op.backend],
        )

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:16]

    def same_case(self, other: "Key") -> bool:
        """Whether only the software can differ. A plan holds one entry for each case."""
        fields = ["op", "gpu", "shape", "cache_format", "world_size"]
        fields += ["backend"] if self.backend and other.backend else []
        return all(getattr(self, field) == getattr(other, field) for field in fields)

    def changes_since(self, old: "Key") -> str:
        before = dict.fromkeys(self.libraries, "not recorded") | old.libraries
        changes = [
            f"{name} was {version} and is {self.libraries.get(name)}"
            for name, version in sorted(before.items())
            if version != self.libraries.get(name)
        ]
        if old.backend != self.backend:
            changes.append("stock's backend was not recorded")
        if old.source != self.source:
            changes.append("the kernel's source has changed")
        return ", ".join(changes)


@dataclass(frozen=True)
class Row:
    """The choice for one token count. The figures are the best candidate's, even if it lost."""

    tokens: int
    config: Config | None  # None: stock
    reason: str = ""
    stock_us: float | None = None
    glmpatch_us: float | None = None
    error: float | None = None  # relative to FP32
    unsettled: bool = False  # stock for want of a verdict: an exception, a crash, the time limit
    layers_us: float | None = None  # whole decoder layers with our kernel, where they were asked
    layers_without_us: float | None = None

    @property
    def why_stock(self) -> str:
        """Never empty, as an empty reason in a receipt means that our kernel runs."""
        reason = self.reason or "no reason is recorded"
        return reason + ("; `glmpatch tune` will try again" if self.unsettled else "")


def row_for(rows: Sequence[Row], tokens: int) -> Row:
    """That of the smallest tuned count that is >= tokens, else the largest."""
    return next((row for row in rows if row.tokens >= tokens), rows[-1])


@dataclass(frozen=True)
class Entry:
    """One op's choices, in ascending order of token count."""

    key: Key
    rows: tuple[Row, ...]
    attempts: int = 1  # runs of tuning that have been started for this key

    @property
    def unsettled(self) -> Row | None:
        """The first row that another run of tuning might change."""
        return next((row for row in self.rows if row.unsettled), None)

    def config_for(self, tokens: int) -> Config | None:
        """None means stock."""
        return row_for(self.rows, tokens).config


# Every layer's adapter looks its op up, and a process runs the code that it started with.
_source_hash = functools.cache(source_hash)


def _default_backends(arch: int, cache_format: str | None) -> dict[str, str]:
    """What vLLM selects by itself, so that asking for the same by name finds the same entry."""
    flashinfer = "flashinfer_mla_sparse" if arch >= 100 else "flashinfer_mla_sparse_sm90"
    return {
        "moe": SHARED_LAYOUT_BACKEND if arch >= 100 else "humming",
        "attention": "flashmla_sparse" if cache_format == "fp8_ds_mla" else flashinfer,
    }


def _ptxas(arch: int) -> str:
    try:
        return ptxas_version(arch)
    except FileNotFoundError:
        return "absent"


@functools.cache
def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "absent"
