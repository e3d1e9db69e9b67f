"""Requests whose prompts share prefixes, and which may wait for each other's answers."""

import random
from dataclasses import dataclass

import numpy as np

from glmpatch.evaluation.benchmark.streams import Request


@dataclass(frozen=True)
class Call(Request):
    """With what only the simulation heeds."""

    prompt: list[int]
    priority: int = 0
    patience: float | None = None  # seconds after which the client hangs up


@dataclass
class Outcome:
    """Times are seconds from the start of the load."""

    arrival: float
    first_token: float | None  # None if the client hung up before it
    end: float
    prefill_tokens: int  # computed for it, a second time after a preemption too

    @property
    def wait(self) -> float:
        return (self.end if self.first_token is None else self.first_token) - self.arrival

    @property
    def latency(self) -> float:
        return self.end - self.arrival


def fresh_tokens(rng: random.Random, count: float) -> list[int]:
    """Token ids that no other prompt has in this order."""
    return np.random.default_rng(rng.getrandbits(64)).integers(300, 2000, int(count)).tolist()
