"""Compiles the candidates that tuning tries, for a chip that need not be present.

It runs in a fresh process that imports what a worker does, in the same order, since an import can
change the toolchain: `python -m glmpatch.tuning.rehearsal ARCH SAMPLE REPORT`.
"""

import importlib
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from glmpatch.errors import printable
from glmpatch.host.gpus import Gpu
from glmpatch.host.process_group import process_group
from glmpatch.ops import OPS
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.tuning.trials import rehearsals

_Item = TypeVar("_Item")
# A worker has these before it loads a kernel of ours.
_IMPORTED_FIRST = ("vllm", "flashinfer")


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
        with (
            log.open("wb") as errors,
            process_group(command, variables, grace_s=0, output=2, errors=errors) as child,
        ):
            code = child.wait()
        if code:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            return [f"the rehearsal ended with status {code}: {printable(last)}"]
        return json.loads(report.read_bytes())


def spread(items: Sequence[_Item], sample: int) -> list[_Item]:
    """`sample` items at even distances, from the first; all of them for 0."""
    count = min(sample, len(items)) or len(items)
    return [items[index * len(items) // count] for index in range(count)]


def _main(arch: int, sample: int, report: Path) -> None:
    for module in _IMPORTED_FIRST:
        importlib.import_module(module)
    from glmpatch.ops.testbed.compiling import Compiler
    from glmpatch_kernels.launching import compile_only

    cache_format = Gpu("", arch // 10, total_bytes=0).default_cache_format
    failures = []
    with compile_only(arch), Compiler(has_no_gpu=True) as compiler:
        every = {op: rehearsals(op, GLM_5_2_RANK, cache_format) for op in OPS}
        cases = {op: spread(list({repr(r): r for r in every[op]}.values()), sample) for op in OPS}
        for op, futures in {op: compiler.start(cases[op]) for op in OPS}.items():
            found = zip(cases[op], (future.result() for future in futures), strict=True)
            failed = [f"{op} with {case.args}: {why}" for case, why in found if why]
            failures += failed
            count = f"{len(cases[op]) - len(failed)} of {len(cases[op])}"
            print(f"glmpatch: {op}: {count} candidates compile for sm_{arch}", flush=True)
    report.write_text(json.dumps(failures))


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
