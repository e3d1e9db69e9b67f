"""The worker's own time for one step on `rank` with 3 drafts, without its waits for the GPU."""

import itertools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from bench import rank, recording, servers
from bench.servers import DRAFTS, SHARED_TOKENS, call_worker, prompt, steps_of
from glmpatch import envs
from glmpatch.evaluation.benchmark.load import Metrics
from glmpatch.evaluation.benchmark.streams import Request, send
from glmpatch.evaluation.client import Client
from glmpatch.host.exits import exit_code_of
from glmpatch.patches import PATCHES

_STREAM_IN, _STREAM_OUT, _WARM_UP_OUT = 1024, 256, 48
# With drafts, vLLM may compute the last cached block again.
_BLOCK_TOKENS = 64


@dataclass(frozen=True)
class Case:
    """`streams` decode, while prompts of `tokens` after `cached` ones arrive one by one."""

    streams: int
    tokens: int = 0
    cached: int = 0

    def warm_up(self, client: Client) -> None:
        self._steps(client, -1, _WARM_UP_OUT)

    def measure(self, client: Client, repeat: int) -> Metrics:
        steps = steps_of(client, self, self._steps(client, repeat, _STREAM_OUT), self.counts)
        return {
            "us": statistics.median(step["wall_us"] for step in steps),
            # A mean, since the CPU clock of some sandboxes ticks only every 10 ms.
            "cpu_us": statistics.mean(step["cpu_us"] for step in steps),
            "step_tokens": statistics.median(sum(step["tokens"]) for step in steps),
            "steps": len(steps),
        }

    def counts(self, tokens: list[int]) -> bool:
        """Whether a step is this case's, given each request's tokens in rising order."""
        decodes, prompts = tokens[: self.streams], tokens[self.streams :]
        whole = range(self.tokens, self.tokens + _BLOCK_TOKENS + 1)
        return (
            decodes == [1 + DRAFTS] * self.streams
            and len(prompts) == bool(self.tokens)
            and all(length in whole for length in prompts)
        )

    def _steps(self, client: Client, repeat: int, new_tokens: int) -> list[dict[str, Any]]:
        seeds = (f"{self} {repeat} {number}" for number in itertools.count())
        if shared := prompt("shared", self.cached):
            send(client, [Request(shared, 1)])
        call_worker(client, "start_timing")
        with ThreadPoolExecutor(self.streams) as pool:
            streams = [
                pool.submit(send, client, [Request(prompt(next(seeds), _STREAM_IN), new_tokens)])
                for _ in range(self.streams)
            ]
            while self.tokens and not any(stream.done() for stream in streams):
                send(client, [Request(shared + prompt(next(seeds), self.tokens), 1)])
            for stream in streams:
                stream.result()
        return call_worker(client, "stop_timing")


CASES = {
    "host/cached_turn": Case(4, 512, SHARED_TOKENS),
    "host/short_prompt": Case(4, 256),
    "host/decode": Case(1),
}
OFFLOADING_CASES = {"host/cached_turn_offloading": CASES["host/cached_turn"]}
# Those of a B200's sizes that the timed steps use.
GRAPHS = {"prefill_graphs": [320, 640], "decode_graphs": [1, 4]}
OFFLOADING = {"kv_offloading_size": 8}  # GiB, which hold about three times the GPU's cache
# On a B200, stock replays the drafts as one graph by itself.
_OTHERS = ",".join(each.name for each in PATCHES if each.name != "draft_graph")
BASELINES = {"draft_graph": rank.PATCHED | {envs.DISABLE: _OTHERS}}


def main() -> int:
    args = servers.parser(__doc__).parse_args()
    chosen = recording.matching(CASES | OFFLOADING_CASES, args.cases)
    for cases, options in ((CASES, GRAPHS), (OFFLOADING_CASES, GRAPHS | OFFLOADING)):
        if cases.keys() & chosen:
            servers.run("host", args, cases, BASELINES, options)
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
