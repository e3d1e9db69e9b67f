"""The benchmark's workloads, and the requests of one run of each."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import texts
from glmpatch.evaluation.benchmark import replay
from glmpatch.evaluation.benchmark.replay import Pace
from glmpatch.evaluation.benchmark.streams import Request
from glmpatch.evaluation.conversations import ANSWER_TOKENS
from glmpatch.evaluation.prompt_layouts import Own

LONG_PREFILLS = "long-prefills"
OWN = "own"
_LONG_PROMPT = 32_768
_TURN_OVERHEAD = 128  # The tokens of a tool call, and of the chat template around it.
_READ_FILE = {
    "name": "read_file",
    "description": "Return the text of a file in the project.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
}


@dataclass(frozen=True)
class Workload:
    """`count` requests, `concurrency` at a time. Prompt lengths are met to about 2%.

    The first `shared_tokens` of every prompt are the same. With `long_prefills`, the requests are
    streams, and that many long prompts arrive in turn while they run. `own` replaces our text,
    and is sent at its `pace`.
    With `turns`, each of the `count` is an agent's conversation, which grows by `tool_tokens`
    of a tool's output after a pause of about `pause_s`.
    """

    name: str
    concurrency: int
    count: int
    input_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    long_prefills: int = 0
    own: Own = ()
    turns: int = 0
    tool_tokens: int = 0
    pause_s: float = 0.0
    pace: Pace = field(default_factory=Pace)

    @property
    def users(self) -> int | None:
        """None if requests arrive whether or not others have ended."""
        return None if self.pace.is_open else self.concurrency

    @property
    def context_needed(self) -> int:
        longest = _LONG_PROMPT if self.long_prefills else self.shared_tokens + self.input_tokens
        longest += max(0, self.turns - 1) * (self.tool_tokens + _TURN_OVERHEAD)
        return int(1.05 * longest) + self.output_tokens

    def __str__(self) -> str:
        if self.own:
            return replay.in_words(self.own[: self.count], self.pace, self.concurrency)
        if self.turns:
            return (
                f"{self.count} conversations, {self.concurrency} at a time, of {self.turns} turns: "
                f"{self.shared_tokens:,} tokens shared, {self.input_tokens:,} of their own, then "
                f"{self.tool_tokens:,} from a tool each turn, after pauses of about "
                f"{self.pause_s:g} s; {self.output_tokens} out"
            )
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
            turns=min(self.turns, 3),
            tool_tokens=self.tool_tokens // 8,
            pause_s=self.pause_s / 10,
            pace=replace(self.pace, short=True),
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
            own, width = self.own[: self.count], characters_per_token
            return replay.requests(own, self.pace, self.output_tokens, label(), width)
        shared = prose(self.shared_tokens)
        if self.turns:
            return [turn for n in range(self.count) for turn in self._turns(n, shared, prose)]
        requests = [
            Request(shared + prose(self.input_tokens), self.output_tokens)
            for _ in range(self.count)
        ]
        if self.long_prefills:
            # These take turns in the one free slot. The first only lets the streams get going.
            lengths = [self.input_tokens] + [_LONG_PROMPT] * self.long_prefills
            requests += [Request(prose(length), 8) for length in lengths]
        return requests

    def _turns(self, number: int, system: str, prose: Callable[[int], str]) -> Iterator[Request]:
        """The history is scripted, so that every server is asked the same, whatever it answers."""
        pauses = random.Random(number)  # The same in every run, so that they add no noise.
        tools = [{"type": "function", "function": _READ_FILE}]
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": system},
            {"role": "user", "content": prose(self.input_tokens)},
        ]
        for turn in range(self.turns):
            pause_s = pauses.uniform(0, 2 * self.pause_s)
            after = number * self.turns + turn - 1 if turn else None
            yield Request("", self.output_tokens, pause_s, after, messages=messages, tools=tools)
            messages = [*messages, *call_and_result(turn, prose(self.tool_tokens))]


def call_and_result(turn: int, result: str) -> list[dict[str, Any]]:
    """The two messages that an agent's turn adds to its history."""
    asked = {"name": _READ_FILE["name"], "arguments": json.dumps({"path": f"{turn}.txt"})}
    call = {"id": f"call_{turn}", "type": "function", "function": asked}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


_WORKLOADS = (
    Workload("single", 1, 8, 4096, 512),
    Workload("c4", 4, 16, 4096, 512),
    Workload("c16", 16, 32, 4096, 512),
    Workload("c64", 64, 128, 4096, 512),
    Workload("long-context", 2, 4, 36_000, 512),
    Workload(LONG_PREFILLS, 9, 8, 512, 1024, long_prefills=6),
    Workload("shared-prefix", 16, 32, 512, 256, shared_tokens=16_384),
    Workload(
        "agent", 8, 8, 16_384, 192, shared_tokens=8192, turns=8, tool_tokens=1536, pause_s=0.5
    ),
    # Together they grow to 2.9 million tokens. The cache of eight B200s should hold 2.1.
    Workload("agent-128k", 24, 24, 32_768, 192, 8192, turns=5, tool_tokens=22_528, pause_s=2),
    Workload("context-256k", 1, 2, 270_000, 512),
)
NAMES = (*(workload.name for workload in _WORKLOADS), OWN)


def select(
    names: Sequence[str] | None,
    own: Own,
    *,
    quick: bool,
    users: int | None = None,
    rate: float | None = None,
    duration_s: float = replay.DURATION_S,
) -> list[Workload]:
    """The named workloads, or all; and the user's `own` prompts, if there are any."""
    if not own and (rate or (names and OWN in names)):
        raise GlmpatchError(f"{'--rate' if rate else f'The workload {OWN}'} needs --prompts FILE.")
    chosen = [workload for workload in _WORKLOADS if not names or workload.name in names]
    if own:
        timed = [each.turns[0].start_s is not None for each in own]
        as_logged = any(timed) and not (users or rate)
        if as_logged and not all(timed):
            raise GlmpatchError(
                f"Your prompts, {own[timed.index(False)].turns[0].where}: it has no time, and "
                "others have. Give each a time, or give --concurrency or --rate."
            )
        pace, users = Pace(rate, as_logged, duration_s), users or replay.CONCURRENCY
        chosen.append(Workload(OWN, users, len(own), 0, ANSWER_TOKENS, own=own, pace=pace))
    return [workload.shortened() for workload in chosen] if quick else chosen
