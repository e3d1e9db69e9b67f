"""Runs one of the project's scripts on the node, with its files taken there and brought home."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from glmpatch.cloud.settings import assumed_kind, dollars, positive
from glmpatch.envs import ASSUME
from glmpatch.errors import GlmpatchError
from glmpatch.host.files import make_writable, replace_file
from glmpatch.host.gpus import NODE_GPUS

# Each takes a file, or an earlier run's folder that holds a file of this name.
_FILE_OPTIONS = {
    "--prompts": "",
    "--reference": "reference.json",
    "--calibration": "reference.json",
    "--baseline": "results.json",
}
_ELSEWHERE = ("--url", "--no-server", "--model", "--port", "--record", "--")
_STOP_GRACE_S = 70
LIMIT_S = 120 * 60
_DEFAULT_BUDGET = "--minutes=240"
# What `optimize` gets beyond its budget, to stop its server and keep its results; and Modal's cap.
_SPARE_S, _LONGEST_S = 10 * 60, 24 * 3600


@dataclass(frozen=True)
class Job:
    """`name` is its folder on the volume. `words` may name the `inputs`, which it starts beside."""

    script: str
    name: str
    words: list[str]
    inputs: dict[str, bytes]
    limit_s: int = LIMIT_S


def as_typed(words: Sequence[str], argv: Sequence[str]) -> list[str]:
    """An entry point's words, with the `--` that Modal's command line has taken out."""
    typed = list(argv[-len(words) - 1 :])
    return typed if "--" in typed else list(words)


def describe(script: str, words: Sequence[str]) -> tuple[Job, Path]:
    """Turn the operator's arguments into a job, and the local folder for its results."""
    if refused := [name for word in words if (name := word.partition("=")[0]) in _ELSEWHERE]:
        raise GlmpatchError(
            f"{refused[0]} does not apply on Modal. Name the model in GLMPATCH_MODAL_MODEL, and "
            "vLLM's arguments in GLMPATCH_MODAL_ARGS. The recording comes home as reference.json."
        )
    parser = argparse.ArgumentParser(prog=script, add_help=False, allow_abbrev=False)
    for option in (*_FILE_OPTIONS, "--out"):
        parser.add_argument(option)
    known, rest = parser.parse_known_args(words)
    inputs = {}
    for option, in_folder in _FILE_OPTIONS.items():
        value = getattr(known, option[2:])
        if value is not None and (option, value) != ("--baseline", "stock"):
            value = os.path.join(value, in_folder) if os.path.isdir(value) else value
            name = f"input-{option[2:]}{Path(value).suffix}"
            inputs[name], value = _read(option, value), name
        rest += [] if value is None else [f"{option}={value}"]
    rest, limit_s = _budgeted(rest) if script == "optimize.py" else (rest, LIMIT_S)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    home = make_writable(Path(known.out or f"runs/modal-{Path(script).stem}-{stamp}"))
    # The same --out names the same folder on the volume, so that a sweep resumes.
    digest = hashlib.sha256(os.fsencode(home.resolve())).hexdigest()[:8]
    name = re.sub(r"[^\w-]", "_", home.name, flags=re.ASCII)
    return Job(script, f"{name}-{digest}", rest, inputs, limit_s), home


def _budgeted(words: list[str]) -> tuple[list[str], int]:
    """The words of `optimize` with a budget among them, and the function's limit for it."""
    parser = argparse.ArgumentParser(prog="optimize.py", add_help=False, allow_abbrev=False)
    for option in ("--minutes", "--dollars"):
        parser.add_argument(option)
    parser.add_argument("--price-per-hour", default=str(dollars(NODE_GPUS, 3600)))
    budget = parser.parse_known_args(words)[0]
    if budget.minutes is not None:
        seconds = 60 * positive(budget.minutes, "--minutes")
    elif budget.dollars is not None:
        price = positive(budget.price_per_hour, "--price-per-hour")
        seconds = 3600 * positive(budget.dollars, "--dollars") / price
    else:
        return _budgeted([*words, _DEFAULT_BUDGET])
    if seconds + _SPARE_S > _LONGEST_S:
        raise GlmpatchError("Modal ends a function after 24 hours. Give a smaller budget.")
    return words, round(seconds) + _SPARE_S


def _read(option: str, value: str) -> bytes:
    if "://" in value:
        raise GlmpatchError(f"The node has no network, so {option} must be a file, not a URL.")
    try:
        return Path(value).read_bytes()
    except OSError as error:
        raise GlmpatchError(f"Cannot read {value}: {error.strerror}.") from error


def stage(job: Job, runs: Path) -> Job:
    """Put the inputs on the volume, and return the job without them."""
    folder = make_writable(runs / job.name)
    for name, content in job.inputs.items():
        (folder / name).write_bytes(content)
    return replace(job, inputs={})


def run(
    job: Job,
    *,
    project: Path,
    runs: Path,
    model: Path,
    vllm_args: Sequence[str],
    limit_s: float,
    dry_for: str | None = None,
) -> int:
    """Return the script's exit code.

    `dry_for` names a kind of GPU. Then none is needed: the run only checks all input, and whether
    the model fits a node of those.
    """
    options = [f"--model={model}", "--out=.", "--", *vllm_args]
    argv = [sys.executable, str(project / job.script), *job.words, *options]
    variables = {"DRY_RUN": "0"}
    if dry_for:
        variables = {"DRY_RUN": "1", ASSUME: assumed_kind(dry_for)}
    return run_child(argv, project, runs / job.name, limit_s, variables)


def run_child(
    argv: Sequence[str],
    project: Path,
    folder: Path,
    limit_s: float,
    variables: Mapping[str, str] | None = None,
) -> int:
    """Run `argv` in `folder`. When time is up it is asked to stop, and the result is 124."""
    from glmpatch.host.process_group import process_group

    # Replaced, not extended: Modal's folder may hold a kernels.py that hides Hugging Face's.
    path = os.pathsep.join([str(project), str(project / "kernels")])
    environment = {**os.environ, "PYTHONPATH": path, **(variables or {})}
    argv = ["env", f"--chdir={folder}", *argv]
    with process_group(argv, environment, grace_s=_STOP_GRACE_S) as child:
        try:
            return child.wait(max(0, limit_s))
        except subprocess.TimeoutExpired:
            print(f"glmpatch: stopped after {limit_s / 60:.0f} minutes", file=sys.stderr)
            return 124


def save_files(home: Path, files: Iterable[tuple[str, Iterable[bytes]]]) -> None:
    """Write each (remote path, chunks) into `home`, replacing a file only once it is whole."""
    for remote, chunks in files:
        replace_file(home / PurePosixPath(remote).name, chunks)
    print(f"The results are in {home}")
