"""Runs the cases in on_cpu/, which put our adapters into vLLM's real layers.

They tell vLLM that it has a GPU and run kernels in Triton's interpreter. Both change a process for
good, so they get one of their own. To run some by hand, name the file and set the variables below.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = sorted(Path(__file__).with_name("on_cpu").glob("*_cases.py"))


@pytest.mark.timeout(900)
def test_adapters_on_vllms_layers():
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    variables["GLMPATCH_ENABLE"] = "o_proj,draft_nvfp4"
    others = {name: value for name, value in os.environ.items() if not name.startswith("GLMPATCH")}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *CASES]
    result = subprocess.run(command, env=others | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
