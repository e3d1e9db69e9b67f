"""What a patch declares. Records name code by strings, so declaring one imports nothing."""

from dataclasses import dataclass

from glmpatch.patching.features import Feature


@dataclass(frozen=True)
class Target:
    """A function or method that a patch wraps or relies on.

    Attributes:
        module: The module that holds it.
        attribute: "function" or "Class.method". A target that is only checked may be a class.
        parameters: Its parameter names, in order. A leading `self` or `cls` may be left out.
        replacement: "module:factory". The target's first call imports that module and calls
            `factory(original)` for the new callable. With None the target is only checked.
    """

    module: str
    attribute: str
    parameters: tuple[str, ...]
    replacement: str | None = None

    def __str__(self) -> str:
        return f"{self.module}:{self.attribute}"


@dataclass(frozen=True)
class Patch:
    """One switchable change to vLLM.

    `remove_when` says what would make it unnecessary. Beside an `unsupported` feature it leaves
    the work to stock: the dry run says so, and its adapter asks `Features.refusal`.
    """

    name: str
    reason: str
    targets: tuple[Target, ...]
    remove_when: str
    default_on: bool = True
    unsupported: frozenset[Feature] = frozenset()
