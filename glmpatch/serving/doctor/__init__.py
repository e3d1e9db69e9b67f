"""Finds what would ruin a start, before the GPUs are paid for. Imports neither torch nor vLLM."""

from glmpatch.serving.doctor.checks import check_config
from glmpatch.serving.doctor.command import add_arguments, run

__all__ = ["add_arguments", "check_config", "run"]
