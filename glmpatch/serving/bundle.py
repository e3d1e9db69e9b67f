"""`glmpatch bundle`: a submission/ folder that needs only vLLM on the machine it goes to."""

import argparse
import filecmp
import hashlib
import importlib.util
import shutil
import tempfile
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.patching.activation import submission_folder
from glmpatch.plan.store import cache_folder, plan_paths, read_plan

_PACKAGES = ("glmpatch", "glmpatch_kernels")
_LAUNCHER_FILES = ("launch_server.sh", "sitecustomize.py", "serve.yaml")
# A wheel keeps the launcher's files inside the package; a bundle has them at its top.
_LEFT_OUT = {"__pycache__", "submission"}
_SHIPPED = Path("glmpatch/plan/shipped")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        type=Path,
        nargs="?",
        metavar="DIR",
        help="writes DIR/submission, or DIR itself if that is its name (default: the checkout's)",
    )


def run(args: argparse.Namespace) -> int:
    if not (folder := args.folder or _checkouts_submission()):
        raise GlmpatchError("This glmpatch is no checkout. Name a folder: glmpatch bundle DIR")
    print(f"Wrote {write_bundle(folder)}. Copy it anywhere, and run its launch_server.sh.")
    for plan in _users_plans().values():
        print(f"It holds the plan {plan}.")
    return 0


def write_bundle(folder: Path) -> Path:
    """Return the bundle. The checkout's submission/ is filled anew; any other must be empty."""
    target = (folder if folder.name == "submission" else folder / "submission").absolute()
    in_place = target.resolve() == _checkouts_submission()
    contents = _contents()
    try:
        if not in_place and target.exists() and any(target.iterdir()):
            raise GlmpatchError(f"{target} is not empty. Remove it, or name another folder.")
        if any(target.resolve().is_relative_to(_package_folder(name)) for name in _PACKAGES):
            raise GlmpatchError(f"{target} is inside the code that it would hold")
        target.parent.mkdir(parents=True, exist_ok=True)
        # A failure while copying leaves the target as it was.
        with tempfile.TemporaryDirectory(".draft", ".submission-", target.parent) as scratch:
            draft = Path(scratch, "submission")
            for name, source in contents.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, draft / name)
            if in_place:
                for part in list(draft.iterdir()):
                    if (old := target / part.name).exists():
                        shutil.move(old, scratch)
                    shutil.move(part, old)
            else:
                for launcher_file in _LAUNCHER_FILES:
                    shutil.copy(Path(submission_folder(), launcher_file), draft)
                draft.replace(target)
    except OSError as error:
        raise GlmpatchError(f"cannot write {target}: {error.strerror or error}") from error
    return target


def staleness() -> str | None:
    """A warning if the checkout's submission/ was filled with other code than it has now."""
    folder = _checkouts_submission()
    if folder is None or not any((folder / name).is_dir() for name in _PACKAGES):
        return None
    held = {name for package in _PACKAGES for name in _files(folder / package)}
    code = _code()
    # Plans of the user's may lie beside the shipped ones.
    same_files = {name for name in held if name in code or name.parent != _SHIPPED} == code.keys()
    if same_files and all(filecmp.cmp(source, folder / name) for name, source in code.items()):
        return None
    return (
        f"the copy of the code in {folder} is stale. The checkout's own code runs here, "
        "but run `glmpatch bundle` again before you copy that folder."
    )


def _checkouts_submission() -> Path | None:
    root = _package_folder("glmpatch").parent
    folder = Path(submission_folder()).resolve()
    return folder if folder == (root / "submission").resolve() else None


def _contents() -> dict[Path, Path]:
    """Each file's place in a bundle and its source, but for the launcher's own."""
    root = _package_folder("glmpatch").parent
    # Beside an installed package, or at the top of a checkout or bundle.
    licences = [*root.glob("glmpatch-*.dist-info/licenses/LICENSE"), *root.glob("LICENSE")]
    return _code() | _users_plans() | {Path("LICENSE"): each for each in licences[:1]}


def _code() -> dict[Path, Path]:
    return {
        name: path for each in _PACKAGES for name, path in _files(_package_folder(each)).items()
    }


def _files(package: Path) -> dict[Path, Path]:
    files = {path.relative_to(package.parent): path for path in package.rglob("[!.]*")}
    return {
        name: path
        for name, path in files.items()
        if path.is_file() and _LEFT_OUT.isdisjoint(name.parts)
    }


def _users_plans() -> dict[Path, Path]:
    """GLMPATCH_PLAN and the cache's plan, named so that they are searched before those shipped."""
    paths = dict.fromkeys([plan_paths()[0], cache_folder() / "plan.json"])
    return {
        _SHIPPED / f"{order}-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.json": path
        for order, path in enumerate(paths)
        if read_plan(path)
    }


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise GlmpatchError(
            f"{name} cannot be imported. In a checkout, put kernels/ on PYTHONPATH."
        )
    return Path(spec.origin).resolve().parent
