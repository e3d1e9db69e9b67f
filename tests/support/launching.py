"""Runs launch_server.sh and Python as a user would, and makes altered copies of vLLM's tree."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from glmpatch.serving.process import launcher_command, launcher_environment

ROOT = Path(__file__).resolve().parents[2]


def environment(**variables):
    """No setting of glmpatch and no hook, but for `variables`. None unsets one."""
    base = launcher_environment("", 0)
    unset = ("GLMPATCH", "_GLMPATCH", "PORT", "MODEL_PATH", "DRY_RUN")
    base = {name: value for name, value in base.items() if not name.startswith(unset)}
    merged = base | {"PYTHONPATH": python_path(ROOT, ROOT / "kernels", ROOT / "tests")} | variables
    return {name: str(value) for name, value in merged.items() if value is not None}


def python_path(*folders):
    """Those folders, then whatever is on PYTHONPATH from outside the checkout."""
    ours = {str(ROOT / name) for name in ("", "kernels", "tests", "submission")}
    others = [entry for entry in os.environ["PYTHONPATH"].split(os.pathsep) if entry not in ours]
    return os.pathsep.join([*map(str, folders), *others])


def run(argv, cwd=None, **variables):
    return subprocess.run(
        list(map(str, argv)), env=environment(**variables), cwd=cwd, capture_output=True, text=True
    )


def python(code, **variables):
    return run([sys.executable, "-P", "-c", code], **variables)


def launch(*args, **variables):
    return run(launcher_command(args), **variables)


def printed_json(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def refusal(result):
    """The one message of a run that must have failed cleanly."""
    assert result.returncode == 1, result.stderr
    assert result.stderr.startswith("glmpatch: ")
    assert "Traceback" not in result.stderr
    return result.stderr


def altered_vllm(folder, file, old, new):
    """Link the installed vLLM into `folder`, with `old` changed to `new` in one file."""
    real, copy = Path(importlib.util.find_spec("vllm").origin).parent, folder / "vllm"
    for part in Path(file).parts:
        copy.mkdir()
        for entry in real.iterdir():
            if entry.name not in (part, "__pycache__"):
                (copy / entry.name).symlink_to(entry)
        real, copy = real / part, copy / part
    assert old in real.read_text()
    copy.write_text(real.read_text().replace(old, new))
    return python_path(folder, ROOT, ROOT / "kernels")


def write_model(folder, *, mtp=True, **widths):
    """As much of a checkpoint as the launcher reads before its doctor does."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"num_hidden_layers": 7, "num_nextn_predict_layers": 1, **widths}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"model.layers.{layer}.input_layernorm.weight": "a" for layer in range(7 + mtp)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": tensors}))
    return folder
