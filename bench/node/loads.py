"""The cases that time whole requests."""

import random
import statistics
from dataclasses import dataclass, replace

from bench import serve
from bench.node import prompts
from bench.servers import call_worker, prompt
from glmpatch.evaluation.benchmark.load import Metrics
from glmpatch.evaluation.benchmark.streams import Request, send
from glmpatch.evaluation.benchmark.workloads import call_and_result
from glmpatch.evaluation.client import Client


@dataclass(frozen=True)
class Users(serve.Case):
    """An agent sends chats with a tool, and each turn adds that tool's result."""

    def load(self, repeat: int) -> list[Request]:
        drawn = serve.Case.load(replace(self, agent=False), repeat)
        if not self.agent:
            return drawn
        load: list[Request] = []
        for index, each in enumerate(drawn):
            agent, turn = divmod(index, self.requests)
            before = load[-1] if turn else prompts.conversation(agent)
            result = prompts.text(f"{self} {repeat} {index}", len(each.prompt))
            messages = [*before.messages, *call_and_result(turn, result)]
            load.append(replace(each, prompt="", messages=messages, tools=before.tools))
        return load

    def measure(self, client: Client, repeat: int) -> Metrics:
        self._cache_shared(client)
        before = call_worker(client, "charged_us")
        metrics = self._timed(client, repeat)
        return metrics | {"charged_in_all_us": call_worker(client, "charged_us") - before}

    def _cache_shared(self, client: Client) -> None:
        if self.agent:
            prompts.cache(client, [prompts.conversation(agent) for agent in range(self.users)])


@dataclass(frozen=True)
class BehindALongPrompt:
    """Chats of 256 tokens in and 128 out arrive one a second, while a long prompt is computed."""

    tokens: int
    chats: int = 8

    def measure(self, client: Client, repeat: int) -> Metrics:
        rng = random.Random(f"{self} {repeat}")
        load = [Request(prompt(str(rng.random()), self.tokens), 1)]
        load += [Request(prompt(str(rng.random()), 256), 128, 1 + n) for n in range(self.chats)]
        long, *chats = send(client, load)
        return {
            "us": 1e6 * statistics.mean(each.latency_s for each in chats),
            "first_token_us": 1e6 * statistics.mean(each.chunks[0] - each.sent for each in chats),
            "long_prompt_us": 1e6 * long.latency_s,
        }
