"""Runs the GPU tests and the benchmarks on generated weights, each in a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from glmpatch.cloud.jobs import run_child, save_files

# Each is a module of `bench`, and the first word of its cases. `bench.layers` has all other cases.
_ON_A_RANK = ("step", "serve", "host", "ranks", "node")
_ONLY_IF_NAMED = ("ranks", "node")  # On one GPU their figures are modelled.
_WITH_SERVERS = ("serve", "host", "node")


def commands(cases: Sequence[str], out: Path, *, tests: bool) -> dict[str, list[str]]:
    """Python's arguments for each part that `cases` leaves something to do in."""
    parts = {"tests": ["-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider"]} if tests else {}
    kinds = {case: case.partition("/")[0] for case in cases}
    patterns = {"layers": [case for case in cases if kinds[case].rstrip("*") not in _ON_A_RANK]}
    for name in _ON_A_RANK:
        patterns[name] = [case for case in cases if fnmatchcase(name, kinds[case])]
    for name, chosen in patterns.items():
        if name in _ONLY_IF_NAMED and name not in kinds.values():
            continue
        if chosen or not cases:
            selection = ["--cases", *chosen] if chosen else []
            logs = ["--logs", str(out)] if name in _WITH_SERVERS else []
            parts[name] = ["-m", f"bench.{name}", *selection, *logs, "--out", str(out)]
    return parts


def run(
    project: Path, cases: Sequence[str], *, tests: bool, limit_s: float
) -> tuple[dict[str, int], dict[str, bytes]]:
    """Return each part's exit code and the result files. A part that fails stops no other."""
    deadline, codes = time.monotonic() + limit_s, {}
    with tempfile.TemporaryDirectory() as scratch:
        parts = commands(cases, Path(scratch), tests=tests)
        for done, (name, arguments) in enumerate(parts.items()):
            # No part but the last gets all the time left, so that a hang costs only its own.
            left_s = deadline - time.monotonic()
            share_s = left_s if done == len(parts) - 1 else 0.6 * left_s
            print(f"python {' '.join(arguments)}", flush=True)
            codes[name] = run_child([sys.executable, *arguments], project, project, share_s)
        files = (path for path in Path(scratch).iterdir() if path.is_file())
        return codes, {path.name: path.read_bytes() for path in files}


def save(files: Mapping[str, bytes], home: Path, commit: str) -> None:
    """The container has no git history, so the rows get their commit here."""
    save_files(home, ((name, [_stamped(content, commit)]) for name, content in files.items()))


def commit_of(project: Path) -> str:
    describe = ["git", "-C", str(project), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(describe, capture_output=True, text=True).stdout.strip() or "unknown"
    except OSError:
        return "unknown"


def _stamped(content: bytes, commit: str) -> bytes:
    try:
        rows = [row | {"commit": commit} for row in json.loads(content)]
    except (ValueError, TypeError):
        return content  # Not a list of rows.
    return json.dumps(rows, indent=1).encode() + b"\n"
