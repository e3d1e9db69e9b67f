"""Runs the cases in on_cpu/, which put our adapters into vLLM's real layers.

They tell vLLM that it has a GPU and run kernels in Triton's interpreter. Both change a process for
good, so they get one of their own. To run some by hand, name the file and set the variables below.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

FILES = sorted(Path(__file__).with_name("on_cpu").glob("*_cases.py"))
# Virtual machines have gone down while these ran, for a cause not found. So they run on request.
if os.environ.get("GLMPATCH_TEST_TEAM") != "1":
    FILES = [path for path in FILES if path.name != "team_cases.py"]
CASES = [
    f"{path.stem}::{name}"
    for path in FILES
    for name in re.findall(r"(?m)^def (test_\w+)", path.read_text())
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each case, what went wrong with each of its parameters: nothing, if it passed."""
    report = tmp_path_factory.mktemp("adapters") / "report.xml"
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    variables["GLMPATCH_ENABLE"] = "draft_nvfp4,all_reduce,split_indexer,split_attention"
    others = {name: value for name, value in os.environ.items() if not name.startswith("GLMPATCH")}
    command = [sys.executable, "-m", "pytest", "--tb=short", f"--junitxml={report}", *FILES]
    result = subprocess.run(command, env=others | variables, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    found = {}
    for run in ElementTree.parse(report).iter("testcase"):
        case = f"{run.get('classname').rpartition('.')[2]}::{run.get('name').partition('[')[0]}"
        found.setdefault(case, []).extend(f"{run.get('name')}: {each.text}" for each in run)
    return found


@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", CASES)
def test_on_vllms_layers(outcomes, case):
    assert case in outcomes, "it did not run"
    assert not outcomes[case], "\n".join(outcomes[case])  # a skip counts as a failure
