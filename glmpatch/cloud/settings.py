"""What to serve and on what, from the operator's environment, and what that can cost."""

import math
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from glmpatch.checkpoint.presets import is_hub_id
from glmpatch.envs import MODAL_ARGS, MODAL_SETTINGS, Env
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import NODE_GPUS
from glmpatch.host.secrets import is_secret
from glmpatch.patches import PATCHES
from glmpatch.patching.settings import selected
from glmpatch.serving.flags import parse_flags
from glmpatch.serving.stored_settings import under

PRESETS = {
    owner.lower(): f"{owner}/GLM-5.2-NVFP4"
    for owner in ("lukealonso", "nvidia", "Mapika", "Lorbus")
}
# Modal's SDK takes any string, and would fail only after the image is built.
_GPUS = ("B200", "B200+", "H200", "H100", "H100!")
_DOLLARS_PER_GPU_HOUR = 6.25
_DEPLOYMENT = "_GLMPATCH_DEPLOYMENT"
# A rule and no list of names, so that a new setting cannot be forgotten.
_PASSED_ON = re.compile(rf"GLMPATCH(_.+)?|VLLM_.+|{_DEPLOYMENT}")
# Places on the operator's machine, and keys. The node calls no service that needs one, and
# VLLM_API_KEY would claim the header in which Modal expects its own token.
_STAYS_HOME = re.compile(
    r"GLMPATCH_(PLAN|TEST_.+)|VLLM_(ASSETS|MEDIA)_CACHE"
    r"|.+_(PATH|DIR|ROOT|FOLDER|FILE|HOST|PORT|IPS?)"
)
_FIXED = ("host", "port", "model", "revision", "api_key", "headless", "config", "settings")


@dataclass(frozen=True)
class Settings:
    """A container reads the same settings again from `environment`. `left_home` are not in it."""

    hub_id: str
    gpu: str
    vllm_args: list[str]
    lifetime_s: float
    deployment: str
    environment: dict[str, str] = field(repr=False)
    left_home: Sequence[str] = field(default=(), compare=False)
    notes: Sequence[str] = field(default=(), compare=False)

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Settings":
        passed = {
            name: text.strip()
            for name, text in environment.items()
            if _PASSED_ON.fullmatch(name) and text.strip()
        }
        env = Env.read({_DEPLOYMENT: str(time.time_ns())} | passed)
        env, notes = _with_file(env) if env.modal_settings else (env, [])
        # A wrong name would end each container at its first import, and Modal would start another.
        selected(PATCHES, env)
        given = {name: text for name, text in env.variables.items() if name != MODAL_SETTINGS}
        left_home = sorted(name for name in given if _STAYS_HOME.fullmatch(name) or is_secret(name))
        return cls(
            hub_id=_hub_id(env.modal_model),
            gpu=gpu_name(env.modal_gpu.removesuffix(f":{NODE_GPUS}")),
            vllm_args=_vllm_args(env.modal_args),
            lifetime_s=positive(env.modal_hours, "GLMPATCH_MODAL_HOURS") * 3600,
            deployment=given[_DEPLOYMENT],
            environment={name: text for name, text in given.items() if name not in left_home},
            left_home=left_home,
            notes=notes,
        )


def gpu_name(text: str) -> str:
    if text.upper() not in _GPUS:
        raise GlmpatchError(f"The GPU must be one of {', '.join(_GPUS)}, not {text!r}.")
    return text.upper()


def assumed_kind(gpu: str) -> str:
    """The doctor's name for it. B200+ has none: it may bring a GPU with more memory."""
    return "" if gpu.endswith("+") else gpu.rstrip("!").lower()


def dollars(gpus: int, seconds: float) -> float:
    return gpus * _DOLLARS_PER_GPU_HOUR * seconds / 3600


def cost_notice(job: str, gpus: int, seconds: float, attempts: int = 1) -> str:
    worst = f"${attempts * dollars(gpus, seconds):,.2f}"
    again = f" If Modal preempts it, it gets {attempts} attempts in all: at most {worst}."
    return (
        f"{job}: at most {seconds / 60:,.0f} minutes on {gpus} GPU{'s' * (gpus > 1)}, which is "
        f"${dollars(gpus, seconds):,.2f} at ${_DOLLARS_PER_GPU_HOUR} a GPU-hour, "
        f"plus CPU and memory.{again * (attempts > 1)}"
    )


def positive(text: str, name: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise GlmpatchError(f"{name} must be a positive number, not {text!r}.")
    return number


def _with_file(shell: Env) -> tuple[Env, list[str]]:
    """As with the launcher's --settings, and what is to be said of the file."""
    if not find_spec("pydantic"):
        raise GlmpatchError(f"{MODAL_SETTINGS} needs one more package here: pip install pydantic")
    from glmpatch.serving.settings_file import SettingsFile

    stored = SettingsFile.load(path := Path(shell.modal_settings).expanduser())
    # A file that came from someone else must not choose what is rented.
    if renting := [name for name in stored.environment if name.startswith("GLMPATCH_MODAL_")]:
        raise GlmpatchError(f"{path} cannot set {renting[0]}. Set that in the shell.")
    words = f"{shlex.join(stored.arguments)} {shell.modal_args}"
    return under(shell, stored.environment | {MODAL_ARGS: words}), stored.notes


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
        flags = parse_flags(words := shlex.split(text), refuse_unknown=False)
    except (ValueError, GlmpatchError) as error:
        raise GlmpatchError(f"{MODAL_ARGS} cannot be read: {error}") from error
    if fixed := [each.option for each in flags if each.dest in _FIXED]:
        raise GlmpatchError(
            f"{MODAL_ARGS} cannot hold {fixed[0]}: the Modal app sets the model, the address and "
            f"authentication, and ships no file but that of {MODAL_SETTINGS}."
        )
    return words
