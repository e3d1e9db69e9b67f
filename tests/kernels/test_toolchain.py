"""Our kernels keep one ptxas, whichever FlashInfer has given to Triton."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.nvidia import compiler

from glmpatch_kernels import toolchain
from glmpatch_kernels.launching import compile_only
from glmpatch_kernels.nvfp4_moe import _cute, cases
from glmpatch_kernels.nvfp4_moe.config import MoeConfig

VARIABLE = "TRITON_PTXAS_BLACKWELL_PATH"
TRITONS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
OLDER = TRITONS / "ptxas"  # CUDA 12.9's, which knows sm_100 but not its FP4 conversion
NATIVE = "cvt.rn.bf16x2.e2m1x2"

pytestmark = pytest.mark.skipif(
    not (TRITONS / "ptxas-blackwell").exists(), reason="this Triton has no ptxas for Blackwell"
)


def stand_in(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release x, V{version}'\n")
    path.chmod(0o755)
    return path


def asked_in_a_fresh_process(**variables):
    code = (
        "import sys; from glmpatch_kernels.toolchain import *;"
        "print(ptxas_version(100), has_native_fp4(100), {'torch', 'triton'} & set(sys.modules))"
    )
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()


def test_a_launcher_and_a_worker_get_the_same_answer(tmp_path):
    other = stand_in(tmp_path / "ptxas", "13.0.88")
    expected = f"{toolchain.ptxas_version(100)} True set()"
    assert asked_in_a_fresh_process(PATH=tmp_path) == expected
    assert asked_in_a_fresh_process(PATH=tmp_path, **{VARIABLE: other}) == expected


def test_another_ptxas_stands_in_where_triton_lacks_its_own(tmp_path):
    stand_in(tmp_path / "triton/backends/nvidia/bin/ptxas", "12.9.86")
    (tmp_path / "triton/__init__.py").touch()
    on_path = stand_in(tmp_path / "bin/ptxas", "13.0.88")
    chosen = stand_in(tmp_path / "cuda/ptxas", "13.10.1")
    stripped = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}", "PATH": on_path.parent}
    for variables, expected in (
        ({}, "13.0.88 False"),
        ({VARIABLE: on_path}, "13.0.88 False"),
        ({VARIABLE: tmp_path / "missing"}, "13.0.88 False"),
        ({VARIABLE: chosen}, "13.10.1 True"),
        ({"PATH": tmp_path}, "12.9.86 False"),
    ):
        assert asked_in_a_fresh_process(**stripped | variables) == f"{expected} set()"


def compiled_for_blackwell(config):
    """Small widths compile faster, and no other test has left them in this process."""
    with compile_only(100) as kernels:
        cases.rehearse(1, config, experts=32, hidden=2048)
    return kernels


def test_a_redirected_triton_compiles_ours_natively_and_stays_redirected(monkeypatch):
    monkeypatch.setenv(VARIABLE, str(OLDER))  # what importing FlashInfer does
    compiler.get_ptxas_version.cache_clear()
    stocks_key = compiler.get_ptxas_version(100)
    _, *experts = compiled_for_blackwell(MoeConfig(lone_token=True))
    for kernel in experts:
        assert NATIVE in kernel.asm["ptx"]
        assert f"V{toolchain.ptxas_version(100)}".encode() in kernel.asm["cubin"]
    assert triton.knobs.nvidia.ptxas_blackwell.path == os.environ[VARIABLE] == str(OLDER)
    assert compiler.get_ptxas_version(100) == stocks_key
    compiler.get_ptxas_version.cache_clear()


def test_an_older_ptxas_gets_the_portable_conversion_in_cute_too(monkeypatch):
    monkeypatch.setattr(toolchain, "ptxas", lambda _: toolchain.Ptxas(str(OLDER), (12, 9, 86)))
    _, down = compiled_for_blackwell(MoeConfig(up_stages=2))
    assert NATIVE not in down.asm["ptx"]
    assert re.search(r"\.version 8\.8\s+\.target sm_100a", down.asm["ptx"])
    # The rehearsal has compiled this one, in the order along K that the others use.
    misses = _cute.compile_gate_up.cache_info().misses
    _cute.compile_gate_up(100, 2048, False, rows=32, warps=8, stages=2)
    assert _cute.compile_gate_up.cache_info().misses == misses
