"""Whole requests through the launcher, on `rank` with 3 drafts: patched against stock vLLM."""

import random
import statistics
import sys
from dataclasses import dataclass

from bench import rank, servers
from bench.servers import SHARED_TOKENS, prompt
from glmpatch.evaluation.benchmark.load import Metrics, counted
from glmpatch.evaluation.benchmark.streams import Request, send
from glmpatch.evaluation.client import Client
from glmpatch.host.exits import exit_code_of

_WARM_UP_TOKENS, _CHUNK = 16, 8192


@dataclass(frozen=True)
class Case:
    """Each user sends `requests` in a run. An agent's prompt is its last one and `tokens_in`."""

    users: int
    tokens_in: int
    tokens_out: int
    requests: int
    agent: bool = False

    def load(self, repeat: int) -> list[Request]:
        """The same for every variant, and different in every repeat."""
        rng, shared = random.Random(f"{self} {repeat}"), self._shared()

        def about(length: int) -> int:
            return rng.randint(length * 3 // 4, length * 5 // 4)

        load, tokens = [], shared
        for index in range(self.users * self.requests):
            after = index - 1 if index % self.requests else None
            before = tokens if self.agent and after is not None else shared
            tokens = before + prompt(str(rng.random()), about(self.tokens_in))
            load.append(Request(tokens, about(self.tokens_out), after=after))
        return load

    def warm_up(self, client: Client) -> None:
        self._cache_shared(client)
        first = self.load(-1)[:: self.requests]
        send(client, [Request(each.prompt, _WARM_UP_TOKENS) for each in first])

    def measure(self, client: Client, repeat: int) -> Metrics:
        self._cache_shared(client)
        return self._timed(client, repeat)

    def _timed(self, client: Client, repeat: int) -> Metrics:
        before = client.counters()
        answers = send(client, self.load(repeat), self.users)
        counters = client.counters() - before
        return {
            "us": 1e6 * statistics.mean(each.latency_s for each in answers),
            "tokens_a_step": counted(counters).get("acceptance_length", 1),
            "cached_tokens": counters["vllm:prefix_cache_hits_total"] / len(answers),
            "preemptions": counters["vllm:num_preemptions_total"],
        }

    def _shared(self) -> list[int]:
        return prompt("shared", SHARED_TOKENS) if self.agent else []

    def _cache_shared(self, client: Client) -> None:
        if shared := self._shared():
            send(client, [Request(shared, 1)])


@dataclass(frozen=True)
class FirstToken:
    """A lone prompt of exactly this length, with nothing cached."""

    tokens: int

    def warm_up(self, client: Client) -> None:
        send(client, [Request(prompt(f"{self} warm", min(self.tokens, _CHUNK + 1)), 1)])

    def measure(self, client: Client, repeat: int) -> Metrics:
        seeds = [f"{self} {repeat} {n}" for n in range(min(max(4096 // self.tokens, 1), 5))]
        answers = send(client, [Request(prompt(seed, self.tokens), 1) for seed in seeds], users=1)
        return {"us": 1e6 * statistics.median(each.latency_s for each in answers)}


CASES: dict[str, servers.Case] = {
    "serve/agent_c1": Case(1, 512, 128, requests=4, agent=True),
    "serve/agent_c8": Case(8, 512, 128, requests=2, agent=True),
    "serve/chat_c1": Case(1, 256, 128, requests=4),
    "serve/chat_c4": Case(4, 256, 128, requests=3),
    "serve/c16": Case(16, 1024, 256, requests=2),
    "serve/c64": Case(64, 512, 128, requests=2),
}
# On each side of every length at which either variant changes its route.
CASES |= {
    f"serve/first_token_{tokens}": FirstToken(tokens)
    for tokens in (1, 8, 64, 256, 257, 512, 1023, 1024, 1500, 2048, 2049, 3072, 4096, 8193, 32_768)
}
# A B200's sizes. Few below the shortest prompt of a load and above 2,048, for a shorter start.
GRAPHS = {
    "prefill_graphs": [
        *(1, 8, 64),
        *range(192, 256, 32),
        *range(256, 512, 64),
        *range(512, 1024, 128),
        *range(1024, 2048, 256),
        *range(2048, 8193, 512),
    ],
    "decode_graphs": 64,
}
FORCED_MQA = {"attention-config": '{"sparse_mla_force_mqa": true}'}


def main() -> int:
    parser = servers.parser(__doc__)
    parser.add_argument(
        "--force-mqa",
        action="store_true",
        help="also time stock with sparse_mla_force_mqa; the faster stock is the baseline",
    )
    args, baselines = parser.parse_args(), {"stock": rank.STOCK}
    if args.force_mqa:
        baselines["stock_force_mqa"] = rank.STOCK | FORCED_MQA
    return servers.run("serve", args, CASES, baselines, GRAPHS)


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
