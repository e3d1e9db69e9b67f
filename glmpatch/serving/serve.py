"""`glmpatch serve`: the launcher, with the vLLM that is installed beside this command."""

import os
import shutil
import sys
from collections.abc import Sequence

from glmpatch.serving.launcher import launch


def main(argv: Sequence[str]) -> int:
    # A venv need not be active. As in launch_server.sh, a vllm with no Python beside it is a
    # wrapper that someone has put there on purpose.
    found = shutil.which("vllm")
    if not found or os.path.exists(
        os.path.join(os.path.dirname(os.path.realpath(found)), "python3")
    ):
        path = os.environ.get("PATH", os.defpath)
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), path])
    os.environ.setdefault("PORT", "8000")
    names_model = argv and not argv[0].startswith("-")
    return launch(["--model", *argv] if names_model else argv)
