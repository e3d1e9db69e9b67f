"""The wheel and the bundle, each used away from the checkout with only vLLM beside it."""

import shutil
import site
import subprocess
import sys
import venv
import zipfile

import pytest

from glmpatch.plan.store import read_plan, write_plan
from support.launching import ROOT, printed_json, python_path, refusal, run, write_model

LAUNCHER_FILES = ("launch_server.sh", "serve.yaml", "sitecustomize.py")


def copy_checkout(folder):
    for name in ("glmpatch", "kernels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "submission").mkdir()
    top = ("pyproject.toml", "setup.py", "LICENSE", ".gitignore")
    for name in (*top, *(f"submission/{name}" for name in LAUNCHER_FILES)):
        shutil.copy(ROOT / name, folder / name)
    return folder


def fill(checkout, *args, **variables):
    path = python_path(checkout, checkout / "kernels")
    argv = [sys.executable, "-m", "glmpatch", "bundle", *args]
    return run(argv, cwd=checkout, PYTHONPATH=path, **variables)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that no build folder adds to it. Nor must a filled submission/."""
    folder = copy_checkout(tmp_path_factory.mktemp("source"))
    assert fill(folder).returncode == 0
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=folder, check=True, capture_output=True)
    (built,) = folder.glob("dist/*.whl")
    return built


@pytest.fixture
def machine(tmp_path):
    """A venv that sees vLLM's folder but not its .pth files, such as an editable glmpatch."""
    folder = tmp_path / "a venv"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    variables = {"PATH": f"{folder}/bin:/usr/bin:/bin", "PYTHONPATH": python_path()}
    variables |= {"DRY_RUN": 1, "PORT": 80, "MODEL_PATH": write_model(tmp_path / "model")}
    return packages, lambda *argv: run(argv, cwd=tmp_path, **variables)


def test_the_wheel_holds_every_source_file_and_both_entry_points(wheel):
    expected = {f"glmpatch/submission/{name}" for name in LAUNCHER_FILES}
    for source, name in (
        ("glmpatch", "glmpatch"),
        ("kernels/glmpatch_kernels", "glmpatch_kernels"),
    ):
        files = (p for p in (ROOT / source).rglob("[!.]*") if p.is_file() and p.suffix != ".pyc")
        expected |= {f"{name}/{path.relative_to(ROOT / source)}" for path in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
        (entries,) = (archive.read(n).decode() for n in archive.namelist() if "entry_points" in n)
    assert {"glmpatch/py.typed", "glmpatch_kernels/py.typed"} <= expected
    assert "[vllm.general_plugins]\nglmpatch = glmpatch:activate" in entries
    assert "[console_scripts]\nglmpatch = glmpatch.cli:main" in entries


def test_the_wheel_launches_and_makes_a_bundle_that_launches_alone(wheel, machine, tmp_path):
    packages, on_machine = machine
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(packages)
    argv = printed_json(on_machine("bash", packages / "glmpatch/submission/launch_server.sh"))
    assert "glm-5.2-nvfp4" in argv
    serve = on_machine("python3", "-m", "glmpatch", "serve", tmp_path / "model", "--seed", "1")
    assert printed_json(serve) == [*argv, "--seed", "1"]
    for command in ("verify", "bench", "optimize"):
        assert printed_json(on_machine("python3", "-m", "glmpatch", command)) == argv
    assert on_machine("python3", "-m", "glmpatch", "report").returncode == 0
    plugin = "import sys, vllm.plugins as p; p.load_general_plugins(); g = sys.modules['glmpatch'];"
    plugin += "print(g.__path__[0], g.patching.is_applied('loader'))"
    assert on_machine("python3", "-c", plugin).stdout.endswith(f"{packages}/glmpatch True\n")

    assert on_machine("python3", "-m", "glmpatch", "bundle", "out").returncode == 0
    assert "not empty" in refusal(on_machine("python3", "-m", "glmpatch", "bundle", "out"))
    for installed in packages.glob("glmpatch*"):
        shutil.rmtree(installed)
    assert "No module named" in on_machine("python3", "-c", "import glmpatch").stderr
    bundle = (tmp_path / "out/submission").rename(tmp_path / "moved here")
    assert (bundle / "LICENSE").is_file()
    assert printed_json(on_machine("bash", bundle / "launch_server.sh")) == argv
    code = "import sys, glmpatch_kernels as k; print(sys.modules['glmpatch'].__file__, k.__file__)"
    found = on_machine("env", f"PYTHONPATH={bundle}", "python3", "-c", code).stdout
    assert found == f"{bundle}/glmpatch/__init__.py {bundle}/glmpatch_kernels/__init__.py\n"


def test_the_checkouts_submission_is_filled_in_place(machine, tmp_path):
    _, on_machine = machine
    checkout = copy_checkout(tmp_path / "a checkout")
    submission = checkout / "submission"
    subprocess.run("git init -q && git add -A", shell=True, cwd=checkout, check=True)
    shipped = next((ROOT / "glmpatch/plan/shipped").glob("*.json"))
    write_plan(tmp_path / "cache/glmpatch/plan.json", read_plan(shipped)[:1])
    (module := checkout / "glmpatch/passing.py").touch()
    assert fill(checkout, ".").returncode == 0
    assert "stale" not in on_machine("bash", submission / "launch_server.sh").stderr

    module.unlink()
    (submission / "glmpatch/__init__.py").write_text("raise SystemExit('the copy ran')")
    stale = on_machine("bash", submission / "launch_server.sh")
    assert printed_json(stale)
    assert "is stale" in stale.stderr

    assert fill(checkout, XDG_CACHE_HOME=tmp_path / "cache").returncode == 0
    assert "stale" not in on_machine("bash", submission / "launch_server.sh").stderr
    assert not (submission / "glmpatch/passing.py").exists()
    changes = subprocess.check_output(["git", "status", "--porcelain"], cwd=checkout, text=True)
    assert {line[:2] for line in changes.splitlines()} == {"A "}

    alone = submission.rename(tmp_path / "submission")
    shutil.rmtree(checkout)
    assert printed_json(on_machine("bash", alone / "launch_server.sh"))[0] == "vllm"
    code = "from glmpatch.plan.store import *; print(len(read_plan(plan_paths()[1])))"
    assert on_machine("env", f"PYTHONPATH={alone}", "python3", "-c", code).stdout == "1\n"


def test_a_damaged_plan_stops_a_bundle(tmp_path):
    (plan := tmp_path / "plan.json").write_text("{")
    argv = [sys.executable, "-m", "glmpatch", "bundle", tmp_path]
    assert "plan.json is damaged" in refusal(run(argv, GLMPATCH_PLAN=plan))
    assert list(tmp_path.iterdir()) == [plan]


def test_the_checkout_launches_with_nothing_installed(machine):
    _, on_machine = machine
    assert printed_json(on_machine("bash", ROOT / "submission/launch_server.sh"))[0] == "vllm"


def test_kernels_is_no_package():
    # It would hide Hugging Face's `kernels`, which transformers imports.
    assert not (ROOT / "kernels/__init__.py").exists()
