"""`glmpatch bundle DIR`: a submission/ folder that needs only vLLM on the machine it goes to."""

import argparse
import importlib.util
import shutil
import tempfile
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.patching.activation import submission_folder

_PACKAGES = ("glmpatch", "glmpatch_kernels")
_LAUNCHER_FILES = ("launch_server.sh", "sitecustomize.py", "serve.yaml")
# A wheel keeps the launcher's files inside the package; a bundle has them at its top.
_LEFT_OUT = shutil.ignore_patterns("__pycache__", "*.pyc", "submission")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        type=Path,
        metavar="DIR",
        help="writes DIR/submission, or DIR itself if that is its name",
    )


def run(args: argparse.Namespace) -> int:
    print(f"Wrote {write_bundle(args.folder)}. Copy it anywhere, and run its launch_server.sh.")
    return 0


def write_bundle(folder: Path) -> Path:
    """Return the new folder. It appears whole or not at all, and replaces nothing."""
    target = (folder if folder.name == "submission" else folder / "submission").absolute()
    sources = {name: _package_folder(name) for name in _PACKAGES}
    try:
        if target.exists() and any(target.iterdir()):
            raise GlmpatchError(f"{target} is not empty. Remove it, or name another folder.")
        if any(target.resolve().is_relative_to(source) for source in sources.values()):
            raise GlmpatchError(f"{target} is inside the code that it would hold")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, "submission")
            for name, source in sources.items():
                shutil.copytree(source, draft / name, ignore=_LEFT_OUT)
            for name in _LAUNCHER_FILES:
                shutil.copy(Path(submission_folder(), name), draft)
            for notice in _licence(sources["glmpatch"].parent)[:1]:
                shutil.copy(notice, draft)
            draft.replace(target)
    except OSError as error:
        raise GlmpatchError(f"cannot write {target}: {error.strerror or error}") from error
    return target


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise GlmpatchError(
            f"{name} cannot be imported. In a checkout, put kernels/ on PYTHONPATH."
        )
    return Path(spec.origin).resolve().parent


def _licence(root: Path) -> list[Path]:
    """Beside an installed package, or at the top of a checkout or bundle."""
    return [*root.glob("glmpatch-*.dist-info/licenses/LICENSE"), *root.glob("LICENSE")]
