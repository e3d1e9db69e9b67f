"""Applies a set of patches to vLLM as its modules are imported."""

import gc
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from glmpatch.patching.import_hook import ImportHook
from glmpatch.patching.record import Patch, Target
from glmpatch.patching.wrapping import Wrapping


class Patcher:
    """Checks every target when vLLM is first imported, then wraps each as its module loads.

    It imports none of those modules itself, so it never starts CUDA and changes no import order.
    Unless `required`, patches that fail the check are skipped instead of raising.
    """

    def __init__(self, patches: Sequence[Patch], *, required: bool = True) -> None:
        self.patches = tuple(patches)
        self.state = "pending"
        self._required = required
        self.bypassed: frozenset[str] = frozenset()
        self._replacements = _replacements(patches)
        self._wrappings: dict[tuple[str, str], Wrapping] = {}
        self._hook = ImportHook(self._is_wanted, self._import)

    def install(self) -> None:
        # The hook stays even if the check fails, so that a later import fails too.
        sys.meta_path.insert(0, self._hook)
        if "vllm" in sys.modules:
            self._check()

    def undo(self) -> None:
        sys.meta_path.remove(self._hook)
        while self._wrappings:
            self._wrappings.popitem()[1].undo()
        self.state = "off"

    def bypass(self, names: frozenset[str]) -> None:
        """Leaves out the wrappers of these patches, and of no others."""
        self.bypassed = names
        kept = _replacements([patch for patch in self.patches if patch.name not in names])
        for (module, attribute), wrapping in self._wrappings.items():
            wrapping.use(kept.get(module, {}).get(attribute, []))

    def target_state(self, target: Target) -> str:
        wrapping = self._wrappings.get((target.module, target.attribute))
        if target.replacement is None:
            return "checked"
        if wrapping is None:
            return "not imported"
        return "called" if wrapping.called else "wrapped"

    def _check(self) -> None:
        # Imported here to keep `import glmpatch` quick.
        from glmpatch.patching.checks import IncompatibleVllmError, check_patches, is_loaded

        try:
            check_patches(self.patches)
        except IncompatibleVllmError:
            self.state = "failed" if self._required else "off"
            if self._required:
                raise
            return
        self.state = "applied"
        for name in self._replacements:
            if is_loaded(name):
                self._wrap(sys.modules[name])

    def _is_wanted(self, module: str) -> bool:
        return module.partition(".")[0] == "vllm" or module in self._replacements

    def _import(self, module: ModuleType, run_body: Callable[[], None]) -> None:
        # Collections take a sixth of vLLM's import, which a server's processes do one after
        # another. Stock is left as it is.
        if pauses := self._required and gc.isenabled():
            gc.disable()
        try:
            if self.state == "failed" or (self.state == "pending" and module.__name__ == "vllm"):
                self._check()
            run_body()
        finally:
            if pauses:
                gc.enable()
        if self.state == "applied":
            self._wrap(module)

    def _wrap(self, module: ModuleType) -> None:
        for attribute, replacements in self._replacements.get(module.__name__, {}).items():
            self._wrappings[module.__name__, attribute] = Wrapping(module, attribute, replacements)


def _replacements(patches: Sequence[Patch]) -> dict[str, dict[str, list[str]]]:
    """By module and attribute. Patches may share one, which then wraps once."""
    found: dict[str, dict[str, list[str]]] = {}
    for target in dict.fromkeys(target for patch in patches for target in patch.targets):
        if target.replacement:
            of_module = found.setdefault(target.module, {})
            of_module.setdefault(target.attribute, []).append(target.replacement)
    return found
