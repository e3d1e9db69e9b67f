"""What a CPU can find wrong with a start, in the node's own image, before a GPU is rented."""

import sys
from collections.abc import Sequence
from pathlib import Path

from glmpatch.cloud.jobs import run_child
from glmpatch.cloud.settings import assumed_kind
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import ASSUMABLE
from glmpatch.patching.settings import patching_is_on, switch
from glmpatch.serving.arguments import preview_command
from glmpatch.serving.doctor import check_command
from glmpatch.serving.doctor.flashinfer import check_flashinfer
from glmpatch.serving.doctor.machine import node_gpus


def check_outline(folder: Path, args: Sequence[str], gpu: str) -> None:
    """The launcher's checks, for a checkpoint of which only the config and the index are here."""
    gpus = node_gpus(kind) if (kind := assumed_kind(gpu)) else []
    command = preview_command(folder, args, gpus)
    if 0 < len(gpus) < len(command.ranks):
        raise GlmpatchError(f"The node needs {len(command.ranks)} GPUs and has {len(gpus)}.")
    check_command(command, gpus, assumed=True, outline=True)


def check_image(project: Path, gpu: str, limit_s: float) -> None:
    """Whether this image has stock's prebuilt kernels, and can compile ours, for that GPU."""
    chip = ASSUMABLE[assumed_kind(gpu) or "b200"]
    for finding in check_flashinfer(chip.generation):
        if finding.is_error and switch("GLMPATCH_DOCTOR", default=True):
            raise GlmpatchError(str(finding))
    rehearsal = [sys.executable, "-m", "glmpatch", "rehearse", f"--arch={chip.arch}"]
    if patching_is_on() and run_child(rehearsal, project, project, limit_s):
        raise GlmpatchError(f"Not every kernel compiles for sm_{chip.arch} in this image.")
