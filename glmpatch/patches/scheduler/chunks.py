"""Sizes a prefill chunk so that the step holds an inter-token target."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from glmpatch.patches.scheduler.cost import CostModel
from glmpatch.patches.scheduler.step import Step

# With this many tokens in a step, attention leaves our kernel for vLLM's. With this many prefill
# tokens, vLLM splits it across the ranks.
_LARGE = 1024
_SMALLEST = 128
_EAGER_STRIDE = 128
# When even the cheapest step is too slow, a little more time buys much more prefill.
_SLACK = 1.1


class ChunkPolicy:
    """Cost jumps where attention changes kernel or is sharded, and where the CUDA graphs end.

    So each range between those cliffs has its own cost model, and a larger chunk may be the
    cheaper one.
    """

    def __init__(
        self, target_s: float, largest: int, graph_sizes: Sequence[int], ranks: int
    ) -> None:
        """`largest` and `graph_sizes` count a step's tokens, decodes included."""
        self.target_s = target_s
        self.unreachable = False
        graphs = sorted(size for size in graph_sizes if size <= largest)
        self._largest_graph = max(graphs, default=0)
        eager = range(self._largest_graph + _EAGER_STRIDE, largest, _EAGER_STRIDE)
        # A step is padded to its graph's size, so any other size wastes tokens.
        self._sizes = sorted({*graphs, *eager, largest})
        self._models: dict[tuple[bool, ...], CostModel] = defaultdict(
            lambda: CostModel(size=7, memory=64)
        )
        self._sharded_from = _LARGE if ranks > 1 else 0
        self._largest_timed = _SMALLEST
        self._spans: dict[int, list[tuple[int, int, CostModel]]] = {}  # by decode tokens

    def observe(self, step: Step, seconds: float) -> None:
        size = step.decode_tokens + step.prefill_tokens
        padding = self._sizes[self._index(size)] - size if size <= self._largest_graph else 0
        self._model(step.decode_tokens, size).observe(_features(step, size, padding), seconds)
        if step.prefill_tokens > self._largest_timed:
            self._largest_timed = step.prefill_tokens
            self._spans.clear()

    def choose(self, step: Step) -> int:
        """How many prefill tokens to add to a step's decodes."""
        spans = self._spans.get(step.decode_tokens) or self._split(step.decode_tokens)
        if not step.decodes:
            return self._fastest(step, spans)
        # Within a range, cost is a line: (first index, end index, first cost, cost per token).
        lines: list[tuple[int, int, float, float]] = []
        untried, cheapest, beyond = None, math.inf, 0.0
        for start, stop, model in spans:
            size = self._sizes[start]
            if not model.trusted:
                # If the range below would miss the target here, only sharding can do better.
                if beyond <= self.target_s or 0 < self._sharded_from <= size - step.decode_tokens:
                    untried = untried or size
                continue
            cost = model.predict(_features(step, size))
            slope = model.weights[1] / 1e3 + model.weights[2] * step.prefill_context / 1e8
            lines.append((start, stop, cost, slope))
            cheapest = min(cheapest, cost)
            beyond = cost + slope * (self._sizes[min(stop, len(self._sizes) - 1)] - size)

        limit = max(self.target_s, cheapest * _SLACK)
        best = 0
        for start, stop, cost, slope in lines:
            if cost <= limit:
                most = self._sizes[start] + (limit - cost) / max(slope, 1e-12)
                best = self._sizes[bisect.bisect_right(self._sizes, most, start, stop) - 1]
        # Only measuring a range shows its cost. Leaving the graphs is tried only from near by.
        holds = bool(best) and cheapest <= self.target_s
        if untried and (not holds or best < untried <= max(2 * best, self._largest_graph)):
            best = untried
        self.unreachable = not holds and untried is None
        chunk = max(best - step.decode_tokens, 0)
        if self.unreachable and chunk <= self._largest_timed < 1.5 * chunk:
            # If the host bounds the step, twice the tokens cost no more. Only trying shows it.
            return self._sizes[self._index(best + chunk)] - step.decode_tokens
        return chunk

    def _fastest(self, step: Step, spans: list[tuple[int, int, CostModel]]) -> int:
        """The largest chunk, unless one below a cliff has clearly cost less a token."""
        largest = self._sizes[-1]
        ends = {self._sizes[stop - 1]: model for _, stop, model in spans if model.trusted}
        if largest not in ends:
            return largest
        costs = {size: model.predict(_features(step, size)) / size for size, model in ends.items()}
        costs[largest] /= _SLACK
        return min(costs, key=costs.__getitem__)

    def _split(self, decoding: int) -> list[tuple[int, int, CostModel]]:
        """The sizes worth weighing beside these decode tokens: (first index, end index, model)."""
        first = self._index(decoding + _SMALLEST)
        # A fit says little about sizes far beyond those that it has seen.
        end = self._index(decoding + max(2 * self._largest_timed, self._sharded_from)) + 1
        cliffs = (_LARGE, decoding + self._sharded_from, self._largest_graph + 1)
        inner = (bisect.bisect_left(self._sizes, cliff) for cliff in cliffs)
        edges = sorted({first, end, *(edge for edge in inner if first < edge < end)})
        self._spans[decoding] = [
            (start, stop, self._model(decoding, self._sizes[start]))
            for start, stop in itertools.pairwise(edges)
        ]
        return self._spans[decoding]

    def _index(self, tokens: int) -> int:
        """Of the smallest size that holds these tokens, or else of the largest."""
        return min(bisect.bisect_left(self._sizes, tokens), len(self._sizes) - 1)

    def _model(self, decoding: int, size: int) -> CostModel:
        sharded = size - decoding >= self._sharded_from
        return self._models[size >= _LARGE, sharded, size > self._largest_graph]


def _features(step: Step, size: int, padding: int = 0) -> tuple[float, ...]:
    """The indexer scores every token against its whole context; the rest costs by the token.

    Padding costs less than tokens do, since attention skips it.
    """
    return (
        1.0,
        size / 1e3,
        (size - step.decode_tokens) * step.prefill_context / 1e8,
        step.decode_tokens / 1e2,
        step.decode_tokens * step.decode_context / 1e7,
        step.drafted_before / 5,
        padding / 1e3,
    )
