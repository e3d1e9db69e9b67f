"""What to serve and on what, from the operator's environment, and what that can cost."""

import math
import re
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass

from glmpatch.checkpoint.presets import is_hub_id
from glmpatch.errors import GlmpatchError

PRESETS = {
    owner.lower(): f"{owner}/GLM-5.2-NVFP4"
    for owner in ("lukealonso", "nvidia", "Mapika", "Lorbus")
}
NODE_GPUS = 8
# Modal's SDK takes any string, and would fail only after the image is built.
_GPUS = ("B200", "B200+", "H200", "H100", "H100!")
_DOLLARS_PER_GPU_HOUR = 6.25
_DEFAULTS = {
    "GLMPATCH_MODAL_MODEL": "lukealonso",
    "GLMPATCH_MODAL_GPU": "B200",
    "GLMPATCH_MODAL_ARGS": "",
    "GLMPATCH_MODAL_HOURS": "12",
    "GLMPATCH": "on",
    "GLMPATCH_ENABLE": "",
    "GLMPATCH_DISABLE": "",
    "GLMPATCH_DOCTOR": "on",
}
_DEPLOYMENT = "_GLMPATCH_DEPLOYMENT"
_FIXED_FLAGS = re.compile(r"--(host|port|model|revision|api[-_]key|headless|config)(=|$)")


@dataclass(frozen=True)
class Settings:
    """A container reads the same settings again from `environment`."""

    hub_id: str
    gpu: str
    vllm_args: list[str]
    lifetime_s: float
    deployment: str
    environment: dict[str, str]

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Settings":
        defaults = _DEFAULTS | {_DEPLOYMENT: str(time.time_ns())}
        given = {
            name: environment.get(name, "").strip() or value for name, value in defaults.items()
        }
        return cls(
            hub_id=_hub_id(given["GLMPATCH_MODAL_MODEL"]),
            gpu=gpu_name(given["GLMPATCH_MODAL_GPU"].removesuffix(f":{NODE_GPUS}")),
            vllm_args=_vllm_args(given["GLMPATCH_MODAL_ARGS"]),
            lifetime_s=_hours(given["GLMPATCH_MODAL_HOURS"]) * 3600,
            deployment=given[_DEPLOYMENT],
            environment=given,
        )


def gpu_name(text: str) -> str:
    if text.upper() not in _GPUS:
        raise GlmpatchError(f"The GPU must be one of {', '.join(_GPUS)}, not {text!r}.")
    return text.upper()


def cost_notice(job: str, gpus: int, seconds: float) -> str:
    dollars = gpus * _DOLLARS_PER_GPU_HOUR * seconds / 3600
    return (
        f"{job}: at most {seconds / 60:,.0f} minutes on {gpus} GPU{'s' * (gpus > 1)}, which is "
        f"${dollars:,.2f} at ${_DOLLARS_PER_GPU_HOUR} a GPU-hour, plus CPU and memory."
    )


def _hub_id(name: str) -> str:
    for preset, hub_id in PRESETS.items():
        if name.lower() in (preset, hub_id.lower()):
            return hub_id
    if not is_hub_id(name):
        raise GlmpatchError(
            f"GLMPATCH_MODAL_MODEL must be {', '.join(PRESETS)} or a hub id, not {name!r}."
        )
    return name


def _vllm_args(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise GlmpatchError(f"GLMPATCH_MODAL_ARGS cannot be split into words: {error}.") from error
    if fixed := next(filter(_FIXED_FLAGS.match, words), None):
        raise GlmpatchError(
            f"GLMPATCH_MODAL_ARGS cannot hold {fixed.partition('=')[0]}: the Modal app sets the "
            "model, the address and authentication, and ships no other files."
        )
    return words


def _hours(text: str) -> float:
    try:
        hours = float(text)
    except ValueError:
        hours = math.nan
    if not 0 < hours < math.inf:
        raise GlmpatchError(f"GLMPATCH_MODAL_HOURS must be a positive number, not {text!r}.")
    return hours
