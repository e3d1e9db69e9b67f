"""The worker's own time for one step on `rank` with 3 drafts, without its waits for the GPU."""

import itertools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from bench import serve_sides
from bench.serve_sides import DRAFTS, SHARED_TOKENS, Figures, Server, Side, prompt
from glmpatch.errors import GlmpatchError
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

    def warm_up(self, server: Server) -> None:
        self._steps(server, -1, _WARM_UP_OUT)

    def measure(self, server: Server, turn: int) -> Figures:
        every = self._steps(server, turn, _STREAM_OUT)
        if not (steps := [step for step in every if self.counts(step["tokens"])]):
            seen = sorted({tuple(step["tokens"]) for step in every})
            raise GlmpatchError(f"{server.name} ran no step of {self}, only of {seen} tokens.")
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

    def _steps(self, server: Server, turn: int, new_tokens: int) -> list[dict[str, Any]]:
        seeds = (f"{self} {turn} {number}" for number in itertools.count())
        if shared := prompt("shared", self.cached):
            server.complete(shared, 1)
        server.call_worker("start_timing")
        with ThreadPoolExecutor(self.streams) as pool:
            streams = [
                pool.submit(server.complete, prompt(next(seeds), _STREAM_IN), new_tokens)
                for _ in range(self.streams)
            ]
            while self.tokens and not any(stream.done() for stream in streams):
                server.complete(shared + prompt(next(seeds), self.tokens), 1)
            for stream in streams:
                stream.result()
        return server.call_worker("stop_timing")


CASES = {
    "host/cached_turn": Case(4, 512, SHARED_TOKENS),
    "host/short_prompt": Case(4, 256),
    "host/decode": Case(1),
}
# Those of a B200's sizes that the timed steps use.
GRAPHS = {
    "prefill_cudagraph_capture_token_sizes": [320, 640],
    "decode_cudagraph_capture_request_sizes": [1, 4],
}
# On a B200, stock replays the drafts as one graph by itself.
RIVAL = Side(
    "draft_graph",
    {
        "GLMPATCH": "on",
        "GLMPATCH_DISABLE": " ".join(each.name for each in PATCHES if each.name != "draft_graph"),
    },
)


def main() -> int:
    args = serve_sides.parser(__doc__).parse_args()
    return serve_sides.run("host", args, CASES, [serve_sides.ours(), RIVAL], "TimedWorker", GRAPHS)


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
