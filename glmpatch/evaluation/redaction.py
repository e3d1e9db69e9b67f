"""Keeps keys out of results, reports and messages."""

import json
import os
import re
from collections.abc import Iterable, Sequence

from glmpatch.serving.flags import Flag

HIDDEN = "***"
_KEY_FLAGS = ("--api-key", "--hf-token")
_WORD = r"(?:key|key.id|token|secret|password|passwd|credentials?|authorization)"
_SECRET_NAME = re.compile(rf"(?i)(?:^|[-_.]|api){_WORD}$")
# The first group stays. A key in JSON or in a dict's repr, a header, and the two places in a URL.
_PATTERNS = (
    re.compile(rf"""(?i)(["'](?:[\w.-]*(?:[-_.]|api))?{_WORD}["']\s*:\s*\[?["'])[^"']+"""),
    re.compile(r"""(?i)(\bBearer )[^\s"']+"""),
    re.compile(r"""(://)[^\s/"']+(?=@)"""),
    re.compile(r"""(://[^\s?"']+\?)[^\s"']+"""),
)
# A shorter key is hidden only as a whole word, or it would eat the message around it.
_LONG = 8
# A variable with a shorter value is a switch or a count, whatever its name.
_LEAST = 5


def is_secret(name: str) -> bool:
    """Whether a variable or a flag holds a key. vLLM takes any clear abbreviation of a flag."""
    abbreviated = len(name) > 2 and any(flag.startswith(name) for flag in _KEY_FLAGS)
    return abbreviated or bool(_SECRET_NAME.search(name))


def known_secrets(flags: Sequence[Flag] = ()) -> list[str]:
    """The keys in these flags and in the environment."""
    given = [value for each in flags if is_secret(each.name) for value in each.values]
    found = [value for name, value in os.environ.items() if is_secret(name)]
    return given + [value for value in found if len(value) >= _LEAST]


def hide(text: str, secrets: Iterable[str | None] = ()) -> str:
    """`text` without those keys, and without whatever stands where keys stand."""
    keys = {secret.strip() for secret in secrets if secret and secret.strip()}
    for key in sorted(keys | {json.dumps(key)[1:-1] for key in keys}, key=len, reverse=True):
        pattern = re.escape(key) if len(key) >= _LONG else rf"(?<!\w){re.escape(key)}(?!\w)"
        text = re.sub(pattern, HIDDEN, text)
    for place in _PATTERNS:
        text = place.sub(rf"\g<1>{HIDDEN}", text)
    return text


def hide_in_flags(flags: Sequence[Flag]) -> list[str]:
    """The flags' words, fit to be stored."""
    hidden = (
        each._replace(values=(HIDDEN,)) if each.values and is_secret(each.name) else each
        for each in flags
    )
    return [hide(word) for each in hidden for word in each.words()]
