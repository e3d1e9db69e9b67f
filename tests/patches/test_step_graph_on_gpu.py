"""A replayed step gives the tokens that vLLM's own does, however its requests sample."""

import json
import os
import subprocess
import sys

import pytest

from support.gpu_serving import START_TIMEOUT_S

pytestmark = pytest.mark.gpu


@pytest.mark.timeout(START_TIMEOUT_S)
@pytest.mark.parametrize("lengths", ["fixed", "varied"])
def test_replays_change_no_token_and_stale_settings_would(tmp_path, lengths):
    command = [sys.executable, "-m", "support.replaying", tmp_path, lengths]
    subprocess.run(command, env=os.environ | {"GLMPATCH": "on"}, check=True)
    found = json.loads((tmp_path / "answers.json").read_bytes())
    assert found["replayed"] == found["stock"]
    assert all(found["stale"][name] != answers for name, answers in found["stock"].items())
    launches = found["launches"]
    least = 100 if lengths == "fixed" else 40
    assert launches["inputs"] > launches["verification"] > least < launches["drafts"]
    # A step after which the length changes leaves its drafts to vLLM.
    assert (launches["inputs"] == launches["drafts"]) == (lengths == "fixed")
