"""SASS instructions a weight in the MoE decode kernels' main loops on sm_100. It needs no GPU.

These are counts, not times.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import triton

from bench import recording
from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import exit_code_of
from glmpatch_kernels import toolchain
from glmpatch_kernels.launching import compile_only
from glmpatch_kernels.nvfp4_moe import cases
from glmpatch_kernels.nvfp4_moe.config import MoeConfig, candidates

_ARCH, _HIDDEN = 100, 6144
_TOKENS = (4, 16, 64)  # 1, 4 and 16 requests with 3 drafts
_CONVERSION = "F2FP.BF16.E2M1"  # of two weights
_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]+)\*/\s+(.*?)\s*;", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)$")


class Case(NamedTuple):
    kernel: str
    tokens: int
    config: MoeConfig


def _cases() -> Iterator[tuple[str, Case]]:
    """Each kernel that tuning tries, named by the settings that shape its code."""
    for tokens in _TOKENS:
        for each in candidates(tokens, _ARCH):
            up = f"rows{each.up_rows}_warps{each.up_warps}"
            down = f"tiles{each.down_tiles}_warps{each.down_warps}_chunk{each.down_chunk}"
            shapes = {"down_gemv": f"t{tokens}_{down}_sets{each.down_sets}"}
            if each.down_cute:
                shapes = {"down_cute": f"t{tokens}_warps{each.down_warps}"}
            if each.up_stages:
                shapes["gate_up_cute"] = f"{up}_stages{each.up_stages}"
            else:
                shapes["gate_up_gemv"] = f"{up}_chunk{each.up_chunk}"
            for kernel, shape in shapes.items():
                yield f"instructions/{kernel}/{shape}", Case(kernel, tokens, each)


# The first config with a name stands for it, and is the one with the other kernels at their base.
CASES = dict(reversed(list(_cases())))


def count(case: Case) -> recording.Row:
    with tempfile.TemporaryDirectory() as folder:
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", _cubin(case, folder)]
        dump = subprocess.check_output(command, text=True)
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", dump))
    instructions, weights = main_loop(dump)
    return {
        "instructions_per_weight": round(instructions / weights, 2),
        "loop_instructions": instructions,
        "loop_weights": weights,
        "registers": int(usage["REG"]),
        "stack_bytes": int(usage["STACK"]),
    }


def main_loop(sass: str) -> tuple[int, int]:
    """A thread's instructions and weights in one turn of the loop that converts the most weights.

    Every instruction between its ends counts, also those that the last turn skips.
    """
    code = {int(address, 16): text for address, text in _INSTRUCTION.findall(sass)}
    loops = [
        [text for address, text in code.items() if int(branch[1], 16) <= address <= end]
        for end, last in code.items()
        if (branch := _BRANCH.search(last))
    ]
    sizes = [(len(loop), 2 * sum(_CONVERSION in text for text in loop)) for loop in loops]
    instructions, weights = max(sizes, key=lambda size: (size[1], -size[0]), default=(0, 0))
    if not weights:
        raise GlmpatchError(f"No loop of this kernel has the instruction {_CONVERSION}.")
    return instructions, weights


def _cubin(case: Case, folder: str) -> Path:
    if case.kernel == "gate_up_cute":
        cases.dump_cute_gate_up(_ARCH, case.config, folder, _HIDDEN)
    elif case.kernel == "down_cute":
        cases.dump_cute_down(_ARCH, case.tokens, case.config, folder, _HIDDEN)
    else:
        with compile_only(_ARCH) as kernels:
            cases.rehearse(case.tokens, case.config, hidden=_HIDDEN)
        (kernel,) = (each for each in kernels if each.name == case.kernel)
        Path(folder, "kernel.cubin").write_bytes(kernel.asm["cubin"])
    (cubin,) = Path(folder).glob("*.cubin")
    return cubin


def main() -> int:
    args = recording.parser(__doc__).parse_args()
    ptxas = toolchain.ptxas_version(_ARCH)
    if not toolchain.has_native_fp4(_ARCH):
        raise GlmpatchError(f"Weights are counted by their conversions, which ptxas {ptxas} lacks.")
    for name in recording.matching(sorted(CASES), args.cases):
        row = {"case": name, **count(CASES[name]), "ptxas": ptxas}
        print(
            "{case:60} {instructions_per_weight:.2f} a weight, {registers:3} registers, "
            "{stack_bytes} bytes of stack".format(**row),
            flush=True,
        )
        recording.save(args.out, "instructions", f"sm_{_ARCH}", [row])
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
