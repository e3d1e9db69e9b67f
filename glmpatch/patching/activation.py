"""Turns the patches on and off for this process and for those it starts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from glmpatch.envs import Env
from glmpatch.patching import builtin, receipts
from glmpatch.patching.patcher import Patcher
from glmpatch.patching.record import Patch
from glmpatch.patching.settings import selected

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_BESIDE_THE_PACKAGE = os.path.join(os.path.dirname(_PACKAGE), "submission")

_declared: Sequence[Patch] = ()
_patcher: Patcher | None = None
# PYTHONPATH before and after activation.
_python_path: tuple[str | None, str] = (None, "")


def submission_folder() -> str:
    """The folder of launch_server.sh and the start-up hook: in a wheel, a bundle or a checkout."""
    for folder in (os.path.join(_PACKAGE, "submission"), os.path.dirname(_PACKAGE)):
        if os.path.isfile(os.path.join(folder, "launch_server.sh")):
            return folder
    return _BESIDE_THE_PACKAGE


def checkouts_submission() -> str | None:
    """That folder, if this code is a checkout's."""
    return _BESIDE_THE_PACKAGE if submission_folder() == _BESIDE_THE_PACKAGE else None


def activate(patches: Sequence[Patch], hooks: Sequence[Patch] = ()) -> None:
    """`hooks` are applied like the built-in ones: as given, and with no entry in the status."""
    global _declared, _patcher, _python_path
    env = Env.read()
    chosen = selected(patches, env)
    wanted = (*chosen, *builtin.hooks(), *hooks)
    _declared = patches
    if _patcher and _patcher.patches == wanted and _patcher.state != "failed":
        return
    deactivate()
    before = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = _with_hook(before)
    _python_path = before, os.environ["PYTHONPATH"]
    _patcher = Patcher(wanted, required=bool(chosen))
    _patcher.install()
    if env.secrets:
        from glmpatch.host.log_secrets import hide_in_log

        hide_in_log(env.secrets)


def deactivate() -> None:
    global _patcher
    if _patcher is None:
        return
    _patcher.undo()
    _patcher = None
    receipts.clear()
    before, after = _python_path
    current = os.environ.pop("PYTHONPATH", None)
    # In a child that inherited the hook, or after another's change, take only the hook away.
    restored = before if current == after != before else _without_hook(current) or None
    if restored is not None:
        os.environ["PYTHONPATH"] = restored


def is_applied(name: str) -> bool:
    """Whether that patch is on in this process and has passed its checks."""
    return _state(name) == "applied"


def bypass(*names: str) -> None:
    """Stops calling these patches' wrappers. What they have already changed stays."""
    assert _patcher
    _patcher.bypass(_patcher.bypassed.union(names))


@contextmanager
def bypassed(names: Sequence[str]) -> Iterator[None]:
    assert _patcher
    before = _patcher.bypassed
    bypass(*names)
    try:
        yield
    finally:
        _patcher.bypass(before)


def status() -> dict[str, dict[str, Any]]:
    report = {}
    for patch in _declared:
        state = _state(patch.name)
        report[patch.name] = {
            "state": state,
            "reason": patch.reason,
            "remove_when": patch.remove_when,
            "targets": {
                str(target): _patcher.target_state(target)
                if _patcher and state == "applied"
                else state
                for target in patch.targets
            },
            **receipts.activity(patch.name),
        }
    return report


def _state(name: str) -> str:
    if _patcher and any(patch.name == name for patch in _patcher.patches):
        return _patcher.state
    return "off"


def _without_hook(path: str | None) -> str:
    hook = submission_folder()
    return os.pathsep.join(entry for entry in (path or "").split(os.pathsep) if entry != hook)


def _with_hook(path: str | None) -> str:
    # First, because Python runs only the first sitecustomize that it finds.
    return os.pathsep.join(filter(None, [submission_folder(), _without_hook(path)]))
