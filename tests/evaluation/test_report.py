"""glmpatch report."""

import json
from pathlib import Path

import pytest

import glmpatch
from glmpatch import cli
from glmpatch.evaluation.benchmark import command
from glmpatch.tuning.tuner import log_of
from support import stand_in_launcher


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, few_plots):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_it_holds_the_plan_receipts_and_results_but_no_key_and_no_prompt(tmp_path, monkeypatch):
    stand_in_launcher.install(monkeypatch)
    Path("mine.txt").write_text("PRIVATE words")
    words = ["--model", "m", "--prompts", "mine.txt", "--workloads", "own", "--repeats", "1"]
    assert command.main([*words, "--out", "runs/new", "--", "--chat-template", "PRIVATE"]) == 0
    Path("runs/new/reference.json").write_text('{"texts": "PRIVATE"}')
    Path("runs/old").mkdir()
    Path("runs/old/verify.json").write_text("{")
    old = {
        "settings": {"arguments": "--api-k PRIVATE -tp 8", "prompts": "digest"},
        "variables": {"VLLM_STORE_PASS": "PRIVATE", "NCCL_URL": "tcp://me:PRIVATE@store"},
        "sides": {"a": {"error": "Workload own: HTTP 400: cannot parse 'PRIVATE words'"}},
    }
    Path("runs/old/results.json").write_text(json.dumps(old))
    monkeypatch.setenv("GLMPATCH_PLAN", str(plan := tmp_path / "plan.json"))
    monkeypatch.setenv("HF_TOKEN", "hf_PRIVATE")
    plan.write_text('{"entries": [{"key": {"op": "moe"}}]}')
    log_of(plan).write_text('{"failure": "no access with hf_PRIVATE"}\n')

    assert [cli.main(["report"]) for _ in range(2)] == [0, 0]
    text = Path("glmpatch-report.json").read_text()
    assert "PRIVATE" not in text
    assert str(tmp_path) not in text
    report = json.loads(text)
    assert report["versions"]["glmpatch"] == glmpatch.__version__
    assert report["plans"][0]["log"] == ['{"failure": "no access with ***"}']
    assert report["plans"][0]["plan"] == json.loads(plan.read_text())
    new, old = (run["files"] for run in report["runs"])
    assert new["server-1.receipts.json"]["receipts"][0]["patches"]["moe"]["launches"]
    assert new["results.json"]["sides"]["glmpatch"]["runs"]["own"][0]["figures"]["latency_mean_ms"]
    assert old["results.json"]["settings"]["arguments"].endswith("--tensor-parallel-size 8")
    assert "damaged" in old["verify.json"]["unreadable"]


def test_a_wrong_folder_is_named_and_another_file_is_not_replaced(capsys):
    Path("notes.txt").write_text("keep me")
    assert [cli.main(["report", "nowhere"]), cli.main(["report", "--out", "notes.txt"])] == [1, 1]
    assert "nowhere is no folder with results" in capsys.readouterr().err
    assert [path.read_text() for path in Path().iterdir()] == ["keep me"]
