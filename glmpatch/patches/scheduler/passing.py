"""Which prompts may pass those ahead of them, and how much of a chunk they get."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

_Request = TypeVar("_Request", bound=Hashable)
# A prompt passes only if it saves this many times the wait that it causes. An early first token
# does not always bring the last one forward, so a bare gain would not be enough.
_MIN_GAIN = 8
# Any change moves the edges of later steps, which can cost as much as a small saving brings.
_MIN_CHUNKS = 3
_MIN_TOKENS = 8192
_PATIENCE = 8192  # tokens by which those that pass may lead before the others take their share


class Prompt(NamedTuple, Generic[_Request]):
    request: _Request
    priority: int  # lowest first
    work: int  # tokens that are neither computed nor cached
    ready: bool = True  # it could take tokens in this step


class PassingPolicy:
    """Those that pass go shortest first. The others age as one, and then get half of each chunk."""

    def __init__(self) -> None:
        self._lead = 0

    def reserve(
        self, chunk: int, prompts: Sequence[Prompt[_Request]], limit: int | None = None
    ) -> dict[_Request, int]:
        """Tokens for those of `prompts`, in vLLM's order, that pass. None gets over `limit`."""
        passing = _passing(prompts, max(_MIN_CHUNKS * chunk, _MIN_TOKENS))
        claims = {each.request: min(each.work, limit or each.work) for each in passing}
        left = chunk - chunk // 2 if self._lead >= _PATIENCE else chunk
        grants = {}
        for request in sorted(claims, key=claims.__getitem__):
            if tokens := min(claims[request], left):
                grants[request] = tokens
                left -= tokens
        # What the others get counts too, or one burst would slow every later short prompt.
        given = sum(grants.values())
        self._lead = max(self._lead + given - (chunk - given), 0)
        return grants


def _passing(prompts: Sequence[Prompt[_Request]], min_saving: int) -> Iterator[Prompt[_Request]]:
    passed, saved, best = 0, 0, math.inf
    for prompt in prompts:
        is_worth_it = saved >= max(_MIN_GAIN * passed * prompt.work, min_saving)
        if is_worth_it and prompt.ready and prompt.priority <= best:
            yield prompt
        else:
            passed, saved, best = passed + 1, saved + prompt.work, min(best, prompt.priority)
