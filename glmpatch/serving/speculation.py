"""The one speculative config that the defaults and the user's many spellings add up to."""

import json
import re
from collections.abc import Sequence
from typing import Any

from glmpatch.errors import GlmpatchError, printable
from glmpatch.serving.flags import Flag, json_value, merged, settings_of
from glmpatch.serving.model import Model

SPECULATIVE = "--speculative-config"
_KEYS = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}
SPECULATION_OPTIONS = {"--enable-mtp", SPECULATIVE, *_KEYS}


def speculation(
    defaults: Sequence[Flag], given: Sequence[Flag], model: Model
) -> dict[str, Any] | None:
    """The user's speculative settings over our MTP defaults; None for no speculation."""
    settings = _settings(given)
    switches = [each for each in given if each.option == "--enable-mtp"]
    if any(each.values for each in switches):
        raise GlmpatchError("--enable-mtp takes no value. Set the drafts with --spec-tokens.")
    switched_off = switches and switches[-1].name != "--enable-mtp"
    if switched_off or settings is None:
        return None
    if (drafts := settings.get("num_speculative_tokens")) is not None:
        if not re.fullmatch("[0-9]{1,9}", str(drafts)):
            raise GlmpatchError(f"the number of drafts must be a whole number, not {drafts!r}")
        if int(drafts) == 0:
            return None
        settings["num_speculative_tokens"] = int(drafts)
    if not _is_mtp({"method": "mtp"} | settings):
        return settings
    if model.has_mtp():
        base = _settings(defaults) or {}
        return {"method": "mtp"} | base | settings if base or asks_for_drafts(given) else None
    if asks_for_drafts(given):
        raise GlmpatchError(f"MTP was asked for, but {model.name} has no MTP layer")
    return None


def asks_for_drafts(given: Sequence[Flag]) -> bool:
    """Whether speculation is the user's own wish, as opposed to a default that may yield."""
    named = (_settings(given) or {}).keys() & _KEYS.values()
    return bool(named) or any(each.option == "--enable-mtp" for each in given)


def counts_drafts(given: Sequence[Flag]) -> bool:
    return "num_speculative_tokens" in (_settings(given) or {})


def draft_tokens(flags: Sequence[Flag]) -> int:
    """How many tokens the checkpoint's own MTP layer drafts; 0 if it is not used."""
    settings = settings_of(flags, SPECULATIVE)
    drafts = settings.get("num_speculative_tokens")
    text = "1" if drafts is None else str(drafts)
    return int(text) if _is_mtp(settings) and text.isdecimal() else 0


def _is_mtp(settings: dict[str, Any]) -> bool:
    return "model" not in settings and str(settings.get("method")).endswith("mtp")


def _settings(flags: Sequence[Flag]) -> dict[str, Any] | None:
    """Merges every way to spell them. None if they were set to null."""
    settings: dict[str, Any] | None = {}
    for each in flags:
        if each.option in _KEYS:
            value: Any = {_KEYS[each.option]: json_value(each)}
        elif each.option == SPECULATIVE:
            value = json_value(each)
        else:
            continue
        if value in (None, "None", ""):
            settings = None
        elif isinstance(value, dict):
            settings = merged(settings or {}, {k.replace("-", "_"): v for k, v in value.items()})
        else:
            shown = printable(json.dumps(value), 80)
            raise GlmpatchError(f"{SPECULATIVE} must be a JSON object, not {shown}")
    return settings
