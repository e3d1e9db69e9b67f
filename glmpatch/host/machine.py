"""What nvidia-smi says about this machine's GPUs."""

import subprocess
from collections import Counter


def describe_gpus() -> str:
    """Such as "8x NVIDIA B200"."""
    return ", ".join(f"{n}x {name}" for name, n in Counter(_query("name")).items()) or "unknown"


def is_blackwell() -> bool:
    return any(capability.startswith("10.") for capability in _query("compute_cap"))


def _query(field: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=60).strip().splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
