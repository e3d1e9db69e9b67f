"""Reads `vllm serve` flags without importing vLLM, whose own parser takes many seconds to load."""

import difflib
import itertools
import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml

from glmpatch.errors import GlmpatchError

# One option a line: its name, its other spellings, and after a colon how many values it takes and
# of what kind. A test compares it with vLLM's parser.
_TABLE = Path(__file__).with_name("vllm_flags.txt")
# Flags of circulating recipes that vLLM lacks, and that have an equivalent.
_TRANSLATED = ("--moe-backend --moe-runner-backend", "--enable-mtp --no-enable-mtp --disable-mtp")
_COUNTS = {"0": "no value", "1": "one value", "+": "one value or more", "?": "one value at most"}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]*)?(?:=(.*))?", re.DOTALL)


class Flag(NamedTuple):
    """`option` is the same for every spelling; `name` keeps a negation or a dotted key."""

    option: str
    name: str
    values: tuple[str, ...] = ()

    def words(self) -> list[str]:
        if len(self.values) == 1 and _FLAG.fullmatch(self.values[0]):
            return [f"{self.name}={self.values[0]}"]
        return [self.name, *self.values]


def flag(option: str, *values: str) -> Flag:
    return Flag(option, option, values)


def parse_flags(words: Sequence[str], *, refuse_unknown: bool = True) -> list[Flag]:
    """Group the words, spelling out short and abbreviated names as vLLM would."""
    flags: list[Flag] = []
    for word in words:
        if re.fullmatch("-O=?[0-9]?", word):
            word = f"--optimization-level={word[2:].lstrip('=')}".rstrip("=")
        if match := _FLAG.fullmatch(word):
            written, keys, value = match.groups()
            name = _spelled_out(written.replace("_", "-"), refuse_unknown)
            option = _options().get(name, name)
            may_negate = name.startswith(("--no-", "--enable-", "--disable-"))
            name = (name if may_negate else option) + (keys or "")
            flags.append(Flag(option, name, () if value is None else (value,)))
        elif flags:
            flags[-1] = flags[-1]._replace(values=(*flags[-1].values, word))
        else:
            raise GlmpatchError(f"expected a flag, not {word!r}. The model goes in MODEL_PATH.")
    return flags


def flags_of(argv: Sequence[str]) -> list[Flag]:
    """The flags of a whole command, such as the launcher's, which follow its program and model."""
    words = itertools.dropwhile(lambda word: not word.startswith("-"), argv)
    return parse_flags(list(words), refuse_unknown=False)


def read_config(path: Path, *, refuse_unknown: bool = True) -> list[Flag]:
    """The flags in a YAML file of the kind that `vllm serve --config` takes."""
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise GlmpatchError(f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise GlmpatchError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise GlmpatchError(f"{path} must hold lines of the form `flag: value`")
    words = []
    for key, value in settings.items():
        name = str(key).replace("_", "-")
        if value is None:  # vLLM would pass on the text None, even as an API key.
            raise GlmpatchError(f"{path}: {name} has no value. Give it one, or remove the line.")
        if value is True:
            words.append(f"--{name}")
        elif value is False:
            # A plain switch, such as --headless, has no negation.
            if f"--no-{name}" in _options() or f"--{name}" not in _options():
                words.append(f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)] if value else []
        else:
            text = json.dumps(value, default=str) if isinstance(value, dict) else value
            words.append(f"--{name}={text}")
    return parse_flags(words, refuse_unknown=refuse_unknown)


def has(flags: Sequence[Flag], option: str) -> bool:
    return any(each.option == option for each in flags)


def value_of(flags: Sequence[Flag], option: str) -> str | None:
    """The option's last value, or None if it is not there."""
    given = [each for each in flags if each.name == option]
    return only_value(given[-1]) if given else None


def only_value(given: Flag) -> str:
    if len(given.values) != 1:
        raise GlmpatchError(f"{given.name} takes one value, but has {len(given.values)}")
    return given.values[0]


def integer(flags: Sequence[Flag], option: str, default: int, *, least: int = 1) -> int:
    value = value_of(flags, option)
    if value is None:
        return default
    if not re.fullmatch("[0-9]{1,9}", value) or int(value) < least:
        raise GlmpatchError(f"{option} must be a whole number from {least}, not {value!r}")
    return int(value)


def check_values(flags: Sequence[Flag]) -> None:
    """Refuse what vLLM's parser is sure to refuse. It would do so only once the GPUs are held."""
    for each in flags:
        count, *kind = _takes().get(each.option) or ["*"]
        if "." in each.name:
            count, kind = "1", []
        found = len(each.values)
        if not {"0": found == 0, "1": found == 1, "+": found > 0, "?": found < 2}.get(count, True):
            raise GlmpatchError(f"{each.name} takes {_COUNTS[count]}, but has {found}")
        for value in each.values:
            # These two stand for "not set" wherever vLLM allows that.
            if value not in ("", "None") and (wanted := _lacks(kind, value)):
                raise GlmpatchError(f"{each.name} takes {wanted}, not {value!r}")


def _lacks(kind: Sequence[str], value: str) -> str | None:
    """What a value of this kind has to be, if `value` is not that."""
    match kind:
        case ["number"] if value.strip().lower() != "auto":
            try:
                float(value.strip().rstrip("kmgtKMGT"))
            except ValueError:
                return "a number"
        case ["json"]:
            try:
                json.loads(value)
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


def _spelled_out(name: str, refuse_unknown: bool) -> str:
    if name in _options() or not refuse_unknown:
        return name
    longer = [known for known in _options() if known.startswith(name)]
    if len(longer) == 1:
        return longer[0]
    similar = longer[:4] or difflib.get_close_matches(name, _options(), n=1, cutoff=0.85)
    advice = f"Did you mean {' or '.join(similar)}?" if similar else "Leave it out."
    raise GlmpatchError(f"vLLM has no flag {name}. {advice}")
