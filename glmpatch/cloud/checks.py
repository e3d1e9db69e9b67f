"""What a CPU can find wrong with a start, in the node's own image, before a GPU is rented."""

import sys
from collections.abc import Sequence
from pathlib import Path

from glmpatch.cloud.jobs import run_child
from glmpatch.cloud.settings import assumed_kind
from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import ASSUMABLE
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import resolve
from glmpatch.serving.doctor import check_config
from glmpatch.serving.doctor.flashinfer import check_flashinfer
from glmpatch.serving.doctor.hub import audit_index
from glmpatch.serving.doctor.machine import node_gpus


def check_before_download(folder: Path, args: Sequence[str], gpu: str) -> None:
    """The launcher's checks, for a checkpoint of which only the config and the index are here."""
    gpus = node_gpus(kind) if (kind := assumed_kind(gpu)) else []
    config = resolve(ServeArgs.parse(args, model=folder), gpus)
    check_config(config, assumed=True, audit=audit_index(folder))


def check_image(project: Path, gpu: str, limit_s: float) -> None:
    """Whether this image has stock's prebuilt kernels, and can compile ours, for that GPU."""
    chip, env = ASSUMABLE[assumed_kind(gpu) or "b200"], Env.read()
    for finding in check_flashinfer(chip.generation):
        if finding.is_error and env.doctor:
            raise GlmpatchError(str(finding))
    rehearsal = [sys.executable, "-m", "glmpatch", "rehearse", f"--arch={chip.arch}"]
    if env.patching and run_child(rehearsal, project, project, limit_s):
        raise GlmpatchError(f"Not every kernel compiles for sm_{chip.arch} in this image.")
