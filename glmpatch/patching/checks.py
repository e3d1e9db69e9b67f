"""Checks that the installed vLLM is the one that the patches were written for."""

import ast
import gc
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from glmpatch.errors import GlmpatchError
from glmpatch.patching.record import Patch, Target
from glmpatch.patching.source import Function, SourceIndex, parameter_names, source_file

VLLM_VERSION = "0.35.0"


class IncompatibleVllmError(GlmpatchError):
    """The installed vLLM cannot be patched. Nothing has been changed."""


def installed_vllm_version() -> str | None:
    """The version of the vLLM that Python would import, without any "+cu130" suffix."""
    node = SourceIndex().find("vllm._version", "__version__")
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
        return str(node.value.value).partition("+")[0]
    return "of an unknown version" if source_file("vllm") else None


def is_loaded(module: str) -> bool:
    """Whether the module's body has run to its end."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return module in sys.modules and not getattr(spec, "_initializing", False)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Syntax trees have no cycles, and searching them for some would double a check's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def check_patches(patches: Sequence[Patch]) -> None:
    """Raise one error that names a wrong version or every moved target. Imports nothing."""
    version = installed_vllm_version()
    if version is None:
        raise IncompatibleVllmError(
            f"vLLM is not installed for {sys.executable}. Install vllm=={VLLM_VERSION}."
        )
    if version != VLLM_VERSION:
        raise IncompatibleVllmError(
            f"found vLLM {version}, but the patches are for {VLLM_VERSION}. "
            f"Install vllm=={VLLM_VERSION}, or set GLMPATCH=off to run stock vLLM."
        )
    index = SourceIndex()
    problems = {
        (str(target), problem): f"\n  {target} {problem} (patch {patch.name})"
        for patch in patches
        for target in patch.targets
        if (problem := _problem(target, index))
    }.values()  # Patches may share a target.
    if problems:
        raise IncompatibleVllmError(
            f"this vLLM differs from the {VLLM_VERSION} release, so no patch was applied:"
            f"{''.join(problems)}\nReinstall it, or set GLMPATCH=off to run stock vLLM."
        )


def _problem(target: Target, index: SourceIndex) -> str | None:
    try:
        found = _parameters(target.module, target.attribute, index)
    except AttributeError:
        return "is missing"
    if found is None:
        return "is not a function, so it cannot be wrapped" if target.replacement else None
    if _comparable(found) != _comparable(target.parameters):
        return f"takes ({', '.join(found)}), not ({', '.join(target.parameters)})"
    if target.replacement:
        module, _, factory = target.replacement.partition(":")
        try:
            _parameters(module, factory, index)
        except AttributeError:
            return f"has no replacement {target.replacement}"
    return None


def _parameters(module: str, attribute: str, index: SourceIndex) -> tuple[str, ...] | None:
    """A function's parameter names, None for anything else, or AttributeError.

    A module that is loaded may have been changed since, so there the live object counts.
    """
    if loaded := is_loaded(module):
        live: object = sys.modules[module]
        for name in attribute.split("."):
            live = getattr(live, name)
        if inspect.isroutine(live):
            parameters = inspect.signature(live).parameters
            # A wrapper that takes only *args and **kwargs says nothing: ask the source.
            if any(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
                return tuple(parameters)
    node = index.find(module, attribute)
    if node is None and not loaded:
        raise AttributeError(attribute)
    return parameter_names(node) if isinstance(node, Function) else None


def _comparable(parameters: Iterable[str]) -> list[str]:
    names = [name.lstrip("*") for name in parameters]
    return names[1:] if names[:1] in (["self"], ["cls"]) else names
