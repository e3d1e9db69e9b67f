import json

import pytest

from glmpatch.host import gpus, process_group
from glmpatch.plan import store
from glmpatch.tuning import tuner
from support import planted_trials


class Bench:
    """A machine with one planted GPU, an empty cache, and planted kernels."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.plan = folder / "cache/glmpatch/plan.json"
        self.shipped = folder / "shipped"
        for name in ("GLMPATCH", "GLMPATCH_PLAN", "GLMPATCH_DISABLE", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        monkeypatch.setenv("PLANTED_CALLS", str(folder / "calls"))
        monkeypatch.setattr(gpus, "visible_gpus", planted_trials.visible_gpus)
        monkeypatch.setattr(process_group, "_LEFTOVER_GRACE_S", 0.05)
        monkeypatch.setattr(store, "_SHIPPED", self.shipped)
        monkeypatch.setattr(tuner, "_OPENER", planted_trials.OPENER)
        (folder / "calls").touch()
        self.gpu("Planted GPU, 9.0")
        self.plant(moe=[{"us": 50}], sparse_mla=[{"us": 60}])

    def gpu(self, answer):
        self._monkeypatch.setenv("PLANTED_GPU", answer)

    def plant(self, **settings):
        self._monkeypatch.setenv("PLANTED", json.dumps(settings))

    def calls(self, kind):
        lines = (self.folder / "calls").read_text().split("\n")[:-1]
        return [call[1:] for call in map(json.loads, lines) if call[0] == kind]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)
