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


def _activate() -> None:
    # The package is in this folder in a bundle, one up in a checkout, and two up in a wheel.
    for levels in (".", "..", "../.."):
        root = os.path.normpath(os.path.join(_HERE, levels))
        if os.path.isfile(os.path.join(root, "glmpatch", "__init__.py")):
            folders = (root, os.path.join(root, "kernels")) if levels == ".." else (root,)
            sys.path += [folder for folder in folders if folder not in sys.path]
            break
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
