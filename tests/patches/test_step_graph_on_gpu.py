"""A replayed step gives the tokens that vLLM's own does, however its requests sample."""

import json
import os
import subprocess
import sys

import pytest

from support.gpu_serving import START_TIMEOUT_S

pytestmark = pytest.mark.gpu


@pytest.mark.timeout(START_TIMEOUT_S)
def test_replays_change_no_token_and_stale_settings_would(tmp_path):
    command = [sys.executable, "-m", "support.replaying", tmp_path]
    subprocess.run(command, env=os.environ | {"GLMPATCH": "on"}, check=True)
    found = json.loads((tmp_path / "answers.json").read_bytes())
    assert found["replayed"] == found["stock"]
    assert all(found["stale"][name] != answers for name, answers in found["stock"].items())
    launches = found["launches"]
    assert launches["inputs"] == launches["drafts"] > launches["verification"] > 100
