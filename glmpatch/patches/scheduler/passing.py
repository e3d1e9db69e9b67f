"""Which prompts may pass those ahead of them, and how much of a chunk they get."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from glmpatch.patches.scheduler.admission import AdmissionPolicy, Prompt

_Request = TypeVar("_Request", bound=Hashable)
# A prompt passes only if it saves this many times the wait that it causes. An early first token
# does not always bring the last one forward, so a bare gain would not be enough.
_LEAST_GAIN = 8
# Any change moves the edges of later steps, which can cost as much as a small saving brings.
_LEAST_CHUNKS = 3
_LEAST_TOKENS = 8192
_OTHERS = "the prompts that keep their order"


class PassingPolicy(Generic[_Request]):
    """Those that pass go shortest first. The others age as one, and then get half of each chunk."""

    def __init__(self) -> None:
        self._shares: AdmissionPolicy[Hashable] = AdmissionPolicy()

    def reserve(
        self, chunk: int, prompts: Sequence[Prompt[_Request]], most: int | None = None
    ) -> dict[_Request, int]:
        """Tokens for those of `prompts`, in vLLM's order, that pass. None gets over `most`."""
        passing = list(_passing(prompts, max(_LEAST_CHUNKS * chunk, _LEAST_TOKENS)))
        if not passing:
            self._shares.give_all(_OTHERS, chunk)
            return {}
        claims = [
            Prompt[Hashable](0, min(each.work, most or each.work), 0, each.serial, each.request)
            for each in passing
        ]
        # They have less work than all others together, and so sort ahead of them.
        others = Prompt[Hashable](0, sum(each.work for each in prompts), -1, -1, _OTHERS)
        grants = self._shares.share(chunk, [others, *claims])
        return {each.request: grants[each.request] for each in passing if grants[each.request]}


def _passing(prompts: Sequence[Prompt[_Request]], least: int) -> Iterator[Prompt[_Request]]:
    passed, saved, best = 0, 0, math.inf
    for prompt in prompts:
        is_worth_it = saved >= max(_LEAST_GAIN * passed * prompt.work, least)
        if is_worth_it and prompt.ready and prompt.priority <= best:
            yield prompt
        else:
            passed, saved, best = passed + 1, saved + prompt.work, min(best, prompt.priority)
