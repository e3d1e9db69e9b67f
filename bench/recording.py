"""Choosing cases, and keeping their results: one JSON list of rows for each benchmark and GPU."""

import argparse
import functools
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import Any

from glmpatch.cloud.kernel_job import commit_of
from glmpatch.envs import Env
from glmpatch.host.files import make_writable, write_json

Row = dict[str, Any]
FORMAT = 1
ROOT = Path(__file__).parents[1]
_SHOWN = {
    "interval": " ({speedup_low:.2f} to {speedup_high:.2f}, {interval})",
    "floor_us": "  floor {floor_us:9.1f}",
    "modelled": "  (modelled)",
}


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB")
    add_out(result)
    return result


def add_out(parser: argparse.ArgumentParser) -> None:
    """A folder that takes no files is refused now, and not once there are results to lose."""
    default = str(ROOT / "bench" / "results")  # argparse converts a default only if it is text
    parser.add_argument("--out", type=_writable, default=default, metavar="DIR")


def _writable(folder: str) -> Path:
    return make_writable(Path(folder))


def matching(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    every = list(names)
    found = [name for name in every if any(fnmatchcase(name, glob) for glob in globs)]
    if not found:
        print(f"No case here matches {' '.join(globs)}. There are: {', '.join(every)}.")
    return found


def comparison(case: str, stock_us: Sequence[float], ours_us: Sequence[float]) -> Row:
    """Medians, and each variant's spread as (largest - smallest) / median."""
    row: Row = {"case": case}
    for variant, samples in (("stock", stock_us), ("glmpatch", ours_us)):
        middle = statistics.median(samples)
        row[f"{variant}_us"] = round(middle, 2)
        row[f"{variant}_spread"] = round((max(samples) - min(samples)) / middle, 4)
    return row


def show(row: Row) -> None:
    line = f"{row['case']:24} stock {row['stock_us']:9.1f} us  ours {row['glmpatch_us']:9.1f}"
    line += f"  {row['stock_us'] / row['glmpatch_us']:5.2f}x"
    for key, form in _SHOWN.items():
        line += form.format(**row) if row.get(key) else ""
    print(line, flush=True)


def record(folder: Path, benchmark: str, gpu: str, row: Row) -> None:
    show(row)
    save(folder, benchmark, gpu, [row])


def results_file(folder: Path, benchmark: str, gpu: str) -> Path:
    slug = re.sub(r"[^a-z0-9]+", "-", gpu.lower().removeprefix("nvidia ")).strip("-")
    return folder / f"{benchmark}-{slug}.json"


@functools.cache  # Once a row is recorded, git finds the tree dirty.
def stamp() -> Row:
    """What every row carries. GLMPATCH_COMMIT serves a copy that has no git history."""
    return {"format": FORMAT, "commit": Env.read().commit or commit_of(ROOT)}


def save(folder: Path, benchmark: str, gpu: str, rows: Sequence[Row]) -> None:
    """Replace these cases in the GPU's file, and keep its others."""
    path = results_file(folder, benchmark, gpu)
    versions = {name: version(name) for name in ("vllm", "torch", "triton")}
    common = stamp() | {"gpu": gpu, "versions": versions}
    kept = {row["case"]: row for row in json.loads(path.read_bytes())} if path.exists() else {}
    write_json(path, list((kept | {row["case"]: row | common for row in rows}).values()))
