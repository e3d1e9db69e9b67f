import os
import shutil
import subprocess
import sys

import pytest

from support.devices import is_hopper, kernel_names

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sanitized(tool, module, *excluded):
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=10"]
    for name in ("at6native", *excluded):
        command += ["--kernel-name-exclude", f"kns={name}"]
    # In one pool, an access past a tensor's end would land in another tensor unseen.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(
        [*command, "--report-api-errors=no", sys.executable, "-m", module],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(result.stdout)
    return result


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    result = sanitized(tool, "support.every_kernel", *["attend_heads"] * (tool == "racecheck"))
    assert result.returncode == 0
    assert f"launched: {' '.join(sorted(kernel_names(is_hopper())))}\n" in result.stdout


def test_racecheck_cannot_judge_how_all_heads_hand_over():
    """It reports races in a kernel that does so and nothing else. Once it stops, exclude none."""
    report = sanitized("racecheck", "support.handing_over").stdout
    assert "the sums are right" in report and "Race reported" in report
