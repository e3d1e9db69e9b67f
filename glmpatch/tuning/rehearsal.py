"""Compiles the candidates that tuning tries, for a chip that need not be present.

It runs in a fresh process that imports what a worker does, in the same order, since an import can
change the toolchain: `python -m glmpatch.tuning.rehearsal ARCH SAMPLE REPORT`.
"""

import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import TypeVar

from glmpatch.errors import printable
from glmpatch.ops import OPS
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.tuning.case import Gpu
from glmpatch.tuning.trials import rehearsals

_Item = TypeVar("_Item")
# A worker has these before it loads a kernel of ours.
_IMPORTED_FIRST = ("vllm", "flashinfer")
_MOST_PROCESSES = 16


def rehearse(
    arch: int = 100, sample: int | None = None, environment: Mapping[str, str] | None = None
) -> list[str]:
    """What failed to compile, a line each. `sample` limits the candidates of each op.

    `environment` is the whole of the process's; by default, this one's. Progress goes to stderr.
    """
    variables = dict(os.environ if environment is None else environment)
    search_path = [*filter(None, [variables.get("PYTHONPATH")]), *sys.path]
    variables |= {"PYTHONPATH": os.pathsep.join(search_path), "CUDA_VISIBLE_DEVICES": ""}
    variables["VLLM_LOGGING_LEVEL"] = "ERROR"
    with tempfile.TemporaryDirectory() as scratch:
        report, log = Path(scratch, "report.json"), Path(scratch, "log")
        command = [sys.executable, "-P", "-m", __name__, str(arch), str(sample or 0), str(report)]
        with log.open("wb") as errors:
            code = subprocess.call(command, env=variables, stdout=2, stderr=errors)
        if code:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            return [f"the rehearsal ended with status {code}: {printable(last)}"]
        return json.loads(report.read_bytes())


def spread(items: Sequence[_Item], sample: int) -> list[_Item]:
    """`sample` items at even distances, from the first; all of them for 0."""
    count = min(sample, len(items)) or len(items)
    return [items[index * len(items) // count] for index in range(count)]


def _failure(arch: int, rehearsal: Callable[[], None]) -> str | None:
    from glmpatch_kernels.launching import compile_only

    try:
        with compile_only(arch):
            rehearsal()
    except Exception as error:
        # A compiler's message starts with the source, and ends with the cause.
        return f"{type(error).__name__}: {printable(str(error).strip()[-300:])}"
    return None


def _main(arch: int, sample: int, report: Path) -> None:
    for module in _IMPORTED_FIRST:
        importlib.import_module(module)
    from glmpatch_kernels.launching import compile_only

    cache_format = Gpu("", f"{arch // 10}.{arch % 10}").default_cache_format
    with compile_only(arch):
        every = {op: rehearsals(op, GLM_5_2_RANK, cache_format) for op in OPS}
    failures = []
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))
    # Forked, so that each has this process's imports.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        cases = {op: spread(list({repr(r): r for r in every[op]}.values()), sample) for op in OPS}
        results = {op: pool.map(_failure, repeat(arch), cases[op]) for op in OPS}
        for op, found in results.items():
            failed = [(case, why) for case, why in zip(cases[op], found, strict=True) if why]
            failures += [f"{op} with {case.args}: {why}" for case, why in failed]
            count = f"{len(cases[op]) - len(failed)} of {len(cases[op])}"
            print(f"glmpatch: {op}: {count} candidates compile for sm_{arch}", flush=True)
    report.write_text(json.dumps(failures))


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
