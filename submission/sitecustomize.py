"""Activates glmpatch in every Python process that has this folder first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_next_sitecustomize() -> None:
    """Python runs only the first sitecustomize on its path, so run the one that this one hides."""
    entries = [os.path.abspath(entry) for entry in sys.path]
    later = entries[entries.index(_HERE) + 1 :] if _HERE in entries else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _put_packages_on_path() -> None:
    """They are one up in a checkout, two up in a wheel, and in this folder in a bundle."""
    parent, name = os.path.split(_HERE)
    kernels = os.path.join(parent, "kernels")
    if name == "submission" and os.path.isdir(os.path.join(kernels, "glmpatch_kernels")):
        # Ahead of this folder, where `glmpatch bundle` may have left an older copy.
        entries = [*map(os.path.abspath, sys.path), _HERE]
        position = entries.index(_HERE)
        sys.path[position:position] = [parent, kernels]
    elif os.path.basename(parent) == "glmpatch" and os.path.isfile(f"{parent}/__init__.py"):
        sys.path.append(os.path.dirname(parent))


def _activate() -> None:
    _put_packages_on_path()
    try:
        import glmpatch  # noqa: F401
    except (Exception, SystemExit) as error:
        # Python would print an exception from here and carry on, with vLLM unpatched.
        message = error if isinstance(error, SystemExit) else f"glmpatch: cannot start: {error!r}"
        print(message, file=sys.stderr, flush=True)
        os._exit(1)


try:
    _run_next_sitecustomize()
finally:
    # A tool of the system may run on a Python that is too old for vLLM and for us.
    if sys.version_info >= (3, 11):  # noqa: UP036
        _activate()
