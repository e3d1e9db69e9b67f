"""What the tuner asks of an op. Trials run in a child process, so they may crash or hang."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from glmpatch.plan import Config

WHOLE_LAYERS = "layers"
"""Among the trials, that of whole layers. It has only `time_us`, with a config for each op."""


class Trial(Protocol):
    """One op, ours and stock's, on synthetic weights.

    Configs pass through JSON, here and in the plan: a tuple comes back as a list.
    """

    @property
    def owns_layout(self) -> bool:
        """Whether our kernel needs the weights in an order that stock's cannot read.

        It must then serve every token count or none.
        """

    @property
    def tolerance(self) -> float:
        """The largest `error` that counts as right."""

    def candidates(self, tokens: int) -> list[Config]:
        """The configs to try, likeliest first: the last are dropped if time runs short."""

    def prepare(self, cases: Sequence[tuple[int, Config]]) -> None:
        """Compiles these (tokens, config) pairs in parallel. Only saves time; may fail."""

    def error(self, tokens: int, config: Config) -> float:
        """Our output's relative error against FP32. May be NaN, and may raise."""

    def time_us(self, tokens: int, config: Config | None) -> float:
        """The time of one call in microseconds; stock's if `config` is None."""


def likeliest_first(
    counts: Sequence[int], candidates: Sequence[Sequence[Config]]
) -> list[tuple[int, Config]]:
    """Every count's first candidate, then every second one, so that a cut falls evenly.

    The counts ascend, which puts those of every decode step before those of prompts.
    """
    return [
        (tokens, config)
        for configs in itertools.zip_longest(*candidates)
        for tokens, config in zip(counts, configs, strict=True)
        if config is not None
    ]


OpenTrials = Callable[..., AbstractContextManager[Mapping[str, Trial]]]
"""(shape, cache format, op names, backends=, ranks=) -> the trials by op name.

An op left out stays stock.
"""
