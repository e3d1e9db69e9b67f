"""The benchmark's workloads, and the requests of one run of each."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import texts

LONG_PREFILLS = "long-prefills"
OWN = "own"
_LONG_PROMPT = 32_768


@dataclass(frozen=True)
class Request:
    prompt: str
    output_tokens: int


@dataclass(frozen=True)
class Workload:
    """`count` requests, `concurrency` at a time. Prompt lengths are met to about 2%.

    The first `shared_tokens` of every prompt are the same. With `long_prefills`, the requests are
    streams, and that many long prompts arrive in turn while they run. `own` replaces our text.
    """

    name: str
    concurrency: int
    count: int
    input_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    long_prefills: int = 0
    own: Sequence[str] = ()

    @property
    def context_needed(self) -> int:
        longest = _LONG_PROMPT if self.long_prefills else self.shared_tokens + self.input_tokens
        return int(1.05 * longest) + self.output_tokens

    def __str__(self) -> str:
        if self.own:
            return f"{self.count} of your prompts, {self.concurrency} at a time, as chat"
        lengths = f"{self.input_tokens:,} tokens in and {self.output_tokens} out"
        if self.long_prefills:
            return (
                f"{self.count} streams of {lengths}, while {self.long_prefills} prompts of "
                f"{_LONG_PROMPT:,} arrive. TTFT is theirs; ITL is the streams' while they wait"
            )
        shared = f", after {self.shared_tokens:,} shared" if self.shared_tokens else ""
        return f"{self.count} requests, {self.concurrency} at a time, {lengths}{shared}"

    def shortened(self) -> "Workload":
        """The same traffic in far less time: for warm-up, and for --quick."""
        keep_input = self.input_tokens > _LONG_PROMPT
        return replace(
            self,
            count=min(self.count, max(2, self.concurrency)),
            input_tokens=self.input_tokens if keep_input else self.input_tokens // 8,
            output_tokens=max(8, self.output_tokens // (4 if self.long_prefills else 16)),
            long_prefills=min(self.long_prefills, 2),
        )

    def requests(self, seed: int, characters_per_token: float) -> list[Request]:
        rng = random.Random(seed)

        def label() -> str:
            """Opens each text, so that the prefix cache holds nothing of it."""
            return f"[{rng.getrandbits(48):012x}]\n"

        def prose(tokens: int) -> str:
            characters = int(tokens * characters_per_token)
            return (label() + texts.write(texts.sentence, rng, characters))[:characters]

        if self.own:
            opening = label()  # One for the run: what your prompts share, they still share.
            return [Request(opening + text, self.output_tokens) for text in self.own[: self.count]]
        shared = prose(self.shared_tokens)
        requests = [
            Request(shared + prose(self.input_tokens), self.output_tokens)
            for _ in range(self.count)
        ]
        if self.long_prefills:
            # These take turns in the one free slot. The first only lets the streams get going.
            lengths = [self.input_tokens] + [_LONG_PROMPT] * self.long_prefills
            requests += [Request(prose(length), 8) for length in lengths]
        return requests


_WORKLOADS = (
    Workload("single", 1, 8, 4096, 512),
    Workload("c4", 4, 16, 4096, 512),
    Workload("c16", 16, 32, 4096, 512),
    Workload("c64", 64, 128, 4096, 512),
    Workload("long-context", 2, 4, 36_000, 512),
    Workload(LONG_PREFILLS, 9, 8, 512, 1024, long_prefills=6),
    Workload("shared-prefix", 16, 32, 512, 256, shared_tokens=16_384),
)
NAMES = (*(workload.name for workload in _WORKLOADS), OWN)


def select(names: Sequence[str] | None, own: Sequence[str], *, quick: bool) -> list[Workload]:
    """The named workloads, or all; and the user's `own` prompts, if there are any."""
    if names and OWN in names and not own:
        raise GlmpatchError(f"The workload {OWN} needs --prompts FILE.")
    chosen = [workload for workload in _WORKLOADS if not names or workload.name in names]
    if own:
        chosen.append(Workload(OWN, 4, len(own), 0, 512, own=own))
    return [workload.shortened() for workload in chosen] if quick else chosen
