"""The benchmarks run and record. How fast anything is, is for their results to say."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import layers, recording, step
from glmpatch.checkpoint.configs import model_config

ROOT = Path(__file__).parents[1]


def run(benchmark, *arguments):
    command = [sys.executable, "-m", f"bench.{benchmark}", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("benchmark", "case"), [("layers", "moe/t1"), ("step", "step/b1")])
def test_a_case_is_measured_and_recorded(benchmark, case, tmp_path):
    print(run(benchmark, "--cases", case, "--out", tmp_path))
    ((row,),) = (json.loads(path.read_bytes()) for path in tmp_path.glob("*.json"))
    assert row["case"] == case
    assert min(row["stock_us"], row["glmpatch_us"], row["floor_us"]) > 0


@pytest.mark.parametrize("benchmark", ["layers", "step"])
def test_a_mistyped_case_lists_the_real_ones(benchmark):
    assert "No case here matches moe/t7. There are: " in run(benchmark, "--cases", "moe/t7")


def test_a_new_result_replaces_only_its_own_case(tmp_path):
    rows = [recording.comparison(case, [4, 5, 9], [2]) for case in "ab"]
    recording.save(tmp_path, "layers", "NVIDIA H100 80GB HBM3", rows)
    recording.save(
        tmp_path, "layers", "NVIDIA H100 80GB HBM3", [recording.comparison("a", [7], [1])]
    )
    saved = json.loads((tmp_path / "layers-h100-80gb-hbm3.json").read_bytes())
    assert [(row["case"], row["stock_us"], row["stock_spread"]) for row in saved] == [
        ("a", 7, 0),
        ("b", 5, 1),
    ]


def test_the_floor_of_one_token_counts_the_models_bytes():
    """7.2 GB of BF16 weights, 1.6 GB of experts and 0.1 GB of keys."""
    found = step.least_bytes(step.CASES["step/b1"], model_config("rank"), 656)
    assert found == pytest.approx(8.9e9, rel=0.01)


@pytest.mark.parametrize(("benchmark", "cases"), [("layers", layers.CASES), ("step", step.CASES)])
def test_recorded_results_are_of_cases_that_exist(benchmark, cases):
    paths = list((ROOT / "bench" / "results").glob(f"{benchmark}-*.json"))
    assert paths
    for row in (row for path in paths for row in json.loads(path.read_bytes())):
        assert row["case"] in cases and row["format"] == recording.FORMAT
