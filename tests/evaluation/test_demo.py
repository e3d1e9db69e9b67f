"""glmpatch demo, with a GPU's servers stood in for."""

import json
import re

from glmpatch import cli
from glmpatch.evaluation import demo
from support import stand_in_launcher

# The other kernels have tests of their own, and would take a minute here.
ONE_KERNEL = """
import sys
from glmpatch_kernels import selfcheck

selfcheck.find_spec = lambda cases: ".indexer." in cases
sys.exit(selfcheck.main())
"""


def test_with_no_gpu_it_says_so_and_runs_what_it_can(monkeypatch, capfd):
    monkeypatch.setattr(demo, "gpu_count", lambda: 0)
    monkeypatch.setattr(demo, "_SELF_CHECK", ("-c", ONE_KERNEL))
    assert cli.main(["demo", "--", "--seed", "7"]) == 0
    said = capfd.readouterr().out
    assert said.startswith("No GPU was found")
    assert re.search(r"^vllm serve \S+/tiny .*--port 8000 (.* )?--seed 7\b", said, re.MULTILINE)
    assert "  ok" in said.partition("against their FP32 references")[2]


def test_with_a_gpu_it_gates_and_then_measures(tmp_path, monkeypatch, capsys, few_plots):
    locked = {"context": 800, "api_key": "harbour-4f9a"}
    launches = stand_in_launcher.install(monkeypatch, stock=locked, patched=locked, room=2)
    monkeypatch.setattr(demo, "gpu_count", lambda: 1)
    words = ["demo", "--model", str(tmp_path), "--out", str(tmp_path)]
    assert cli.main([*words, "--", "--api-key", "harbour-4f9a"]) == 0
    assert [side for side, _ in launches.started] == ["patched", "stock"]
    assert "The gate passed." in capsys.readouterr().out
    (results,) = tmp_path.glob("benchmark-*/results.json")
    sides = json.loads(results.read_text())["sides"].values()
    assert [list(side["runs"]) for side in sides] == [["single", "c4"]] * 2
