"""The benchmarks run and record. How fast anything is, is for their results to say."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bench import drafts, engines, instructions, rank, recording, step
from glmpatch.checkpoint.configs import model_config
from glmpatch.errors import GlmpatchError
from support import gpu_serving

ROOT = Path(__file__).parents[1]


def run(module, *arguments):
    command = [sys.executable, "-m", f"bench.{module}", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


# Two shallow engines side by side start in about a minute, and leave room for others on the GPU.
SHALLOW = ["--layers", "5", "--together"]
GRAPHS = {
    "prefill_cudagraph_capture_token_sizes": [320],
    "max_decode_cudagraph_capture_requests": 4,
}
SMALL = ["--max-num-batched-tokens=1024", "--max-num-seqs=8", "--max-model-len=4096"]
SERVED = [*SHALLOW, "--repeats", "3", "--", *SMALL, f"--compilation-config={json.dumps(GRAPHS)}"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "case", "words"),
    [
        pytest.param("layers", "moe/t1", [], id="layers"),
        pytest.param("step", "step/mtp3_b1", SHALLOW, id="step"),
        pytest.param("serve", "serve/chat_c1", SERVED, id="serve"),
        pytest.param("host", "host/short_prompt", SERVED, id="host"),
    ],
)
def test_a_case_is_measured_and_recorded(module, case, words, tmp_path_factory):
    out = gpu_serving.output_folder(tmp_path_factory, f"bench-{module}").absolute()
    logs = ["--logs", out] if words is SERVED else []
    print(run(module, "--cases", case, "--out", out, *logs, *words))
    ((row,),) = (json.loads(path.read_bytes()) for path in out.glob("*.json"))
    assert row["case"] == case and min(row["stock_us"], row["glmpatch_us"]) > 0
    assert row["floor_us"] > 0 if module == "layers" else "moe" in row["patches"]
    assert words is not SERVED or row["interval"] == "alternated"


@pytest.mark.parametrize("module", ["layers", "step"])
def test_a_mistyped_case_lists_the_real_ones(module):
    assert "No case here matches moe/t7. There are: " in run(module, "--cases", "moe/t7")


@pytest.mark.parametrize("words", ["step", "layers", "drafts", "serve", "scheduler random"])
def test_a_folder_that_takes_no_results_is_refused_before_any_is_measured(words, tmp_path):
    (file := tmp_path / "file").touch()
    command = [sys.executable, "-m", *f"bench.{words}".split(), "--out", file]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1
    assert ended.stderr.startswith(f"glmpatch: Cannot write to the folder {file}")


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


def test_a_steps_row_has_its_floor_and_what_each_op_adds():
    def report(us):
        return {"samples_us": {"step/b1": [us]}, "kv_tokens": 9, "patches": [], "bytes_per_us": 1e6}

    found = {"stock": report(9), "glmpatch": report(4), "moe": report(6)}
    row = step.row_of("step/b1", found, rank.CONFIG, "fp8_ds_mla")
    assert (row["stock_us"], row["glmpatch_us"], row["without_moe_us"]) == (9, 4, 6)
    assert row["floor_us"] == pytest.approx(8900, rel=0.01)


def test_the_varied_length_is_compared_by_token_with_the_best_fixed_one():
    name, start_up = "drafts/collapsed_b1", {"start_up": {}}
    varied = {"pinned": {1: {0: [100], 3: [204]}}, "steered": {name: [101, [0, 3]]}}
    fixed = {"pinned": {1: {3: [153]}}}
    row = drafts.length_row(name, {"varied": varied | start_up, "fixed": fixed | start_up})
    assert (row["rival"], row["stock_us"], row["glmpatch_us"]) == ("0 drafts", 100, 100)
    assert (row["fixed_us"], row["usual_us"]) == ({0: 100, 3: 150}, 150)


@pytest.fixture
def run_engines(tmp_path, monkeypatch):
    monkeypatch.setattr(rank, "tuned_plan", lambda config: tmp_path / "plan.json")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    function, events = "support.logged_engine:measure", tmp_path / "events"

    def run_engines(names, at_once):
        jobs = [engines.Job(name, rank.STOCK, function, (name, events)) for name in names]
        return list(engines.run(model_config("tiny"), jobs, at_once))

    before = psutil.Process().children()
    yield run_engines
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize("at_once", [1, 2])
def test_an_engine_is_timed_while_no_other_works(run_engines, tmp_path, at_once):
    assert run_engines("abc", at_once) == [(name, "off") for name in "abc"]
    working, most = set(), 0
    for line in (tmp_path / "events").read_text().splitlines():
        name, event, what = line.split()
        working = working | {(name, what)} if event == "begins" else working - {(name, what)}
        assert len(working) <= 1 or {what for _, what in working} == {"loading"}
        most = max(most, len(working))
    assert most <= at_once


@pytest.mark.parametrize("name", ["fails_loading", "fails_timing"])
def test_an_engine_that_fails_is_named(run_engines, name):
    with pytest.raises(GlmpatchError, match=name):
        run_engines(["a", name, "b"], at_once=2)
