"""Keeps a request that has passed others from losing its place in the prefix cache."""

import math
from collections.abc import Container, Sequence

from vllm.v1.request import Request

from glmpatch.patches.scheduler.admission import Prompt
from glmpatch.patches.scheduler.prefixes import Prefixes


class EarlyEnds:
    """Blocks are evicted in the order in which their requests ended.

    One that ends early would go before the prompts that it passed, and its next turn would compute
    it again. So its blocks count as freed in the step in which it would have ended without passing.
    """

    def __init__(self, prefixes: Prefixes) -> None:
        self._prefixes = prefixes
        self._leads: dict[Request, int] = {}  # in steps

    def note(
        self, prompts: Sequence[Prompt[Request]], passing: Container[Request], chunk: int
    ) -> None:
        ahead = 0
        for prompt in prompts:
            if prompt.request in passing:
                self._leads.setdefault(prompt.request, math.ceil(ahead / chunk))
            else:
                ahead += prompt.work

    def step(self) -> None:
        for request in [each for each in self._leads if each.is_finished()]:
            self._leads[request] -= 1
            if self._leads[request] < 0:
                del self._leads[request]
                self._prefixes.refresh(request)
