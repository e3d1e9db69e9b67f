"""The variables that the launcher sets for vLLM."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

READY_TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"
_DEFAULTS = {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # vLLM's own 600 s is too short for a cold load of 430 GiB.
    READY_TIMEOUT: "3600",
}


def offline_environment(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    return _DEFAULTS | dict(variables)


def use_own_venv() -> None:
    """Put this Python's programs first on PATH, since its venv need not be active.

    A `vllm` with no Python beside it is a wrapper that someone has put there on purpose.
    """
    own, found = Path(sys.executable).with_name("vllm"), shutil.which("vllm")
    is_wrapper = found and not Path(found).resolve().with_name("python3").exists()
    if own.exists() and found != str(own) and not is_wrapper:
        os.environ["PATH"] = f"{own.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
