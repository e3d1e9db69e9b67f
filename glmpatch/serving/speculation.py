"""The one speculative config that the defaults and the user's many spellings add up to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.serving.flags import Flag, json_value, merged

SPECULATIVE = "--speculative-config"
COUNT = "num_speculative_tokens"
_SWITCH = "--enable-mtp"
_KEYS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": COUNT}
SPECULATION_OPTIONS = {_SWITCH, SPECULATIVE, *_KEYS}


@dataclass(frozen=True)
class Speculation:
    """What some flags say. `is_on` is None unless they ask for drafts, or for none."""

    settings: dict[str, Any]
    is_on: bool | None

    @classmethod
    def read(cls, flags: Sequence[Flag]) -> "Speculation":
        """The later flag wins, key by key."""
        settings: dict[str, Any] = {}
        is_on = None
        for each in (each for each in flags if each.option in SPECULATION_OPTIONS):
            if each.option == _SWITCH:
                if each.values:
                    raise GlmpatchError(f"{_SWITCH} takes no value. Set drafts with --spec-tokens.")
                is_on = each.name == _SWITCH
            elif (said := _settings(each)) is None:
                settings, is_on = {}, False
            else:
                settings = merged(settings, said)
                is_on = True if said.keys() & _KEYS.values() else is_on
        if (count := settings.get(COUNT)) is not None:
            if not re.fullmatch("[0-9]{1,9}", str(count)):
                raise GlmpatchError(f"the number of drafts must be a whole number, not {count!r}")
            settings[COUNT] = int(count)
        return cls(settings, False if settings.get(COUNT) == 0 else is_on)

    def over(self, defaults: "Speculation") -> dict[str, Any] | None:
        """The whole config, or None for no speculation. The defaults are those of MTP alone."""
        if not (defaults.is_on if self.is_on is None else self.is_on):
            return None
        mtp = {"method": "mtp"}
        return (
            mtp | defaults.settings | self.settings
            if is_mtp(mtp | self.settings)
            else self.settings
        )


def is_mtp(settings: Mapping[str, Any]) -> bool:
    return "model" not in settings and str(settings.get("method")).endswith("mtp")


def _settings(given: Flag) -> dict[str, Any] | None:
    value = None if given.is_removal else json_value(given)
    if given.option in _KEYS and not given.is_removal:
        return {_KEYS[given.option]: value if given.option == "--spec-tokens" else given.values[0]}
    if value in (None, "None", ""):
        return None
    if not isinstance(value, dict):  # Not quoted, since it may hold a key.
        raise GlmpatchError(f"{SPECULATIVE} must be a JSON object")
    return {key.replace("-", "_"): each for key, each in value.items()}
