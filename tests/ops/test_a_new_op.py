"""An op is two folders and one line. `toy/` holds the folders, which go into a copy of the tree."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from glmpatch.plan.store import read_plan

ROOT, TOY = Path(__file__).parents[2], Path(__file__).with_name("toy")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    tree = tmp_path_factory.mktemp("tree")
    for package in ("glmpatch", "bench", "kernels/glmpatch_kernels"):
        shutil.copytree(ROOT / package, tree / Path(package).name)
    shutil.copytree(TOY / "op", tree / "glmpatch/ops/toy")
    shutil.copytree(TOY / "kernels", tree / "glmpatch_kernels/toy")
    listing = tree / "glmpatch/ops/__init__.py"
    listing.write_text(listing.read_text().replace("_NAMES = (\n", '_NAMES = (\n    "toy",\n'))
    # Only to save the minute that the other kernels' self-checks take.
    for cases in tree.glob("glmpatch_kernels/*/cases.py"):
        if cases.parent.name != "toy":
            cases.unlink()

    def python(*arguments, **variables):
        variables["PYTHONPATH"] = os.pathsep.join([str(tree), str(ROOT / "tests")])
        command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
        return subprocess.check_output(command, cwd=tree, env=environment, text=True)

    return python


def test_status_lists_its_patch_and_checks_its_target(run):
    assert "ReplicatedLinear.forward" in run("-m", "glmpatch", "status").partition("toy")[2]


def test_tuning_gives_it_an_entry_with_its_sizes_and_shape(run, tmp_path):
    run(
        *("-c", "from support.planted_trials import main; main()"),
        *("tune", "--ops", "toy", "--plan", tmp_path / "plan.json"),
        PLANTED=json.dumps({"toy": [{"us": 50}]}),
        PLANTED_CALLS=str(tmp_path / "calls"),
        PLANTED_GPU="Planted GPU, 9.0",
    )
    (entry,) = read_plan(tmp_path / "plan.json")
    assert (entry.key.op, entry.key.shape) == ("toy", {"hidden": 6144})
    assert [row.tokens for row in entry.rows if row.config] == [3, 5]


def test_the_benchmark_has_its_case(run):
    assert "toy/t3" in run("-m", "bench.layers", "--cases", "none")


def test_its_candidates_compile_for_sm_100(run):
    script = """
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.tuning.trials import rehearsals
from glmpatch_kernels.launching import compile_only
with compile_only(100) as kernels:
    for rehearse in rehearsals("toy", GLM_5_2_RANK, "fp8"):
        rehearse()
print(sum(".target sm_100" in kernel.asm["ptx"] for kernel in set(kernels)))
"""
    assert run("-c", script) == "2\n"


def test_the_self_check_runs_its_kernel(run):
    assert run("-m", "glmpatch_kernels.selfcheck").split()[-3:] == ["toy", "0.00000", "ok"]
