"""`glmpatch report`: one file that tells how glmpatch did on this machine, fit to be sent."""

import argparse
import contextlib
import os
import platform
import re
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark.conditions import PACKAGES, installed_versions, our_variables
from glmpatch.evaluation.target import RECEIPTS_SUFFIX
from glmpatch.host import secrets
from glmpatch.host.files import UnreadableFileError, read_json, write_json
from glmpatch.host.gpus import visible_gpus
from glmpatch.plan.store import plan_paths
from glmpatch.serving.flags import parse_flags, words_of
from glmpatch.serving.registry import running_nodes
from glmpatch.tuning.tuner import log_of

_FORMAT = "glmpatch-report/1"
_RUNS = Path("runs")
# Never a recording or a server's log: those hold prompts and answers.
_RESULTS = ("verify.json", "results.json", "search.json", "accuracy.json", f"*{RECEIPTS_SUFFIX}")
_PACKAGES = (*PACKAGES, "flashinfer-cubin", "nvidia-cutlass-dsl", "transformers")
_TEMPLATE_FLAGS = ("--chat-template", "--default-chat-template-kwargs")
_OUTPUT_LINES = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        type=Path,
        metavar="DIR",
        help="the --out of verify, bench, optimize or accuracy (default: each folder in runs/)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("glmpatch-report.json"),
        metavar="FILE",
        help="default: %(default)s",
    )


def run(args: argparse.Namespace) -> int:
    _check_replaceable(args.out)
    runs = {str(folder): _run_files(folder) for folder in args.runs or sorted(_RUNS.glob("*/"))}
    if args.runs and (empty := [name for name, files in runs.items() if not files]):
        raise GlmpatchError(f"{empty[0]} is no folder with results of verify, bench or optimize.")
    report: dict[str, Any] = {
        "date": time.strftime("%Y-%m-%d"),
        "versions": {"python": platform.python_version(), **installed_versions(_PACKAGES)},
        "machine": {
            "system": platform.platform(),
            "cpus": os.cpu_count(),
            "gpus": [gpu._asdict() for gpu in visible_gpus()],
            "driver": _nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader")[:1],
            "topology": _nvidia_smi("topo", "-m"),
        },
        "variables": our_variables(),
        "plans": [_plan(path) for path in plan_paths() if path.exists() or log_of(path).exists()],
        "servers": [
            {"ready": node.is_ready(), "fallback": node.fallback(), "receipts": node.receipts()}
            for node in running_nodes()
        ],
        "runs": [{"folder": name, "files": files} for name, files in runs.items() if files],
    }
    cleaned = secrets.hide_in_results(_cleaned(report, secrets.known_secrets()))
    write_json(args.out, {"format": _FORMAT} | cleaned)
    counts = ", ".join(f"{part}: {len(report[part])}" for part in ("plans", "servers", "runs"))
    print(f"Wrote {args.out} ({counts}). Nothing has been sent.")
    print("It holds no key, prompt or answer, but it does name your model's path and any URL.")
    return 0


def _check_replaceable(path: Path) -> None:
    with contextlib.suppress(UnreadableFileError):
        if not path.exists() or read_json(path, "report").get("format") == _FORMAT:
            return
    raise GlmpatchError(f"{path} exists and is no report, so it stays. Give another --out.")


def _nvidia_smi(*words: str) -> list[str]:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        text = subprocess.check_output(["nvidia-smi", *words], text=True, timeout=60)
        return re.sub(r"\x1b\[\d+m", "", text).splitlines()  # It underlines its header.
    return []


def _plan(path: Path) -> dict[str, Any]:
    def lines(file: Path) -> list[str]:
        return file.read_text(errors="replace").splitlines() if file.exists() else []

    log = log_of(path)
    output = lines(log.with_name(f"{log.name}.out"))[-_OUTPUT_LINES:]
    return {"path": str(path), "plan": _content(path), "log": lines(log), "output": output}


def _run_files(folder: Path) -> dict[str, Any]:
    return {path.name: _content(path) for name in _RESULTS for path in sorted(folder.glob(name))}


def _content(path: Path) -> dict[str, Any]:
    """A damaged file is news too, and must not stop the rest."""
    try:
        return read_json(path, "file")
    except UnreadableFileError as error:
        return {"unreadable": str(error)}


def _cleaned(value: Any, known: Sequence[str], key: str = "", own: bool = False) -> Any:
    """Files of earlier releases may hold keys. `own`: this is below a run on the user's prompts."""
    if isinstance(value, dict):
        own |= isinstance(settings := value.get("settings"), dict) and bool(settings.get("prompts"))
        return {_cleaned(k, known): _cleaned(v, known, k, own) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item, known, "", own) for item in value]
    if not isinstance(value, str):
        return value
    if key == "error" and own and "From its log:" not in value:  # A start has met no prompt.
        return "It failed. The message is left out, since it may quote a prompt."
    if key == "arguments":
        value = _arguments(value)
    return secrets.hide(value, known).replace(os.path.join(Path.home(), ""), "~/")


def _arguments(text: str) -> str:
    with contextlib.suppress(ValueError, GlmpatchError):
        given = parse_flags(shlex.split(text), refuse_unknown=False)
        kept = [
            each._replace(values=()) if each.option in _TEMPLATE_FLAGS else each for each in given
        ]
        return shlex.join(secrets.hide_in_results(words_of(kept)))
    return secrets.HIDDEN
