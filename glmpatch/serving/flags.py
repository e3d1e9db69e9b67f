"""Reads `vllm serve` flags without importing vLLM, whose own parser takes many seconds to load."""

import contextlib
import difflib
import itertools
import json
import math
import re
from collections.abc import Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from glmpatch.errors import GlmpatchError, printable

# One option a line: its name, its other spellings, and after a colon how many values it takes and
# of what kind. A test compares it with vLLM's parser.
_TABLE = Path(__file__).with_name("vllm_flags.txt")
# Flags of circulating recipes that vLLM lacks and that have an equivalent, and the launcher's own.
_TRANSLATED = (
    "--moe-backend --moe-runner-backend",
    "--enable-mtp --no-enable-mtp --disable-mtp",
    "--settings",
)
_COUNTS = {"0": "no value", "1": "one value", "+": "one value or more", "?": "one value at most"}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]*)?(?:=(.*))?", re.DOTALL)
_DOTTED = re.compile(r"-.*\.", re.DOTALL).match


class Flag(NamedTuple):
    """`option` is the same for every spelling; `name` keeps a negation or a dotted key."""

    option: str
    name: str
    values: tuple[str, ...] = ()

    def words(self) -> list[str]:
        # Standing alone, such a value would be read as a flag, or as a flag's dotted key.
        if len(self.values) == 1 and (_FLAG.fullmatch(self.values[0]) or _DOTTED(self.values[0])):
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
            # Not quoted, since it may be a key that has lost its flag.
            raise GlmpatchError("the first argument must be a flag. The model goes in MODEL_PATH.")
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
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = f": {error.problem}" if isinstance(error, yaml.scanner.ScannerError) else ""
        raise GlmpatchError(f"cannot read {path}: it is not valid YAML{where}{cause}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise GlmpatchError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise GlmpatchError(f"{path} must hold lines of the form `flag: value`")
    try:
        return [
            each
            for key, value in settings.items()
            for each in _line(str(key), value, refuse_unknown)
        ]
    except GlmpatchError as error:
        raise GlmpatchError(f"{path}: {error}") from error


def _line(key: str, value: object, refuse_unknown: bool) -> list[Flag]:
    """One line of a config file. Only the option's name is respelled, never a key or a value."""
    if "=" in key or not _FLAG.fullmatch(f"--{key}"):
        raise GlmpatchError(f"{printable(key.partition('=')[0])!r} is no flag's name")
    (named,) = parse_flags([f"--{key}"], refuse_unknown=refuse_unknown)
    if value is None:  # vLLM would pass on the text None, even as an API key.
        raise GlmpatchError(f"{key} has no value. Give it one, or remove the line.")
    if isinstance(value, dict) or ("." in key and isinstance(value, bool | list)):
        try:
            return [named._replace(values=(json.dumps(value),))]
        except (TypeError, ValueError, RecursionError) as error:
            raise GlmpatchError(f"{key} cannot be written as JSON: {error}") from error
    if isinstance(value, list):
        return [named._replace(values=tuple(map(str, value)))] if value else []
    if value is False:
        # A plain switch, such as --headless, has no negation.
        negation = f"--no-{named.name[2:]}"
        negates = negation in _options() or named.name not in _options()
        return parse_flags([negation], refuse_unknown=False) if negates else []
    return [named if value is True else named._replace(values=(str(value),))]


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


def number(flags: Sequence[Flag], option: str) -> float | None:
    """None if it is not there, or is no number."""
    return parse_number(value_of(flags, option) or "")


def parse_number(text: str) -> float | None:
    """As in vLLM, `2k` is 2,000 and `2K` is 2,048."""
    text = text.strip()
    unit = text[-1:] if text.endswith(tuple("kmgtKMGT")) else ""
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    with contextlib.suppress(ValueError):
        value = float(text.removesuffix(unit)) * (1024 if unit.isupper() else 1000) ** power
        return value if math.isfinite(value) else None
    return None


def is_on(flags: Sequence[Flag], option: str, *, default: bool = False) -> bool:
    """Whether a switch is set, and not negated later."""
    given = [each for each in flags if each.option == option]
    return given[-1].name == option if given else default


def settings_of(flags: Sequence[Flag], option: str) -> dict[str, Any]:
    """A JSON option's object. As in vLLM, dotted keys add up, and replace any whole object."""
    given = [each for each in flags if each.option == option]
    parts = [each for each in given if "." in each.name] or given[-1:]
    settings = reduce(merged, map(json_value, parts), None)
    return settings if isinstance(settings, dict) else {}


def json_value(given: Flag) -> Any:
    """The value as vLLM reads it in a JSON option, nested under the name's dotted keys."""
    value: Any = only_value(given)
    if given.name.endswith("+"):
        value = value.split(",")
    else:
        try:
            value = json.loads(value)
        except ValueError:
            pass  # A bare word is text.
        except RecursionError:
            raise GlmpatchError(f"{given.name} is nested too deeply to be read") from None
    for key in reversed(given.name.rstrip("+").split(".")[1:]):
        value = {key: value}
    return value


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new


def attention_backend(flags: Sequence[Flag]) -> str:
    named = value_of(flags, "--attention-backend")
    return str(named or settings_of(flags, "--attention-config").get("backend") or "auto")


def moe_backend(flags: Sequence[Flag]) -> str:
    named = value_of(flags, "--moe-backend")
    backend = named or settings_of(flags, "--kernel-config").get("moe_backend") or "auto"
    return str(backend).lower().replace("-", "_")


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
                # JSON may hold a key, as a connector's settings do.
                found_text = "" if wanted == "JSON" else f", not {printable(value)!r}"
                raise GlmpatchError(f"{each.name} takes {wanted}{found_text}")


def _lacks(kind: Sequence[str], value: str) -> str | None:
    """What a value of this kind has to be, if `value` is not that."""
    match kind:
        case ["number"] if value.strip().lower() != "auto" and parse_number(value) is None:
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
