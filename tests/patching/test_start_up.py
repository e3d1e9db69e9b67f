"""Activation in fresh processes: the import, the start-up hook, fork and spawn."""

import sys

import pytest

from glmpatch.patches import PATCHES
from support.launching import ROOT, altered_vllm, printed_json, python, python_path, refusal, run

HOOK = ROOT / "submission"


def test_the_import_loads_only_a_little_of_the_standard_library():
    code = "import sys; seen = set(sys.modules); import glmpatch; new = set(sys.modules) - seen;"
    loaded = printed_json(python(code + "import json; print(json.dumps(sorted(new)))"))
    packages = {name.partition(".")[0] for name in loaded}
    assert packages - sys.stdlib_module_names == {"glmpatch"}
    assert not {"importlib.metadata", "subprocess", "glmpatch.patching.checks"} & set(loaded)


BEFORE_VLLM = """
import json, multiprocessing, sys
import glmpatch
from glmpatch.patching.activation import activate
from glmpatch.patching.record import Target
from support.example_patches import ADD, patch

# Nothing else imports the replacement's module, and this target is never called.
heavy = Target("vllm.v1.worker.gpu_worker", "Worker.check_health", (), "tabnanny:check")
activate([ADD, patch("heavy", heavy)])
seen = {"before": glmpatch.status()["add"]["state"]}
import vllm
from vllm.utils.math_utils import cdiv
import torch

seen["after"] = glmpatch.status()["heavy"]["state"]
seen["cdiv"] = cdiv(7, 2)
seen["imported"] = [name for name in (heavy.module, "tabnanny") if name in sys.modules]
seen["cuda"] = torch.cuda.is_initialized()
seen["loader"] = type(vllm.__loader__).__name__
with multiprocessing.get_context("fork").Pool(1) as pool:
    seen["fork"] = pool.apply(eval, ["__import__('vllm').utils.math_utils.cdiv(7, 2)"])
with multiprocessing.get_context("spawn").Pool(1) as pool:
    look = "__import__('vllm') and __import__('sys').modules['glmpatch'].status()"
    seen["spawn"] = {name: entry["state"] for name, entry in pool.apply(eval, [look]).items()}
print(json.dumps(seen))
"""


def test_before_vllm_and_under_fork_and_spawn():
    assert printed_json(python(BEFORE_VLLM)) == {
        "before": "pending",
        "after": "applied",
        "cdiv": 5,
        "imported": [],
        "cuda": False,
        "loader": "SourceFileLoader",
        "fork": 5,
        "spawn": {patch.name: "applied" if patch.default_on else "off" for patch in PATCHES},
    }


ACTIVE = "import sys, sitecustomize; print('glmpatch' in sys.modules, sitecustomize.MARK)"


def test_the_hook_finds_the_checkout_and_chains(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    assert python(ACTIVE, PYTHONPATH=python_path(HOOK, tmp_path)).stdout == "True theirs\n"


def test_children_get_the_hook_even_if_another_came_first(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = f"import glmpatch, subprocess, sys; subprocess.run([sys.executable, '-c', {ACTIVE!r}])"
    assert python(code, PYTHONPATH=python_path(tmp_path, HOOK, ROOT)).stdout == "True theirs\n"


def test_a_broken_sitecustomize_does_not_keep_ours_from_running(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("raise ValueError('theirs')")
    code = "import sys; print('glmpatch' in sys.modules)"
    result = python(code, PYTHONPATH=python_path(HOOK, tmp_path))
    assert result.stdout == "True\n"
    assert "ValueError: theirs" in result.stderr


@pytest.mark.parametrize(
    ("variable", "value"),
    [("GLMPATCH_DISABLE", "moo"), ("GLMPATCH_ENABLE", "moo"), ("GLMPATCH", "moo")],
)
def test_a_bad_setting_stops_every_way_in(variable, value):
    # The second is how vLLM imports a plugin.
    swallowing = "try:\n import glmpatch\nexcept Exception:\n pass"
    for result in (
        python("print('ran')", PYTHONPATH=python_path(HOOK), **{variable: value}),
        python(swallowing, **{variable: value}),
        run([sys.executable, "-m", "glmpatch", "status"], **{variable: value}),
    ):
        message = refusal(result)
        assert variable in message and value in message
        assert not result.stdout


def test_another_version_fails_each_import_before_vllm_runs(tmp_path):
    path = altered_vllm(tmp_path, "_version.py", "'0.35.0'", "'0.36.1'")
    code = """
import sys, glmpatch
from glmpatch.patching import activation, record
activation.activate([record.Patch("any", "", (), "")])
for _ in range(2):
    try:
        import vllm
    except glmpatch.GlmpatchError as error:
        print(error, "torch" in sys.modules)
"""
    first, second = python(code, PYTHONPATH=path).stdout.splitlines()
    assert first == second
    assert first.startswith("found vLLM 0.36.1, but the patches are for 0.35.0.")
    assert first.endswith("False")
