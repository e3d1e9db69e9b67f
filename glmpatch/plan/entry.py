"""One op's part of a plan, and the key that says where it holds."""

import functools
import hashlib
import importlib.metadata
import json
from dataclasses import asdict, dataclass
from typing import Any

from glmpatch.plan.ops import Op
from glmpatch.plan.shape import Shape
from glmpatch.plan.source import source_hash

Config = dict[str, Any]
"""A kernel's launch parameters, as JSON holds them: lists, never tuples."""

# torch is left out because vLLM's version pins it.
_LIBRARIES = ("vllm", "triton", "flashinfer-python", "nvidia-cutlass-dsl")


@dataclass(frozen=True)
class Key:
    """Everything that a measurement depends on."""

    op: str
    gpu: str
    shape: dict[str, int]
    cache_format: str | None
    libraries: dict[str, str]
    source: str

    @classmethod
    def current(cls, op: Op, gpu_name: str, shape: Shape, cache_format: str | None) -> "Key":
        """The key under the libraries and kernels that are installed now."""
        return cls(
            op=op.name,
            gpu=gpu_name,
            shape={field: getattr(shape, field) for field in op.shape_fields},
            cache_format=cache_format if op.reads_cache else None,
            libraries={name: _version(name) for name in _LIBRARIES},
            source=_source_hash(op.packages),
        )

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:16]

    def same_case(self, other: "Key") -> bool:
        """Whether only the software can differ. A plan holds one entry for each case."""
        fields = ("op", "gpu", "shape", "cache_format")
        return all(getattr(self, field) == getattr(other, field) for field in fields)

    def changes_since(self, old: "Key") -> str:
        changes = [
            f"{name} was {old.libraries.get(name)} and is {self.libraries.get(name)}"
            for name in sorted(self.libraries | old.libraries)
            if old.libraries.get(name) != self.libraries.get(name)
        ]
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


@dataclass(frozen=True)
class Entry:
    """One op's choices, in ascending order of token count."""

    key: Key
    rows: tuple[Row, ...]

    def config_for(self, tokens: int) -> Config | None:
        """From the smallest tuned count that is >= tokens, else the largest. None means stock."""
        return next((row for row in self.rows if row.tokens >= tokens), self.rows[-1]).config


# Every layer's adapter looks its op up, and a process runs the code that it started with.
_source_hash = functools.cache(source_hash)


@functools.cache
def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "absent"
