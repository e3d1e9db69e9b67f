"""A layer's indexer and attention split by token, against the fastest way without the op."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch

from glmpatch.host.gpus import NODE_GPUS
from glmpatch.ops.attention_layers import row_bytes
from glmpatch.ops.choices import Choices
from glmpatch.ops.indexer import adapter as indexer
from glmpatch.ops.prompt_graph.adapter import kernel_arguments
from glmpatch.ops.prompt_graph.testbed import (
    GROUP_OF_LAYERS,
    STREAMS,
    AttentionTestbed,
    checked_rows,
)
from glmpatch.ops.sparse_mla import adapter as sparse_mla
from glmpatch.ops.split import adapter
from glmpatch.ops.split.deal import Deal, RoundRobin
from glmpatch.ops.split.step import SplitConfig, Splitter
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal, arch, together
from glmpatch.ops.testbed.engine import LONGEST_CONTEXT, Layers
from glmpatch.ops.testbed.trial import KernelTrial, in_slot
from glmpatch.plan import Config, Row, Shape
from glmpatch_kernels.all_heads import cases as all_heads
from glmpatch_kernels.all_heads.config import AllHeadsConfig
from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.indexer import cases as index_cases
from glmpatch_kernels.indexer import config as index_config
from glmpatch_kernels.indexer.layout import GROUP
from glmpatch_kernels.prompt_attention import config as prompt_config
from glmpatch_kernels.prompt_attention import reference
from glmpatch_kernels.prompt_attention.cases import DECODE, Request
from glmpatch_kernels.sparse_mla import config as mla_config

_SHORT, _MIDDLING, _LONG = 4096, 16_384, 131_072
# With fewer, most ranks would own no request.
_MIN_TOKENS = 17
_MOST_DECODE_TOKENS, _MOST_WHOLE_TOKENS = 512, 1024


def steps(tokens: int) -> list[list[Request]]:
    """Decodes on short, long and very uneven contexts, then a turn on a short and a long one."""
    count = tokens // DECODE
    decodes = (
        [_SHORT] * count,
        [round(_LONG * (0.75 + number / count / 2)) for number in range(count)],
        [LONGEST_CONTEXT, *[_MIDDLING] * (count - 1)],
    )
    turns = [[*STREAMS, (cached, tokens - DECODE * len(STREAMS))] for cached in (_SHORT, _LONG)]
    if tokens > _MOST_DECODE_TOKENS:
        return turns
    return [*([(context - DECODE, DECODE) for context in each] for each in decodes), *turns]


def _prompt_config(requests: list[Request]) -> prompt_config.PromptConfig | None:
    """None for a decode step."""
    tokens = sum(new for _, new in requests)
    return prompt_config.candidates(tokens)[0] if tokens > DECODE * len(requests) else None


class SplitTrial(KernelTrial):
    op, config_type, slot = "split", SplitConfig, adapter.STATE
    # For vLLM's kernel, which on sm_100 multiplies in FP8. A row that goes astray is 1 away.
    tolerance = 0.15

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        self._first = layers.attention[GROUP_OF_LAYERS][0]
        self._deal = self._connect()
        self._rivals: dict[int, list[list[float]]] = {}

    @cached_property
    def _testbed(self) -> AttentionTestbed:
        return AttentionTestbed(self._layers)

    def _connect(self) -> Callable[[int], Deal]:
        adapter.require_all_heads(self._first)
        return partial(RoundRobin, device=self._first.W_UV.device)

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        # vLLM's exchanges need a row for every rank.
        ways = [True] * (tokens > GROUP * NODE_GPUS) + [False] * (tokens <= _MOST_DECODE_TOKENS)
        kernels = asdict(index_config.candidates(arch())[0])
        configs = [kernels | {"attention": way} for way in ways if tokens >= _MIN_TOKENS]
        own = [each | {"own_kernel": True} for each in configs if each["attention"]]
        return own + configs if arch() == 90 else configs

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        chosen, selected = SplitConfig(**config), shape.index_topk
        selecting = partial(index_cases.rehearse, chosen, selected, arch() >= 100)
        attending = [partial(all_heads.rehearse, AllHeadsConfig(), selected)] * chosen.own_kernel
        return together(selecting, partial(selecting, ragged=True), *attending)

    def error(self, tokens: int, config: Config | None) -> float:
        """The reference attends to the keys that our indexer selects on one rank.

        Infinite if our own kernel is beyond the usual tolerance.
        """
        errors, rows = [], checked_rows(tokens)
        for requests in steps(tokens):
            with self._testbed.step(requests, prompt_config.PromptConfig()) as (step, tensors):
                copy = tuple(None if each is None else each.clone() for each in tensors)
                self._first._sparse_indexer_and_attn(*tensors)
                expected = reference.attend(*kernel_arguments(self._first, step, copy), rows)
            self._first.topk_indices_buffer.fill_(-1)
            with self.serving(config):
                served = self._as_served(requests) if config else (requests,)
                with self._testbed.step(*served) as (_, tensors):
                    self._first._sparse_indexer_and_attn(*tensors)
            errors.append(worst_row_error(tensors[-1][rows], expected))
        worst = torch.tensor(errors).max().item()
        return math.inf if config and config.get("own_kernel") and worst > TOLERANCE else worst

    def time_us(self, tokens: int, config: Config | None) -> float:
        """The geometric mean over the steps. A loss to stock in any of them counts for all."""
        if tokens not in self._rivals:
            self._rivals[tokens] = [list(self._without(each)) for each in steps(tokens)]
        best = statistics.geometric_mean(map(min, self._rivals[tokens]))
        if config is None:
            return best
        with self.serving(config):
            times = [min(self._with(each, config)) for each in steps(tokens)]
        loss = max(us / stock for us, (stock, *_) in zip(times, self._rivals[tokens], strict=True))
        return max(statistics.geometric_mean(times), best * loss if loss > 1 else 0)

    def states(self, choices: Choices[SplitConfig]) -> dict[Any, Splitter]:
        splitter = Splitter(self.op, choices, self._deal, self._first.indexer)
        return dict.fromkeys(self._layers.attention, splitter)

    def least_bytes(self, tokens: int) -> float:
        return tokens / self._layers.ranks * self._layers.shape.index_topk * row_bytes(self._first)

    def _as_served(self, requests: list[Request]) -> tuple[Any, ...]:
        """The testbed's arguments, while the op is installed."""
        splitter, config = self.slot.get(self._first), _prompt_config(requests)
        return requests, config, config and splitter and splitter.step(sum(n for _, n in requests))

    def _with(self, requests: list[Request], config: Config) -> Iterator[float]:
        """A decode step's attention that is not split is stock's, or that of `sparse_mla`."""
        yield self._testbed.time_us(*self._as_served(requests))
        if not (config["attention"] or _prompt_config(requests)):
            with self._sparse_mla(requests):
                yield self._testbed.time_us(requests)

    def _sparse_mla(self, requests: list[Request]) -> AbstractContextManager[None]:
        config = mla_config.candidates(DECODE * len(requests))[0]
        return _default(sparse_mla, self._layers.attention, config)

    def _without(self, requests: list[Request]) -> Iterator[float]:
        """Stock's time, then those of our ops that serve such a step on one rank."""
        yield self._testbed.time_us(requests)
        tokens = sum(new for _, new in requests)
        if config := _prompt_config(requests):
            if tokens <= _MOST_WHOLE_TOKENS:
                yield self._testbed.time_us(requests, config)
            return
        caches = indexer.key_caches(self._layers.attention)
        with self._sparse_mla(requests):
            yield self._testbed.time_us(requests)
            with _default(indexer, caches, index_config.candidates(arch())[0]):
                yield self._testbed.time_us(requests)


def _default(other: Any, modules: list[Any], config: Any) -> AbstractContextManager[None]:
    """Has the adapter of another op serve every size."""
    choices = Choices("", type(config), [Row(1, asdict(config))])
    return in_slot(other.STATE, dict.fromkeys(modules, choices))
