"""`python -m glmpatch_kernels.selfcheck`: each op in Triton's interpreter, against FP32 torch."""

import os
import pkgutil
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec

# Triton reads this when a kernel is defined.
os.environ["TRITON_INTERPRET"] = "1"

import torch

import glmpatch_kernels
from glmpatch_kernels.checking import TOLERANCE


def main() -> int:
    """Runs `cases.self_check` of every kernel package, which yields names and errors."""
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that are masked out
    torch.manual_seed(0)
    failed = False
    print(f"{'kernel':28} error against FP32 (limit {TOLERANCE})")
    for package in pkgutil.iter_modules(glmpatch_kernels.__path__, "glmpatch_kernels."):
        if package.ispkg and find_spec(cases := f"{package.name}.cases"):
            for name, error in import_module(cases).self_check():
                failed |= not error <= TOLERANCE
                verdict = "ok" if error <= TOLERANCE else "WRONG"
                print(f"{name:28} {error:.5f}  {verdict}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
