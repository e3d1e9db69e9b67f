"""`glmpatch bundle`: a submission/ folder that needs only vLLM on the machine it goes to."""

import argparse
import filecmp
import hashlib
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError, printable
from glmpatch.host import secrets
from glmpatch.patching.activation import checkouts_submission, submission_folder
from glmpatch.plan.store import cache_folder, plan_paths, read_plan
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import resolve
from glmpatch.serving.flags import json_value, words_of
from glmpatch.serving.stored_settings import FILE, baked_file, described
from glmpatch.serving.unsupported import unsupported_lines

if TYPE_CHECKING:
    from glmpatch.serving.settings_file import SettingsFile

_PACKAGES = ("glmpatch", "glmpatch_kernels")
_LAUNCHER_FILES = ("launch_server.sh", "sitecustomize.py", "serve.yaml")
# A wheel keeps the launcher's files inside the package; a bundle has them at its top.
_LEFT_OUT = {"__pycache__", "submission"}
_SHIPPED = Path("glmpatch/plan/shipped")
_PATH = re.compile(r"(file://|~|\.{0,2})/.*|\S+\.(py|jinja|json|ya?ml|pem|crt|key)")
_STAND_IN = "nvidia/GLM-5.2-NVFP4"  # for the node's checkpoint, to check settings against
# Their values may look like paths, but name no file.
_NO_FILES = ("root_path", "disable_access_log_for_endpoints", "served_model_name")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="glmpatch bundle",
        description="Write a self-contained submission/ folder.",
        epilog="The launcher's arguments after -- are baked in too, and win over --settings. "
        "With neither, the settings that were baked in before are kept.",
    )
    add = parser.add_argument
    add(
        "folder",
        type=Path,
        nargs="?",
        metavar="DIR",
        help="writes DIR/submission, or DIR itself if that is its name (default: the checkout's)",
    )
    add("--settings", metavar="FILE", help="bake in what `glmpatch optimize` wrote, or its folder")
    add("--no-settings", action="store_true", help="drop the settings that were baked in before")
    add("--keep-paths", action="store_true", help="the node has the files that the settings name")
    end = argv.index("--") if "--" in argv else len(argv)
    args, words = parser.parse_args(argv[:end]), list(argv[end + 1 :])
    words = words if args.settings is None else [f"--settings={args.settings}", *words]
    if words and args.no_settings:
        parser.error("--no-settings excludes --settings and arguments")
    if not (folder := args.folder or _checkouts_submission()):
        raise GlmpatchError("This glmpatch is no checkout. Name a folder: glmpatch bundle DIR")

    earlier = baked_file()
    keeps = earlier and not (words or args.no_settings)
    words = [f"--settings={earlier}"] if keeps else words
    settings = _to_bake(words, keep_paths=args.keep_paths or bool(keeps)) if words else None
    bundle = write_bundle(folder, settings)
    served = described(settings.arguments, settings.environment) if settings else "the defaults"
    print(f"Wrote {bundle}. Copy it anywhere, and run its launch_server.sh.\nIt serves {served}")
    if keeps:
        print(f"Those settings are kept from {earlier}. To drop them, add --no-settings.")
    elif earlier:
        print(f"That is instead of the settings that {earlier} held.")
    for plan in _users_plans().values():
        print(f"It holds the plan {plan}.")
    return 0


def _to_bake(words: Sequence[str], *, keep_paths: bool) -> "SettingsFile":
    """Those arguments with their files read in, if they can serve on another machine."""
    from glmpatch.serving.settings_file import SettingsFile  # pydantic is slow to import

    args = ServeArgs.parse(words, Env.read({}))  # The node has another shell.
    if args.model or args.port:
        raise GlmpatchError("--model and --port cannot be baked in: MODEL_PATH and PORT name them")
    variables = dict(args.env.variables)
    values: dict[str, object] = dict(variables)
    for each in args.user_flags:
        if secrets.holds_secret(each.words()):
            raise GlmpatchError(
                f"{each.name} holds a secret, which would travel with the folder. Give it on the "
                "node: in a --config file, or for an API key in VLLM_API_KEY."
            )
        if each.dest not in _NO_FILES:
            values[each.name] = [json_value(each._replace(values=(v,))) for v in each.values]
    if secrets.hide_in_json(variables) != variables:
        raise GlmpatchError("A variable of the settings holds a secret. Set it on the node.")
    paths = [f"{name} names {printable(path)}" for name in values for path in _paths(values[name])]
    if paths and not keep_paths:
        raise GlmpatchError(
            f"{paths[0]}, which is not copied. If the node has it at that path, add --keep-paths."
        )
    config = resolve(args.changed(model=_STAND_IN))
    for line in (*args.notes, *unsupported_lines(config.unsupported)):
        print(line)
    for line in paths:
        print(f"{line}, which the node must have.")
    return SettingsFile(arguments=words_of(args.user_flags), environment=variables)


def _paths(value: object) -> Iterator[str]:
    """The strings in a JSON value that name a file here, or are written as paths."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths(item)
    elif isinstance(value, str):
        path = value.rpartition("=")[2]  # as in --lora-modules NAME=PATH
        if _PATH.fullmatch(path) or os.path.exists(path):
            yield path


def write_bundle(folder: Path, settings: "SettingsFile | None" = None) -> Path:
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
            if settings:
                settings.save(draft / FILE)
            if in_place:
                for part in list(draft.iterdir()):
                    if (old := target / part.name).exists():
                        shutil.move(old, scratch)
                    shutil.move(part, old)
                if not settings:
                    (target / FILE).unlink(missing_ok=True)
            else:
                for launcher_file in _LAUNCHER_FILES:
                    shutil.copy(Path(submission_folder(), launcher_file), draft)
                draft.replace(target)
    except OSError as error:
        raise GlmpatchError(f"cannot write {target}: {error.strerror or error}") from error
    return target


def warnings(args: ServeArgs) -> Iterator[str]:
    """How a copy of the checkout's submission/ would differ from what runs here."""
    if (folder := _checkouts_submission()) is None:
        return
    if any((folder / name).is_dir() for name in _PACKAGES) and _is_stale(folder):
        yield (
            f"the copy of the code in {folder} is stale. The checkout's own code runs here, "
            "but run `glmpatch bundle` again before you copy that folder."
        )
    if baked_file() and not args.settings:
        yield (
            f"the settings baked into {folder} are for its copies, and are not used in the "
            f"checkout. To try them here, add --settings {folder}"
        )


def _is_stale(folder: Path) -> bool:
    held = {name for package in _PACKAGES for name in _files(folder / package)}
    code = _code()
    # Plans of the user's may lie beside the shipped ones.
    same_files = {name for name in held if name in code or name.parent != _SHIPPED} == code.keys()
    return not same_files or not all(filecmp.cmp(code[name], folder / name) for name in code)


def _checkouts_submission() -> Path | None:
    return Path(folder).resolve() if (folder := checkouts_submission()) else None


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
