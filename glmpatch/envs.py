"""Every variable that glmpatch reads. Each process that activates the patches imports this."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from glmpatch.errors import GlmpatchError

PATCHING = "GLMPATCH"
ENABLE = "GLMPATCH_ENABLE"
DISABLE = "GLMPATCH_DISABLE"
REQUIRE = "GLMPATCH_REQUIRE"
FALLBACK = "GLMPATCH_FALLBACK"
DOCTOR = "GLMPATCH_DOCTOR"
METRICS = "GLMPATCH_METRICS"
PLAN = "GLMPATCH_PLAN"
PASSING_SHARE = "GLMPATCH_PASSING_SHARE"
MODAL_ARGS = "GLMPATCH_MODAL_ARGS"
MODAL_SETTINGS = "GLMPATCH_MODAL_SETTINGS"
START_S = "GLMPATCH_START_S"
# These pass from one of our processes to another.
RECEIPTS = "_GLMPATCH_RECEIPTS"
ASSUME = "_GLMPATCH_ASSUME"
SECRETS = "_GLMPATCH_SECRETS"

_ON, _OFF = ("1", "on", "true", "yes"), ("0", "off", "false", "no")


@dataclass(frozen=True, kw_only=True)
class Env:
    """An environment, parsed. Derive another with `updated`, which keeps `variables` in step."""

    patching: bool
    enable: tuple[str, ...]
    disable: tuple[str, ...]
    require: tuple[str, ...]
    fallback: bool | None  # None if it is not set
    doctor: bool
    metrics: bool
    plan: str | None
    passing_share: float  # of the KV cache, below which `short_first` may reorder requests
    start_s: float  # for tuning, the checks and every try together
    receipts: str | None  # the channel on which the launcher takes them
    assume: str | None  # the kind of GPU for which a script's dry run calls the doctor
    commit: str | None  # for benchmarks of a copy that has no git history
    secrets: tuple[str, ...] = field(repr=False)  # those to hide in vLLM's log
    modal_model: str
    modal_gpu: str
    modal_hours: str
    modal_args: str
    modal_settings: str
    variables: Mapping[str, str] = field(repr=False)  # all of them, others' too

    @classmethod
    def read(cls, variables: Mapping[str, str] | None = None) -> Env:
        """This process's, unless others are given. An empty variable counts as not set."""
        variables = dict(os.environ if variables is None else variables)
        return cls(
            patching=_switch(variables, PATCHING) is not False,
            enable=names_in(variables, ENABLE),
            disable=names_in(variables, DISABLE),
            require=names_in(variables, REQUIRE),
            fallback=_switch(variables, FALLBACK),
            doctor=_switch(variables, DOCTOR) is not False,
            metrics=_switch(variables, METRICS) is not False,
            plan=variables.get(PLAN) or None,
            passing_share=_share(variables, PASSING_SHARE) or 1 / 3,
            start_s=_seconds(variables, START_S) or 45 * 60,
            receipts=variables.get(RECEIPTS) or None,
            assume=variables.get(ASSUME) or None,
            commit=variables.get("GLMPATCH_COMMIT") or None,
            secrets=tuple(variables.get(SECRETS, "").splitlines()),
            modal_model=variables.get("GLMPATCH_MODAL_MODEL") or "lukealonso",
            modal_gpu=variables.get("GLMPATCH_MODAL_GPU") or "B200",
            modal_hours=variables.get("GLMPATCH_MODAL_HOURS") or "12",
            modal_args=variables.get(MODAL_ARGS, ""),
            modal_settings=variables.get(MODAL_SETTINGS, ""),
            variables=variables,
        )

    @property
    def dry_run(self) -> bool:
        """Parsed only when asked for, since other programs have their own use for the name."""
        return bool(_switch(self.variables, "DRY_RUN"))

    def updated(self, variables: Mapping[str, str]) -> Env:
        return self.read({**self.variables, **variables})

    def without(self, patches: Iterable[str]) -> Env:
        """With these patches off too."""
        return self.updated({DISABLE: ",".join(dict.fromkeys([*self.disable, *patches]))})

    def stock(self) -> Env:
        """With every patch off, and so none required."""
        return self.updated({PATCHING: "off", REQUIRE: ""})


def _switch(variables: Mapping[str, str], name: str) -> bool | None:
    word = variables.get(name, "").strip().lower()
    if word and word not in _ON + _OFF:
        raise GlmpatchError(f"{name} must be on or off (1 or 0), not {word!r}")
    return word in _ON if word else None


def names_in(variables: Mapping[str, str], name: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(variables.get(name, "").replace(",", " ").split()))


def _seconds(variables: Mapping[str, str], name: str) -> int | None:
    if not (text := variables.get(name, "").strip()):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
        raise GlmpatchError(f"{name} must be a whole number of seconds, not {text!r}")
    return int(text)


def _share(variables: Mapping[str, str], name: str) -> float | None:
    if not (text := variables.get(name, "").strip()):
        return None
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise GlmpatchError(f"{name} must be a number above 0 and below 1, not {text!r}.")
