"""The requests of each check. A script takes the draft lengths on offer, the longest first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Prompt:
    """`tokens` follow `cached` ones, which steps of their own compute."""

    tokens: int
    cached: int = 0
    decodes: bool = True
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0})


@dataclass(frozen=True)
class Step:
    """It is repeated until its prompts are done. Earlier requests decode in it, unless `alone`.

    It makes `drafts` drafts, or the default number, and verifies no more than that.
    """

    prompts: tuple[Prompt, ...] = ()
    drafts: int | None = None
    alone: bool = False


Script = Callable[[Sequence[int]], list[Step]]

# vLLM's graphs pad seven requests. These soon need a second block, and two of them sample.
_SEVEN = (
    *map(Prompt, (58, 9, 17, 45, 12)),
    *(Prompt(tokens, sampling={"temperature": 1}) for tokens in (33, 20)),
)


def padded(_lengths: Sequence[int]) -> list[Step]:
    return [Step(_SEVEN), *[Step()] * 5]


def each_length(lengths: Sequence[int]) -> list[Step]:
    return [Step(_SEVEN, lengths[0]), *(Step(drafts=length) for length in lengths)]


def turn_and_each_length(lengths: Sequence[int]) -> list[Step]:
    """The first drafts of prompts are few, since each further one may meet a near-tie."""
    fewest = min(filter(None, lengths), default=None)
    return [
        Step((*_SEVEN, Prompt(200, cached=2100)), fewest),
        *(Step(drafts=length) for length in (*lengths[:1], *lengths)),
    ]


def crowded(_lengths: Sequence[int]) -> list[Step]:
    """Ever more requests decode, of which one is long enough for its keys to be selected."""
    more = [Step(tuple(Prompt(9 + n % 5) for n in range(count))) for count in (6, 8, 16, 32)]
    return [Step((Prompt(2500),)), *(step for each in more for step in (each, Step()))]


def prompts(_lengths: Sequence[int]) -> list[Step]:
    """Beside decoding requests, a step for each size that is tuned, and a cached turn.

    The last two sizes are those whose graphs may borrow weights.
    """
    sizes = ((11,), (200, 190), (900,), (1500, 1000), (3300, 401))
    return [
        Step((Prompt(40), Prompt(58), Prompt(11))),
        *(Step(tuple(Prompt(tokens, decodes=False) for tokens in each)) for each in sizes),
        Step((Prompt(200, cached=3800, decodes=False),)),
    ]


def long_prompts(_lengths: Sequence[int]) -> list[Step]:
    """Beside decoding requests, a step for each size that is tuned. None fills its ranks evenly."""
    sizes = ((2600,), (3300, 401), (2500, 2203))
    return [
        Step((Prompt(40), Prompt(11))),
        *(Step(tuple(Prompt(tokens, decodes=False) for tokens in each)) for each in sizes),
    ]


def repeated(lengths: Sequence[int]) -> list[Step]:
    """A step is replayed if the last had the same requests and as many drafts."""
    # So hot that even a model that is sure of its answer shows a wrong seed or setting.
    sparse = Prompt(2500, sampling={"temperature": 2, "top_p": 0.9})
    return [
        Step(_SEVEN, lengths[0]),
        *(Step(drafts=length) for length in lengths if length for _ in range(2)),
        Step((sparse,), alone=True),
        *[Step()] * 3,
    ]
