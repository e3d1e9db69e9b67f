"""Calls back around the import of chosen modules."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Called with the new module and a function that runs its body.
Around = Callable[[ModuleType, Callable[[], None]], None]


class ImportHook:
    """An entry for `sys.meta_path`. It fires on every import, so a failure cannot be skipped."""

    def __init__(self, is_wanted: Callable[[str], bool], around: Around) -> None:
        self._is_wanted = is_wanted
        self._around = around

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._is_wanted(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec.loader, self._around)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, around: Around) -> None:
        self._loader = loader
        self._around = around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._around(module, lambda: self._loader.exec_module(module))
