"""Shares a chunk among prompts: by client priority, then least work first, with ageing."""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

_Request = TypeVar("_Request", bound=Hashable)
_PATIENCE = 8192  # tokens by which other prompts may lead the oldest before it takes its share


class Prompt(NamedTuple, Generic[_Request]):
    """Sorts in the order of service."""

    priority: int  # lowest first
    work: int  # tokens that are neither computed nor cached
    arrival: float
    serial: int  # breaks ties, so that requests are never compared
    request: _Request
    ready: bool = True  # it could take tokens in this step


def _seniority(prompt: Prompt[_Request]) -> tuple[int, float, int]:
    return prompt.priority, prompt.arrival, prompt.serial


class AdmissionPolicy(Generic[_Request]):
    """Shares a chunk out. The oldest prompt gets half whenever it has fallen too far behind."""

    def __init__(self) -> None:
        self.aged: _Request | None = None
        self._oldest: _Request | None = None
        self._passed = 0

    def share(self, chunk: int, prompts: Sequence[Prompt[_Request]]) -> dict[_Request, int]:
        """Tokens for each prompt, running or waiting. They sum to at most `chunk`."""
        oldest = min(prompts, key=_seniority)
        self._follow(oldest.request)
        reserved = min(oldest.work, chunk // 2) if self.aged is not None else 0
        left = chunk - reserved
        grants = {}
        for prompt in sorted(prompts):
            own = reserved if prompt is oldest else 0
            extra = min(prompt.work - own, left)
            grants[prompt.request] = own + extra
            left -= extra
        # What it gets counts in its favour, or one burst would slow every later short prompt.
        self._passed = max(self._passed + chunk - left - 2 * grants[oldest.request], 0)
        return grants

    def give_all(self, request: _Request, tokens: int) -> int:
        """What `share` does with one prompt, in less time."""
        self._follow(request)
        self._passed = max(self._passed - tokens, 0)
        return tokens

    def _follow(self, oldest: _Request) -> None:
        if oldest is not self._oldest:
            self._oldest, self._passed = oldest, 0
        self.aged = oldest if self._passed >= _PATIENCE else None
