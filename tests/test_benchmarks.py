"""The benchmarks run and record. How fast anything is, is for their results to say."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import drafts, host, instructions, layers, recording, step
from glmpatch.checkpoint.configs import model_config
from glmpatch.errors import GlmpatchError

ROOT = Path(__file__).parents[1]


def run(module, *arguments):
    command = [sys.executable, "-m", f"bench.{module}", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("module", "case"), [("layers", "moe/t1"), ("step", "step/b1")])
def test_a_case_is_measured_and_recorded(module, case, tmp_path):
    print(run(module, "--cases", case, "--out", tmp_path))
    ((row,),) = (json.loads(path.read_bytes()) for path in tmp_path.glob("*.json"))
    assert row["case"] == case
    assert min(row["stock_us"], row["glmpatch_us"], row["floor_us"]) > 0


@pytest.mark.parametrize("module", ["layers", "step"])
def test_a_mistyped_case_lists_the_real_ones(module):
    assert "No case here matches moe/t7. There are: " in run(module, "--cases", "moe/t7")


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


def listing(*lines):
    return "\n".join(f"  /*{16 * i:04x}*/  {line} ;  /* 0x00 */" for i, line in enumerate(lines))


def test_the_main_loop_is_the_smallest_with_the_most_conversions():
    convert = "F2FP.BF16.E2M1.UNPACK_B R1, R2"
    inner = [convert, "@P0 BRA 0x50", convert, "HMMA R4", "BRA.U !UP0, 0x20"]
    assert instructions.main_loop(listing(convert, "MOV R0", *inner, "BRA 0x10")) == (5, 4)
    with pytest.raises(GlmpatchError, match="No loop"):
        instructions.main_loop(listing(convert, "EXIT", "BRA 0x20"))


def test_a_compiled_loop_converts_the_weights_that_its_config_gives_a_thread():
    case = instructions.CASES["instructions/down_gemv/t4_tiles3_warps8_chunk128_sets2"]
    found = instructions.count(case)
    assert found["loop_weights"] == 2 * 3 * 16 * 128 // 32
    assert found["loop_instructions"] > found["loop_weights"]  # a conversion and a product a pair
    assert found["registers"] > 0


@pytest.mark.parametrize("module", [layers, step, instructions, drafts, host])
def test_recorded_results_are_of_cases_that_exist(module):
    benchmark, cases = module.__name__.removeprefix("bench."), module.CASES
    paths = list((ROOT / "bench" / "results").glob(f"{benchmark}-*.json"))
    assert paths
    for row in (row for path in paths for row in json.loads(path.read_bytes())):
        assert row["case"] in cases and row["format"] == recording.FORMAT


def test_the_varied_length_is_compared_by_token_with_the_best_fixed_one():
    name, start_up = "drafts/collapsed_b1", {"start_up": {}}
    varied = {"pinned": {"1": {"0": [100], "3": [204]}}, "steered": {name: [101, [0, 3]]}}
    fixed = {"pinned": {"1": {"3": [153]}}}
    row = drafts.length_row(name, {"varied": varied | start_up, "fixed": fixed | start_up})
    assert (row["rival"], row["stock_us"], row["glmpatch_us"]) == ("0 drafts", 100, 100)
    assert (row["fixed_us"], row["usual_us"]) == ({0: 100, 3: 150}, 150)


SIDE = """
import json, os, sys, time
from pathlib import Path

name, report = os.environ["SIDE"], Path(sys.argv[4])

def phase(what):
    sys.stdin.readline()
    for event in ("begins", "ends"):
        with report.with_name("events").open("a") as events:
            print(name, event, what, file=events)
        time.sleep(0.3)
    if name == f"fails_{what}":
        sys.exit(1)

phase("loading")
report.with_suffix(".loaded").touch()
phase("timing")
report.write_text(json.dumps(name))
"""


@pytest.fixture
def run_sides(tmp_path, monkeypatch):
    """`step.run_sides`, with a script in the engine's place that logs what it does when."""
    script = tmp_path / "side"
    script.write_text(f"#!{sys.executable}{SIDE}")
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))
    return lambda names, at_once: list(
        step.run_sides(tmp_path / "rank", [({"SIDE": name}, []) for name in names], at_once)
    )


@pytest.mark.parametrize("at_once", [1, 2])
def test_a_side_is_timed_while_no_other_works(run_sides, tmp_path, at_once):
    assert run_sides("abcd", at_once) == list("abcd")
    working, most = set(), 0
    for line in (tmp_path / "events").read_text().splitlines():
        name, event, what = line.split()
        working = working | {(name, what)} if event == "begins" else working - {(name, what)}
        assert len(working) <= 1 or {what for _, what in working} == {"loading"}
        most = max(most, len(working))
    assert most <= at_once


@pytest.mark.parametrize("name", ["fails_loading", "fails_timing"])
def test_a_side_that_fails_is_named(run_sides, name):
    with pytest.raises(GlmpatchError, match=name):
        run_sides(["a", name], at_once=2)
