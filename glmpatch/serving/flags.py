"""Reads `vllm serve` flags without importing vLLM, whose own parser takes many seconds to load."""

import contextlib
import difflib
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

from glmpatch.errors import GlmpatchError, printable
from glmpatch.host import secrets

# One option a line: its name, its other spellings, and after a colon how many values it takes and
# of what kind. A test compares it with vLLM's parser.
_TABLE = Path(__file__).with_name("vllm_flags.txt")
# Flags of circulating recipes that vLLM lacks and that have an equivalent, and the launcher's own.
_TRANSLATED = (
    "--moe-backend --moe-runner-backend",
    "--enable-mtp --no-enable-mtp",
    "--settings: 1",
)
_COUNTS = {"0": "no value", "1": "one value", "+": "one value or more", "?": "one value at most"}
# The kinds of number that vLLM's parser tells apart.
_INT = r"[-+]?\d+(_\d+)*"
_WITH_UNIT = r"\d+(\.\d+)?[kmgt]|\d+[KMGT]"
_NUMBERS = {
    "int": (_INT, "a whole number"),
    "size": (f"{_INT}|{_WITH_UNIT}", "a whole number, such as 8192 or 8K"),
    "size/auto": (f"{_INT}|{_WITH_UNIT}|(?i:auto)", "a whole number, such as 8192 or 8K, or auto"),
    "float": (r"[-+]?([\d_.]+([eE][-+]?\d+)?|inf)", "a number with no unit"),
}
_TEXT_OR_UNIT = re.compile(rf'("(?:\\.|[^"\\])*")|\b(?:{_WITH_UNIT})\b')
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]*)?(?:=(.*))?", re.DOTALL)
_DOTTED = re.compile(r"-.*\.", re.DOTALL).match


class Flag(NamedTuple):
    """`option` is the same for every spelling; `name` keeps a negation or a dotted key."""

    option: str
    name: str
    values: tuple[str, ...] = ()

    @property
    def dest(self) -> str:
        """The option's name in Python, as in vLLM."""
        return self.option[2:].replace("-", "_")

    @property
    def is_removal(self) -> bool:
        """Where vLLM has no --no-FLAG, that stands for leaving the flag out of its command."""
        return self.name == f"--no-{self.option[2:]}" and self.name not in _options()

    @property
    def takes(self) -> list[str]:
        """How many values, then their kind. "*" is for a flag that the table lacks."""
        if self.is_removal:
            return ["0"]
        return ["1"] if "." in self.name else _takes().get(self.option) or ["*"]

    def words(self) -> list[str]:
        # Standing alone, such a value would be read as a flag, or as a flag's dotted key.
        if len(self.values) == 1 and (_FLAG.fullmatch(self.values[0]) or _DOTTED(self.values[0])):
            return [f"{self.name}={self.values[0]}"]
        return [self.name, *self.values]


def flag(option: str, *values: str) -> Flag:
    return Flag(option, option, values)


def words_of(flags: Iterable[Flag]) -> list[str]:
    return [word for each in flags for word in each.words()]


def parse_flags(words: Sequence[str], *, refuse_unknown: bool = True) -> list[Flag]:
    """Group the words, spelling out short and abbreviated names as vLLM would."""
    flags: list[Flag] = []
    for word in words:
        if re.fullmatch("-O=?[0-9]?", word):
            word = f"--optimization-level={word[2:].lstrip('=')}".rstrip("=")
        if match := _FLAG.fullmatch(word):
            written, keys, value = match.groups()
            option, name = _spelled_out(written.replace("_", "-"), refuse_unknown)
            flags.append(Flag(option, name + (keys or ""), () if value is None else (value,)))
        elif flags:
            flags[-1] = flags[-1]._replace(values=(*flags[-1].values, word))
        else:
            # Not quoted, since it may be a key that has lost its flag.
            raise GlmpatchError("the first argument must be a flag. The model goes in MODEL_PATH.")
    return flags


def combined(flags: Iterable[Flag]) -> list[Flag]:
    """A later flag replaces an earlier one of its option, but middleware and dotted keys add up."""
    kept: dict[str, list[Flag]] = {}
    for each in flags:
        earlier = kept.pop(each.option, [])
        if not earlier or each.is_removal or earlier[0].is_removal:
            earlier = []
        elif ("." in each.name) != ("." in earlier[0].name):
            # vLLM would drop the whole object for the dotted keys, whichever came first.
            earlier, each = [], flag(each.option, json.dumps(json_object([*earlier, each])))
        adds_up = "." in each.name or each.option == "--middleware"
        kept[each.option] = [*earlier, each] if adds_up else [each]
    return [each for same in kept.values() for each in same]


def only_value(given: Flag) -> str:
    if len(given.values) != 1:
        raise GlmpatchError(f"{given.name} takes one value, but has {len(given.values)}")
    return given.values[0]


def parse_number(text: str) -> float | None:
    """As in vLLM, `2k` is 2,000 and `2K` is 2,048."""
    text = text.strip()
    unit = text[-1:] if text.endswith(tuple("kmgtKMGT")) else ""
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    with contextlib.suppress(ValueError):
        value = float(text.removesuffix(unit)) * (1024 if unit.isupper() else 1000) ** power
        return value if math.isfinite(value) else None
    return None


def json_object(flags: Sequence[Flag]) -> dict[str, Any]:
    """What the flags of one JSON option add up to."""
    settings = reduce(merged, map(json_value, flags), None)
    return settings if isinstance(settings, dict) else {}


def json_value(given: Flag) -> Any:
    """The value as vLLM reads it in a JSON option, nested under the name's dotted keys."""
    value: Any = only_value(given)
    if given.name.endswith("+"):
        value = value.split(",")
    else:
        try:
            value = _loads(value)
        except ValueError:
            pass  # A bare word is text.
        except RecursionError:
            raise GlmpatchError(f"{given.name} is nested too deeply to be read") from None
    for key in reversed(given.name.rstrip("+").split(".")[1:]):
        value = {key: value}
    return value


def _loads(text: str) -> Any:
    """vLLM's JSON has numbers with units, such as 80g."""
    return json.loads(_TEXT_OR_UNIT.sub(lambda m: m[1] or f"{parse_number(m[0]) or 0:.0f}", text))


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new


def check_values(flags: Sequence[Flag]) -> None:
    """Refuse what vLLM's parser is sure to refuse. It would do so only once the GPUs are held."""
    for each in flags:
        (count, *kind), found = each.takes, len(each.values)
        if not {"0": found == 0, "1": found == 1, "+": found > 0, "?": found < 2}.get(count, True):
            raise GlmpatchError(f"{each.name} takes {_COUNTS[count]}, but has {found}")
        if found > 1 and any(map(_FLAG.fullmatch, each.values)):
            raise GlmpatchError(f"vLLM would take a value of {each.name} for a flag, by its dash")
        for value in each.values:
            if not _fits_a_command(value):
                raise GlmpatchError(f"{each.name} has a character that no argument can hold here")
            # These two stand for "not set" wherever vLLM allows that.
            if value not in ("", "None") and (wanted := _lacks(kind, value)):
                # JSON may hold a key, as a connector's settings do.
                found_text = "" if wanted == "JSON" else f", not {printable(secrets.hide(value))!r}"
                raise GlmpatchError(f"{each.name} takes {wanted}{found_text}")


def _fits_a_command(value: str) -> bool:
    try:
        return b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False


def _lacks(kind: Sequence[str], value: str) -> str | None:
    """What a value of this kind has to be, if `value` is not that."""
    match kind:
        case ["number", form] if not re.fullmatch(_NUMBERS[form][0], value.strip()):
            return "a number" if parse_number(value) is None else _NUMBERS[form][1]
        case ["json"]:
            try:
                _loads(value)
            except (ValueError, RecursionError):
                return "JSON"
        case ["of", *choices] if value not in choices:
            return f"one of {', '.join(choices)}"
    return None


@cache
def _table() -> list[tuple[list[str], list[str]]]:
    lines = (line.partition(":") for line in (*_TRANSLATED, *_TABLE.read_text().splitlines()))
    return [(names.split(), takes.split()) for names, _, takes in lines]


@cache
def _options() -> dict[str, str]:
    return {name: names[0] for names, _ in _table() for name in names}


@cache
def _takes() -> dict[str, list[str]]:
    return {names[0]: takes for names, takes in _table()}


def _spelled_out(name: str, refuse_unknown: bool) -> tuple[str, str]:
    """The option, and the name that a Flag keeps."""
    options, plain = _options(), name.replace("--no-", "--", 1)
    if name not in options and plain in options and f"--no-{options[plain][2:]}" not in options:
        return options[plain], f"--no-{options[plain][2:]}"
    longer = [] if name in options else [known for known in options if known.startswith(name)]
    if len(longer) == 1:
        (name,) = longer
    elif name not in options and refuse_unknown:
        similar = longer[:4] or difflib.get_close_matches(name, options, n=1, cutoff=0.85)
        advice = f"Did you mean {' or '.join(similar)}?" if similar else "Leave it out."
        raise GlmpatchError(f"vLLM has no flag {name}. {advice}")
    option = options.get(name, name)
    return option, name if name.startswith(("--no-", "--enable-", "--disable-")) else option
