"""The settings and the requests that the simulation and the GPU run share."""

import random
from dataclasses import dataclass, field

import numpy as np

from glmpatch.evaluation.benchmark.streams import Request

MAX_MODEL_LEN = 131_072
MAX_REQUESTS = 32
LARGEST_CHUNK = 8192
_GRAPHS = (16, 32, 64, *range(128, 1025, 64), 1536, 2048, 4096, LARGEST_CHUNK)
REQUEST_GRAPHS = (1, 2, 4, 8, 12, 16, 24, MAX_REQUESTS)

# The chance that a draft and all before it are accepted. The first are the steps between the
# mean lengths that InferenceX publishes for GLM-5.2: 1.84, 2.50, 2.99, 3.33 and 3.61.
ACCEPTANCE = {"published": (0.84, 0.66, 0.49, 0.34, 0.28), "collapsed": (0.02, 0.0, 0.0, 0.0, 0.0)}


@dataclass(frozen=True)
class Setting:
    """One server. With no patches named, the scheduler is stock."""

    patches: tuple[str, ...] = ()
    chunk: int = LARGEST_CHUNK
    threshold: int = 0
    drafts: int = 0
    adaptive: bool = False  # the threshold rises to a fair share of the chunk
    window: int = 0  # of cache-aware admission, which is then on however empty the cache is

    @property
    def graphs(self) -> list[int]:
        return [size for size in _GRAPHS if size <= self.chunk]


@dataclass
class Trace:
    """A request, and when its tokens came. Times are seconds from the start of the load."""

    arrival: float
    prompt_tokens: int
    output_tokens: int
    times: list[float] = field(default_factory=list)  # one for each step that gave tokens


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
