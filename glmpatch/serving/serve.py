"""`glmpatch serve`: the launcher, with the vLLM that is installed beside this command."""

import os
from collections.abc import Sequence

from glmpatch.serving.environment import use_own_venv
from glmpatch.serving.launcher import launch


def main(argv: Sequence[str]) -> int:
    use_own_venv()
    os.environ.setdefault("PORT", "8000")
    names_model = argv and not argv[0].startswith("-")
    return launch(["--model", *argv] if names_model else argv)
