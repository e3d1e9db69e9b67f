"""The loads, the settings and the scores that the simulation and the GPU run share."""

import itertools
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from glmpatch.patches.scheduler import SCHEDULER_PATCHES

VERSION = 3
"""Of the loads. Results of different versions cannot be compared; rows with none are of 1."""

# The limits are fixed here, before any run. A request meets them or not as a whole.
TARGET_S = 0.100
_INTER_TOKEN_LIMIT_S = 1.15 * TARGET_S  # for 99% of a request's gaps
_FIRST_TOKEN_LIMIT_S = 1.0
_LONG_FIRST_TOKEN_LIMIT_S = 30.0
_LONG = 32_768

RATES = {"mixed": 1, "busy": 2}
"""The loads of chats among long prompts, and how fast their requests come."""

MAX_MODEL_LEN = 66_560
MAX_REQUESTS = 32
# With much less, long prompts that wait for room hold up stock's queue. A B200 has far more.
CACHE_TOKENS = 268_800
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
    interval: int = 1
    drafts: int = 0
    acceptance: str = "published"
    adaptive: bool = False  # the threshold rises to a fair share of the chunk
    window: int = 0  # of cache-aware admission, which is then on however empty the cache is
    passing_share: str = ""  # GLMPATCH_PASSING_SHARE

    @property
    def name(self) -> str:
        side = "glmpatch" if self.patches else "stock"
        if len(self.patches) == 1 and not self.drafts:
            side = self.patches[0]
        if self.drafts:
            return f"{side}-{self.acceptance}-k{self.drafts}"
        name = f"{side}-chunk{self.chunk}-threshold{self.threshold}-interval{self.interval}"
        return name + "-adaptive" * self.adaptive

    @property
    def server(self) -> "Setting":
        """Acceptance is changed while a server runs."""
        return replace(self, acceptance="published")

    @property
    def graphs(self) -> list[int]:
        return [size for size in _GRAPHS if size <= self.chunk]


# Two of the long prompts fill more than a third of this small cache.
STEERED = Setting(("timed_chunks", "short_first"), passing_share="0.75")
ALONE = [Setting(("timed_chunks",)), replace(STEERED, patches=("short_first",), chunk=960)]
"""Each policy without the other. `short_first` gets the rivals' chunk."""
SWEEP = [
    Setting(chunk=chunk, threshold=int(chunk * share), interval=interval, adaptive=adaptive)
    for chunk in (384, 512, 640, 768, 896, 960, 1024, 2048, LARGEST_CHUNK)
    for share in (0, 3 / 4, *(1 / parts for parts in (2, 3, 4, 6, 8, 9, 10, 12, 32)))
    for interval, adaptive in ((1, False), (1, True), (2, False), (4, False))
    if (share or not adaptive) and (share != 1 / 32 or chunk > 1024)
]
RIVALS = [
    Setting(chunk=960, threshold=320),
    Setting(chunk=960, threshold=106, adaptive=True),
    Setting(chunk=960, threshold=160, adaptive=True),
    Setting(chunk=2048, threshold=64, adaptive=True),
]
"""SWEEP's best in simulation: first on the mixed load, last on the busy one, and two between."""
LARGEST = Setting()

DRAFTING = Setting(("draft_length",), drafts=5)
DRAFT_SETTINGS = [
    # In simulation, a length of 1 is at least 13% behind the best at every batch size.
    *(Setting(drafts=length) for length in range(2, 6)),
    DRAFTING,
    Setting(drafts=5, acceptance="collapsed"),
    replace(DRAFTING, acceptance="collapsed"),
]
TURNS = 6
"""How often `draft_length` and a fixed length each serve a load when they take turns."""


def switches(patches: Sequence[str], also_off: Sequence[str] = ()) -> dict[str, str]:
    """The variables that turn these scheduler patches on and the others off."""
    off = [patch.name for patch in SCHEDULER_PATCHES if patch.name not in patches]
    return {"GLMPATCH_ENABLE": ",".join(patches), "GLMPATCH_DISABLE": ",".join([*also_off, *off])}


@dataclass
class Trace:
    """A request, and when its tokens came. Times are seconds from the start of the load."""

    arrival: float
    prompt_tokens: int
    output_tokens: int
    times: list[float] = field(default_factory=list)  # one for each step that gave tokens

    def prompt(self) -> list[int]:
        """Different for every request, so that nothing is cached."""
        seed = (round(self.arrival * 1e9), self.prompt_tokens, self.output_tokens)
        return np.random.default_rng(seed).integers(300, 2000, self.prompt_tokens).tolist()


def loads(setting: Setting) -> dict[str, list[Trace]]:
    """Run in this order on one server. Those named "warm-up" are not scored."""
    if setting.drafts:
        # Fewer streams need more tokens to average their luck out. Collapsed ones have none.
        published = setting.acceptance == "published"
        tokens = {1: 7000, 4: 2500, 16: 1000} if published else dict.fromkeys((1, 4, 16), 400)
        return {"warm-up": _streams(3, 200)} | {
            f"drafts_b{requests}": _streams(requests, each) for requests, each in tokens.items()
        }
    chats = [Trace(4 + index / 2, 200 * (1 + index), 96) for index in range(6)]
    return {
        "warm-up": [Trace(0, 40_960, 1), Trace(3.9, 24_576, 1), *chats],
        **{name: _mixed(seconds=60, seed=0, rate=rate) for name, rate in RATES.items()},
        "lone": [Trace(0, 65_536, 1)],
    }


def measured_loads(setting: Setting) -> dict[str, list[Trace]]:
    """A load takes a GPU a minute, so a setting runs only those that it is compared on."""
    skipped = {STEERED: (), RIVALS[0]: ("lone",), LARGEST: ("mixed", "busy")}
    names = skipped.get(setting, ("mixed", "lone"))
    return {name: traces for name, traces in loads(setting).items() if name not in names}


def turn_loads(acceptance: str) -> dict[str, list[Trace]]:
    """One turn of each load. It takes seconds, in which the host's speed changes little."""
    published = acceptance == "published"
    tokens = {1: 2000, 4: 600, 16: 400} if published else dict.fromkeys((1, 4, 16), 100)
    return {f"turns_b{requests}": _streams(requests, each) for requests, each in tokens.items()}


def score_turns(fixed: Sequence[float], steered: Sequence[float]) -> dict[str, float]:
    """From each side's output tokens a second, turn by turn. The error is the standard one."""
    percents = 100 * np.divide(steered, fixed)
    return {
        "output_tokens_per_s": statistics.harmonic_mean(fixed),
        "steered_tokens_per_s": statistics.harmonic_mean(steered),
        "steered_percent": statistics.geometric_mean(percents),
        "percent_error": statistics.stdev(percents.tolist()) / len(percents) ** 0.5,
    }


def _streams(count: int, tokens: int) -> list[Trace]:
    return [Trace((count + index / count) * 1e-4, 256, tokens) for index in range(count)]


def _mixed(seconds: int, seed: int, rate: int) -> list[Trace]:
    """At a rate of 1: 1.5 chats a second, and a 32K to 64K prompt in 10, all at random times."""
    rng = random.Random(seed)
    traces, now = [], 0.0
    while (now := now + rng.expovariate(1.5 * rate)) < seconds:
        traces.append(Trace(now, rng.randint(100, 1500), rng.randint(64, 192)))
    for _ in range(seconds * rate // 10):
        traces.append(Trace(rng.uniform(0, seconds), rng.randint(_LONG, 2 * _LONG), 16))
    return sorted(traces, key=lambda trace: trace.arrival)


def score(traces: Sequence[Trace]) -> dict[str, float]:
    gaps = [gap for trace in traces for gap in _gaps(trace)]
    seconds = max(trace.times[-1] for trace in traces)
    return {
        "requests": len(traces),
        "within_limits": sum(not (_late(trace) or _stalled(trace)) for trace in traces),
        "late": sum(map(_late, traces)),
        "stalled": sum(map(_stalled, traces)),
        "output_tokens_per_s": sum(trace.output_tokens for trace in traces) / seconds,
        "itl_p99_ms": 1e3 * float(np.percentile(gaps or [0], 99)),
        "ttft_max_ms": 1e3 * max(trace.times[0] - trace.arrival for trace in traces),
    }


def _late(trace: Trace) -> bool:
    limit = _LONG_FIRST_TOKEN_LIMIT_S if trace.prompt_tokens >= _LONG else _FIRST_TOKEN_LIMIT_S
    return trace.times[0] - trace.arrival > limit


def _stalled(trace: Trace) -> bool:
    return float(np.percentile(_gaps(trace) or [0], 99)) > _INTER_TOKEN_LIMIT_S


def _gaps(trace: Trace) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(trace.times)]
