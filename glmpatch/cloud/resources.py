"""The image and the volumes that both Modal apps use."""

import shlex
import sys
import tomllib
from functools import partial
from pathlib import Path

import modal

from glmpatch.cloud.attempts import begin_attempt

ROOT = Path(__file__).resolve().parents[2]
"""The checkout, or its copy in a container."""

WEIGHTS, CACHE, RUNS = "/mnt/weights", "/mnt/cache", "/mnt/runs"
weights_volume = modal.Volume.from_name("glmpatch-weights", create_if_missing=True)
cache_volume = modal.Volume.from_name("glmpatch-cache", create_if_missing=True)
runs_volume = modal.Volume.from_name("glmpatch-runs", create_if_missing=True)

# Given to functions and not to the image, whose build would fill the mount points.
GPU_ENVIRONMENT = {
    "XDG_CACHE_HOME": CACHE,  # The plan, vLLM and DeepGEMM.
    "TRITON_CACHE_DIR": f"{CACHE}/triton",
    "FLASHINFER_WORKSPACE_BASE": f"{CACHE}/flashinfer",
    "HUMMING_CACHE_DIR": f"{CACHE}/humming",
    "CUTE_DSL_CACHE_DIR": f"{CACHE}/cute",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
}

BASE_IMAGE = "nvidia/cuda:13.0.2-devel-ubuntu24.04"
PYTHON = "3.12"
# Named one by one, so that no secret, venv or checkpoint in the checkout is uploaded.
SHIPPED = (
    "glmpatch",
    "kernels",
    # Not the whole folder: `glmpatch bundle` may have left an older copy of the code in it.
    *(f"submission/{name}" for name in ("launch_server.sh", "serve.yaml", "sitecustomize.py")),
    "bench",
    "tests",
    "docs",  # Some tests read these two as they are collected.
    "deploy",
    "pyproject.toml",
    "verify_serving.py",
    "run_dev_bench.py",
    "optimize.py",
)
_REMOTE_ROOT = "/opt/glmpatch"
# Modal owns PYTHONPATH in its containers, so a .pth file puts the copy on the path.
_ADD_TO_PATH = (
    "import site, sys; "
    "print(*sys.argv[1:], sep=chr(10), file=open(site.getsitepackages()[0] + '/glmpatch.pth', 'w'))"
)
# A build has no GPU, and without a platform vLLM's command line does not start.
DOWNLOAD_KERNELS = "VLLM_TARGET_DEVICE=cpu vllm download-kernels"
BUILD_COMMANDS = (
    DOWNLOAD_KERNELS,
    shlex.join(["python", "-c", _ADD_TO_PATH, _REMOTE_ROOT, f"{_REMOTE_ROOT}/kernels"]),
)


def requirements() -> list[str]:
    """The pinned vLLM, and what the reports and the GPU tests need."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    testing = [name for name in extras["dev"] if name.startswith(("pytest", "hypothesis"))]
    return [*project["dependencies"], *extras["plots"], *testing]


def image() -> modal.Image:
    built = (
        modal.Image.from_registry(BASE_IMAGE, add_python=PYTHON)
        .entrypoint([])
        .uv_pip_install(*requirements())
        .run_commands(*BUILD_COMMANDS)
    )
    # These come last, and are mounted rather than built in: an edit needs no new image.
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            built = built.add_local_dir(ROOT / name, f"{_REMOTE_ROOT}/{name}", ignore=["**/*.pyc"])
        else:
            built = built.add_local_file(ROOT / name, f"{_REMOTE_ROOT}/{name}")
    return built


def commit(volume: modal.Volume) -> None:
    """Never raises: Modal also commits in the background, and when the container ends.

    Its call fails whenever a file on the volume is open, as a running server's are, because it
    reloads the volume afterwards. Outside a container there is nothing to commit.
    """
    if modal.is_local():
        return
    try:
        volume.commit()
    except Exception as error:  # RuntimeError, or any error of Modal's or of its transport.
        print(f"glmpatch: carrying on after this error in a commit: {error}", file=sys.stderr)


def count_attempt() -> None:
    """For a GPU function's first line. Modal starts a preempted call again under the same id."""
    if call := modal.current_function_call_id():
        record = Path(CACHE, "attempts.v1", call)
        begin_attempt(record, partial(commit, cache_volume), "Run the command again.")
