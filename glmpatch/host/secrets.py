"""Says what a secret is, and keeps it out of command lines, results, logs and messages."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
_KEY_FLAGS = ("--api-key", "--hf-token")
# How a name ends that holds a secret. A word starts after a separator, or at a capital letter.
_START = (
    r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z]))"
    r"|api|access|auth|account|client|hf|license|master|private|session)"
)
_OF_A_MODEL = "".join(
    rf"(?<!{each}[-_])" for each in ("bos", "eos", "pad", "unk", "mask", "end", "per", "first")
)
_NAME = (
    r"(?:(?:secret|passw(?:or)?d|passphrase|passcode|credential|authorization)[\w-]{0,40}"
    rf"|{_START}(?:keys?(?:.?id)?|{_OF_A_MODEL}token|auth|pass|cookie|signature|sas|pat|jwt|dsn"
    r"|(?-i:[pP]wd)|(?<=_)pwd|creds"  # The shell's own PWD is a folder.
    r"|bearer|headers|connection.?string)(?:[-_]?(?:\d+|value|header))?)"
)
_SECRET_NAME = re.compile(rf"(?i){_NAME}\+?$")
# vLLM hands these to plugins, whose names for a secret nobody knows.
_FREE_FORM = re.compile(r"(extra|additional)[-_]config$|runtime[-_]env$")
_FLAG = re.compile(r"(--?[A-Za-z][^=\s]*)(=?)(.*)", re.DOTALL)
# A name, and what follows it: listed or quoted, as in JSON and a dict's repr, or a bare word.
_NAMED = re.compile(r"""(?<![\w-])([\w-]++)\\*["']?\s*[:=]""")
_VALUE = re.compile(
    r"""(?i)\s*(?:\[\s*\\*["']([^\]]{1,999})["']\s*\]|\\+"([^"]+?)\\+"|"""
    r""""((?:[^"\\]|\\.)+)|'((?:[^'\\]|\\.)+))|"""
    r"""(?:(?<==)|(?<=["']:) ?)(?!true|false|null|none)([^\s,;&"'()\[\]{}]+)"""
)
# The second group is the secret.
_PLACES = [
    re.compile(each)
    for each in (
        r"""(?i)(\bBearer |\bAuthorization[:=] ?(?:Basic|Token) )([\w.~+/=-]+)""",
        # A line of HTTP or YAML. Only these names, since prose has "key: " too.
        r"""(?i)((?:\bx-[\w-]{0,30}(?:key|token)|(?<!-)\bapi-key|password|cookie): )([^\s"']+)""",
        # In a URL: its user and password, with or without a scheme before them, and its query.
        r"""(://)([^\s/"']{1,9999}|[^\s/:"']*:(?!\d+/)[^\s"]{1,999})(?=@)""",
        r"""((?<![^\s"'=,])[\w.-]+:)([^\s/"'@]{1,999})(?=@[\w.-]+:\d)""",
        r"""(://[^\s?"']{1,2000}+\?)([^\s"']+)""",
        # Under any name, by its issuer's prefix.
        r"""(\b)((?:hf|gh[pousr])_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|A[KS]IA[A-Z0-9]{16})""",
    )
]
# A shorter secret is hidden only as a whole word, or it would eat the message around it.
_LONG = 8
# A shorter number, or value of a variable, is a switch or a count, whatever its name.
_MIN_LENGTH = 5

_Mask = Callable[[str], str]
_Names = Callable[[str], object]


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether a variable, a flag or a JSON key holds one. vLLM takes abbreviations of flags."""
    flag = name.replace("_", "-")
    abbreviated = len(flag) > 2 and any(each.startswith(flag) for each in _KEY_FLAGS)
    return abbreviated or bool(_SECRET_NAME.search(name))


def known_secrets(words: Sequence[str] = (), environ: Mapping[str, str] = os.environ) -> list[str]:
    """Those in a command line and in the environment, for `hide` to find wherever they recur."""
    found: list[str] = []

    def note(secret: str) -> str:
        parts = re.findall(r"[:=]([^:=&]+)", secret)  # user:password, name=value
        found.extend(dict.fromkeys([secret, *parts, *map(unquote, parts)]))
        return HIDDEN

    _masked(dict(environ), note)
    found[:] = [each for each in found if len(each) >= _MIN_LENGTH]
    _masked(list(words), note)
    return found


def hide(text: str, secrets: Iterable[str | None] = ()) -> str:
    """`text` without those secrets, and without whatever stands where secrets stand."""
    known = {secret.strip() for secret in secrets if secret and secret.strip()}
    for each in sorted(known | {json.dumps(each)[1:-1] for each in known}, key=len, reverse=True):
        # A log that quotes JSON escapes its quotes once more.
        pattern = r"\\*".join(map(re.escape, re.split(r"""(?=["'\\])""", each)))
        text = re.sub(pattern if len(each) >= _LONG else rf"(?<!\w){pattern}(?!\w)", HIDDEN, text)
    return str(hide_in_json(text))


def hide_in_json(value: Any) -> Any:
    """A copy of nested dicts and lists, such as a config or the environment, fit to be stored."""
    return _masked(value, lambda _: HIDDEN)


def hide_in_words(words: Sequence[str]) -> list[str]:
    """A command line, fit to be shown or stored."""
    return hide_in_json(list(words))


def hide_in_results(value: Any) -> Any:
    """As `hide_in_json`, for what is only read: it also loses all text in a plugin's settings."""

    def numbers_only(text: str) -> str:
        return text if re.fullmatch(r"[\d.]+", text) else HIDDEN

    return _masked(hide_in_json(value), numbers_only, names=_FREE_FORM.search)


def holds_secret(words: Sequence[str]) -> bool:
    return hide_in_words(words) != list(words)


def _masked_items(items: Sequence[Any], mask: _Mask, secret: bool, names: _Names) -> list[Any]:
    """Any list may be a command line, in which a flag names the words up to the next."""
    masked, named = [], False
    for item in items:
        if not secret and isinstance(item, str) and (flag := _FLAG.fullmatch(item)):
            name, equals, value = flag.groups()
            named = any(map(names, name.split(".")))
            masked.append(name + equals + _masked(value, mask, named, names))
        else:
            masked.append(_masked(item, mask, secret or named, names))
    return masked


def _masked(value: Any, mask: _Mask, secret: bool = False, names: _Names = is_secret) -> Any:
    """`secret`: the value stands under one of `names`."""
    if isinstance(value, dict):
        # An object under "key" is a record's key, as in a plan.
        named = {k for k, v in value.items() if names(str(k)) and (k, type(v)) != ("key", dict)}
        if is_secret(str(value.get("name"))):  # A variable, as Kubernetes writes one.
            named.add("value")
        return {
            _masked(k, mask): _masked(v, mask, secret or k in named, names)
            for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return _masked_items(value, mask, secret, names)
    is_count = not isinstance(value, str) and len(str(value)) < _MIN_LENGTH
    if secret and not is_count and str(value).lower() not in ("", "true", "false"):
        return mask(str(value))
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(value), dict | list):
            masked = _masked(parsed, mask, names=names)
            return value if json.dumps(masked) == json.dumps(parsed) else json.dumps(masked)
    for place in _PLACES:
        value = place.sub(lambda found: found[1] + mask(found[2]), value)
    value = _masked_after_names(value, mask)
    if re.fullmatch(r"--?[A-Za-z]\S* .*", value):  # A command line in one string.
        return " ".join(_masked_items(value.split(" "), mask, False, names))
    return value


def _masked_after_names(text: str, mask: _Mask) -> str:
    parts, done = [], 0
    for name in _NAMED.finditer(text):
        if name.end() > done and is_secret(name[1]) and (value := _VALUE.match(text, name.end())):
            start, end = value.span(value.lastindex or 0)
            parts += [text[done:start], mask(text[start:end])]
            done = end
    return "".join([*parts, text[done:]])
