"""Keeps every test offline, and skips GPU tests where there is no GPU."""

import os
from pathlib import Path

import pytest

from glmpatch.host.gpus import gpu_count

_ROOT = Path(__file__).resolve().parent.parent
_HAS_GPU = gpu_count() > 0

os.environ.update(HF_HUB_OFFLINE="1", FLASHINFER_NO_DOWNLOAD="1", VLLM_NO_USAGE_STATS="1")
if not _HAS_GPU:
    # Without this, vLLM finds no driver and swaps in a placeholder for Triton.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Child processes import this checkout and `support`, installed or not.
_PATHS = [_ROOT, _ROOT / "kernels", _ROOT / "tests", os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in _PATHS if path)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not _HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and none is visible"))
