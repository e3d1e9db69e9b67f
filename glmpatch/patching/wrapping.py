"""Replaces one function or method, and puts it back."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Wrapping:
    """Puts a stand-in for `attribute` in a loaded module.

    The stand-in imports the replacements at its first call. So a process that never runs the
    target never imports a kernel, and no replacement is imported while vLLM is half loaded.
    The first replacement is the innermost.
    """

    def __init__(self, module: ModuleType, attribute: str, replacements: Sequence[str]) -> None:
        *classes, self._name = attribute.split(".")
        self._owner: Any = functools.reduce(getattr, classes, module)
        self._inherited = self._name not in vars(self._owner)
        self._stored = inspect.getattr_static(self._owner, self._name)
        self._replacements = replacements
        self._call: Callable[..., Any] = self._first_call
        self.called = False

        self._original, rewrap = _take_apart(self._stored)
        original, compiler = self._original, sys.modules.get("torch.compiler")

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            # No patch covers a compiled model, and torch.compile could not trace the import.
            if compiler is not None and compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            return self._call(*args, **kwargs)

        self._installed = rewrap(stand_in)
        setattr(self._owner, self._name, self._installed)
        # `from module import function` made copies of the name. A target that is itself such a
        # copy stands for that one module only.
        self._has_copies = not classes and self._original.__module__ == module.__name__
        self._package = module.__name__.partition(".")[0]
        self._rebind_copies(self._stored, self._installed)

    def use(self, replacements: Sequence[str]) -> None:
        """From the next call on."""
        if replacements != self._replacements:
            self._replacements, self._call = replacements, self._first_call

    def undo(self) -> None:
        # Whoever still holds the stand-in, or has wrapped it in turn, now gets the original.
        self._call = self._original
        if vars(self._owner).get(self._name) is self._installed:
            if self._inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._stored)
        self._rebind_copies(self._installed, self._stored)

    def _first_call(self, *args: Any, **kwargs: Any) -> Any:
        call = self._original
        for replacement in self._replacements:
            module, _, factory = replacement.partition(":")
            call = getattr(importlib.import_module(module), factory)(call)
        self._call, self.called = call, True
        return call(*args, **kwargs)

    def _rebind_copies(self, old: object, new: object) -> None:
        if not self._has_copies:
            return
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] == self._package and module is not None:
                # Plain attribute access would make a lazy module load.
                names = object.__getattribute__(module, "__dict__")
                names.update({name: new for name, value in list(names.items()) if value is old})


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of an instance or a module for a while."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)


def _take_apart(stored: Any) -> tuple[Any, Callable[[Any], object]]:
    """The plain function in a class attribute, and how to store another in the same way."""
    if isinstance(stored, staticmethod | classmethod):
        return stored.__func__, type(stored)
    if isinstance(stored, property):
        return stored.fget, stored.getter
    return stored, lambda function: function
