"""Shares a chunk among prompts: by client priority, then least work first, with ageing."""

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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


class ShortestFirstQueue(Generic[_Request]):
    """A waiting queue with the methods of vLLM's. Its head is found without a scan.

    It is for a scheduler of your own. Ours keeps vLLM's queue, as a prompt's work changes.
    """

    def __init__(self, describe: Callable[[_Request], tuple[int, int, float]]) -> None:
        """`describe` gives a request's priority, work and arrival when it joins."""
        self._describe = describe
        self._serials = itertools.count()
        self._prompts: dict[_Request, Prompt[_Request]] = {}
        self._by_work: list[Prompt[_Request]] = []
        self._by_age: list[Prompt[_Request]] = []
        self.promoted: _Request | None = None  # goes first while it is in the queue

    def front(
        self, tokens: int, seats: int, ready: Callable[[_Request], bool] = lambda _: True
    ) -> list[Prompt[_Request]]:
        """The prompts that could start in a step: the shortest, up to a budget, and the oldest."""
        prompts: list[Prompt[_Request]] = []
        for prompt in self._by_work:
            if len(prompts) >= seats:
                break
            if not ready(prompt.request):
                continue
            prompts.append(prompt)
            if (tokens := tokens - prompt.work) <= 0:
                break
        if prompts and (oldest := self._by_age[0]) not in prompts and ready(oldest.request):
            prompts.append(oldest)
        return prompts

    def add_request(self, request: _Request) -> None:
        prompt = Prompt(*self._describe(request), next(self._serials), request)
        self._prompts[request] = prompt
        bisect.insort(self._by_work, prompt)
        bisect.insort(self._by_age, prompt, key=_seniority)

    prepend_request = add_request

    def prepend_requests(self, requests: Iterable[_Request]) -> None:
        for request in requests:
            self.add_request(request)

    def peek_request(self) -> _Request:
        if self.promoted is not None and self.promoted in self._prompts:
            return self.promoted
        return self._by_work[0].request

    def pop_request(self) -> _Request:
        self.remove_request(request := self.peek_request())
        return request

    def remove_request(self, request: _Request) -> None:
        prompt = self._prompts.pop(request)
        del self._by_work[bisect.bisect_left(self._by_work, prompt)]
        del self._by_age[bisect.bisect_left(self._by_age, _seniority(prompt), key=_seniority)]

    def remove_requests(self, requests: Iterable[_Request]) -> None:
        for request in self._prompts.keys() & requests:
            self.remove_request(request)

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[_Request]:
        return (prompt.request for prompt in self._by_work)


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
