"""The files in deploy/ agree with the Modal image, the launcher and /metrics."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from glmpatch import cli
from glmpatch.checkpoint import configs, generated
from glmpatch.plan.store import cache_folder
from support.configuring import resolved

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
OBJECTS = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = next(each for each in OBJECTS if each["kind"] == "Deployment")["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def test_whatever_is_copied_exists_and_reaches_the_build():
    allowed = re.findall(r"(?m)^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text())
    lines = re.findall(r"(?m)^COPY (.*)", DOCKERFILE)
    copied = {name for line in lines for name in shlex.split(line)[:-1]}
    assert copied == {name.partition("/")[0] for name in allowed}
    assert all((ROOT / name).exists() for name in allowed)


def test_the_pod_asks_for_what_the_launcher_needs(tmp_path):
    generated.write_folder(tmp_path, configs.model_config("rank"))
    serve, _model, *words = CONTAINER["args"]
    command = resolved(tmp_path, words)
    assert serve == "serve"
    assert len(command.ranks) == CONTAINER["resources"]["limits"]["nvidia.com/gpu"]
    assert command.address == ("0.0.0.0", CONTAINER["ports"][0]["containerPort"])


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe"])
def test_the_pod_is_not_ready_without_a_launchers_receipts(probe, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert cli.main(CONTAINER[probe]["exec"]["command"][1:]) == 1
    assert "not ready: no launcher on port 8000" in capsys.readouterr().err


def test_the_plan_lies_on_a_volume(monkeypatch):
    monkeypatch.setenv("HOME", re.search(r"ENV HOME=(\S+)", DOCKERFILE)[1])
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    (mount,) = (
        m for m in CONTAINER["volumeMounts"] if cache_folder().is_relative_to(m["mountPath"])
    )
    assert "persistentVolumeClaim" in next(v for v in POD["volumes"] if v["name"] == mount["name"])
