"""Whole requests through the launcher, on `rank` with 3 drafts: patched against stock vLLM."""

import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench import serve_sides
from bench.serve_sides import SHARED_TOKENS, Figures, Server, Side, prompt
from glmpatch.host.exits import exit_code_of

Request = tuple[list[int], int]
"""A prompt's tokens, and how many to generate."""

_WARM_UP_TOKENS, _CHUNK = 16, 8192


@dataclass(frozen=True)
class Case:
    """Each user sends `requests` in a turn. An agent's prompt is its last one and `tokens_in`."""

    users: int
    tokens_in: int
    tokens_out: int
    requests: int
    agent: bool = False

    def load(self, turn: int) -> list[list[Request]]:
        """Each user's requests: the same for every side, and different in every turn."""
        rng = random.Random(f"{self} {turn}")
        shared = self._shared()

        def about(length: int) -> int:
            return rng.randint(length * 3 // 4, length * 5 // 4)

        def conversation() -> list[Request]:
            requests: list[Request] = []
            for _ in range(self.requests):
                before = requests[-1][0] if self.agent and requests else shared
                added = prompt(str(rng.random()), about(self.tokens_in))
                requests.append((before + added, about(self.tokens_out)))
            return requests

        return [conversation() for _ in range(self.users)]

    def warm_up(self, server: Server) -> None:
        self._cache_shared(server)
        _send(server, [[(requests[0][0], _WARM_UP_TOKENS)] for requests in self.load(-1)])

    def measure(self, server: Server, turn: int) -> Figures:
        self._cache_shared(server)
        before = server.client.counters()
        times_us = _send(server, self.load(turn))
        counted = server.client.counters() - before
        drafts = max(1, counted["vllm:spec_decode_num_drafts_total"])
        return {
            "us": statistics.mean(times_us),
            "tokens_a_step": 1 + counted["vllm:spec_decode_num_accepted_tokens_total"] / drafts,
            "cached_tokens": counted["vllm:prefix_cache_hits_total"] / len(times_us),
            "preemptions": counted["vllm:num_preemptions_total"],
        }

    def _shared(self) -> list[int]:
        return prompt("shared", SHARED_TOKENS) if self.agent else []

    def _cache_shared(self, server: Server) -> None:
        if shared := self._shared():
            server.complete(shared, 1)


@dataclass(frozen=True)
class FirstToken:
    """A lone prompt of exactly this length, with nothing cached."""

    tokens: int

    def warm_up(self, server: Server) -> None:
        server.complete(prompt(f"{self} warm", min(self.tokens, _CHUNK + 1)), 1)

    def measure(self, server: Server, turn: int) -> Figures:
        seeds = [f"{self} {turn} {n}" for n in range(min(max(4096 // self.tokens, 1), 5))]
        times_us = [server.complete(prompt(seed, self.tokens), 1) for seed in seeds]
        return {"us": statistics.median(times_us)}


CASES = {
    "serve/agent_c1": Case(1, 512, 128, requests=4, agent=True),
    "serve/agent_c8": Case(8, 512, 128, requests=2, agent=True),
    "serve/chat_c1": Case(1, 256, 128, requests=4),
    "serve/chat_c4": Case(4, 256, 128, requests=3),
    "serve/c16": Case(16, 1024, 256, requests=2),
    "serve/c64": Case(64, 512, 128, requests=2),
}
# On each side of every length at which either side changes its route.
FIRST_TOKENS = {
    f"serve/first_token_{tokens}": FirstToken(tokens)
    for tokens in (1, 8, 64, 256, 257, 512, 1023, 1024, 1500, 2048, 2049, 3072, 4096, 8193, 32_768)
}
# A B200's sizes. Few below the shortest prompt of a load and above 2,048, for a shorter start.
GRAPHS = {
    "prefill_cudagraph_capture_token_sizes": [
        *(1, 8, 64),
        *range(192, 256, 32),
        *range(256, 512, 64),
        *range(512, 1024, 128),
        *range(1024, 2048, 256),
        *range(2048, 8193, 512),
    ],
    "max_decode_cudagraph_capture_requests": max(case.users for case in CASES.values()),
}
STOCK = Side("stock", {"GLMPATCH": "off"})
FORCED_MQA = Side(
    "stock_force_mqa",
    STOCK.environment,
    ['--attention-config={"sparse_mla_force_mqa": true}'],
    once=True,
)


def _send(server: Server, load: list[list[Request]]) -> list[float]:
    def user(requests: list[Request]) -> list[float]:
        return [server.complete(*request) for request in requests]

    with ThreadPoolExecutor(len(load)) as pool:
        return [time_us for times_us in pool.map(user, load) for time_us in times_us]


def main() -> int:
    parser = serve_sides.parser(__doc__)
    parser.add_argument(
        "--force-mqa",
        action="store_true",
        help="also time stock with sparse_mla_force_mqa; the faster stock is the rival",
    )
    args = parser.parse_args()
    sides = [serve_sides.ours(), STOCK, *([FORCED_MQA] if args.force_mqa else [])]
    cases: dict[str, serve_sides.Case] = {**CASES, **FIRST_TOKENS}
    return serve_sides.run("serve", args, cases, sides, "ServingWorker", GRAPHS)


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
