"""Small seeded loads, each with a server of its own, made to catch a scheduler out."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from bench.scheduler.workloads import Call, Setting, fresh_tokens

_TOKENS_PER_S = 9000  # about what the modelled GPU prefills
# A load's longest fresh prompt, and the chunks that it is served with.
_CHUNKS = {4096: (256, 512), 12_000: (512, 960, 2048), 48_000: (2048, 8192, 8192)}


@dataclass(frozen=True)
class Load:
    setting: Setting
    max_num_seqs: int
    policy: str
    cache_tokens: int
    calls: list[Call]


def random_load(seed: int) -> Load:
    rng = random.Random(seed)
    longest = rng.choice(list(_CHUNKS))
    traffic = _Traffic(rng, longest)
    for _ in range(rng.randint(3, 5)):
        rng.choice(traffic.kinds)()
    policy = "priority" if rng.random() < 0.2 else "fcfs"
    impatient = rng.choice((0, 0, 0, 0.15))
    calls = [
        replace(
            call,
            priority=rng.randrange(3) if policy == "priority" else 0,
            patience=rng.uniform(0, traffic.span) if rng.random() < impatient else None,
        )
        for call in traffic.calls
    ]
    chunk = rng.choice(_CHUNKS[longest])
    threshold = chunk // rng.choice((2, 4)) if rng.random() < 0.2 else 0
    setting = Setting(
        chunk=chunk,
        threshold=threshold,
        adaptive=bool(threshold) and rng.random() < 0.5,
        drafts=rng.choice((0, 3, 3, 5)),
        window=16 if rng.random() < 0.1 else 0,
    )
    largest = max(len(call.prompt) + call.output_tokens for call in calls) + 256
    # Barely one request; a few; a part of the load; all of it, with room to spare.
    cache = rng.choice(
        (
            largest * rng.uniform(1, 1.5),
            largest * rng.uniform(1.5, 3),
            max(largest, traffic.tokens * rng.uniform(0.4, 1)),
            largest + 3 * traffic.tokens,
            largest + 3 * traffic.tokens,
        )
    )
    return Load(setting, rng.choice((2, 4, 8, 32, 32, 256)), policy, int(cache), calls)


class _Traffic:
    def __init__(self, rng: random.Random, longest: int) -> None:
        self._rng, self._longest = rng, longest
        self.span = rng.uniform(1, 8) * longest / _TOKENS_PER_S  # in which the traffic begins
        self.calls: list[Call] = []
        self.tokens = 0  # distinct ones, answers included
        self._system = self._fresh(rng.choice((0, 0.02, 0.2)), 0.2) if rng.random() < 0.5 else []
        self.kinds: list[Callable[[], None]] = [
            self._tree,
            self._conversations,
            self._burst,
            self._chats,
            self._long_prompts,
            self._long_answers,
        ]

    def _tree(self) -> None:
        """Prompts that branch off each other, and arrive in any order. Some are the same."""
        rng, start = self._rng, self._start()
        prompts = [self._system + self._fresh(0.2, 1)]
        for _ in range(rng.randint(2, 7)):
            parent = rng.choice(prompts)
            kept = rng.choice((len(parent), rng.randint(1, len(parent))))
            prompts.append(parent[:kept] + self._fresh(0, rng.choice((0, 0.02, 0.02, 0.3))))
        spread = rng.choice((0.01, 0.3, 1)) * self._longest / _TOKENS_PER_S
        for prompt in prompts:
            self._add(prompt, self._answer(), start + rng.uniform(0, spread))

    def _conversations(self) -> None:
        rng = self._rng
        for _ in range(rng.randint(1, 3)):
            prompt = self._system + self._fresh(0.05, 0.6)
            self._add(prompt, self._answer(), self._start() / 2)
            for _ in range(rng.randint(1, 4)):
                prompt = prompt + self._fresh(0.005, rng.choice((0.02, 0.02, 0.2)))
                pause = rng.expovariate(6 / self.span)
                self._add(prompt, self._answer(), pause, after=len(self.calls) - 1)

    def _burst(self) -> None:
        start = self._start()
        for _ in range(self._rng.randint(4, 12)):
            own = self._fresh(0.005, self._rng.choice((0.03, 0.03, 0.3)))
            self._add(self._system + own, self._answer(), start)

    def _chats(self) -> None:
        for _ in range(self._rng.randint(5, 12)):
            self._add(self._system + self._fresh(0.001, 0.06), self._answer(), self._start())

    def _long_prompts(self) -> None:
        for _ in range(self._rng.randint(1, 2)):
            self._add(self._fresh(0.5, 1), self._answer(), self._start() / 2)

    def _long_answers(self) -> None:
        """They outgrow a tight cache, and so are preempted."""
        start = self._start()
        for _ in range(self._rng.randint(3, 6)):
            self._add(self._fresh(0.02, 0.3), self._rng.randint(100, 300), start)

    def _add(self, prompt: list[int], answer: int, delay: float, after: int | None = None) -> None:
        self.tokens += answer
        self.calls.append(Call(prompt, answer, delay, after))

    def _fresh(self, low: float, high: float) -> list[int]:
        """Between these shares of the longest prompt."""
        tokens = fresh_tokens(self._rng, self._rng.uniform(low, high) * self._longest)
        self.tokens += len(tokens)
        return tokens

    def _answer(self) -> int:
        return self._rng.choice((1, self._rng.randint(2, 16), self._rng.randint(16, 64)))

    def _start(self) -> float:
        return self._rng.uniform(0, self.span)
