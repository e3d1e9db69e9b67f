"""Stock at its best: with each of its attention settings wherever that gains."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bench import servers
from bench.node.loads import BehindALongPrompt, Users
from bench.node.steps import StepCase, Turn
from bench.servers import call_worker
from glmpatch.evaluation.benchmark.load import Metrics
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.target import Server

SHARDING = "sparse_mla_shard_q_min_tokens"
"""It changes only steps with under 1,024 prompt tokens, on more keys than are selected."""
FORCED_MQA = "sparse_mla_force_mqa"
"""It changes only steps with prompt tokens that are not sharded."""
DEFAULTS: Mapping[str, Any] = {SHARDING: 1024, FORCED_MQA: False}
_TRIED: Mapping[str, Any] = {SHARDING: 256, FORCED_MQA: True}


@dataclass(frozen=True)
class Rivalled:
    """`probes` has, for each setting that can matter to the case, a step in which it does.

    The gain is recorded for both variants, but only stock's server takes a setting.
    """

    case: StepCase | Users | BehindALongPrompt
    probes: Mapping[str, Turn] = field(default_factory=dict)

    def warm_up(self, client: Client) -> None:
        """None is needed: a step's first sample does not count, and probes precede the loads."""

    def measure(self, client: Client, repeat: int) -> Metrics:
        gains = self.set_up(client)
        return self.case.measure(client, repeat) | {f"gain_{key}": gains[key] for key in gains}

    def set_up(self, client: Client) -> Metrics:
        gains = {key: _gain(client.url, key, probe) for key, probe in self.probes.items()}
        is_stock = not servers.patches_of(Server(client, client.url))
        taken = {key: _TRIED[key] for key in gains if is_stock and gains[key] > 1}
        call_worker(client, "configure", {**DEFAULTS, **taken})
        return gains


@functools.cache
def _gain(url: str, setting: str, probe: Turn) -> float:
    client, times = Client(url), []
    with probe.prepared(client) as run:
        for value in (DEFAULTS[setting], _TRIED[setting]):
            call_worker(client, "configure", {**DEFAULTS, setting: value})
            times.append(replace(probe, samples=4).timed(client, run)["us"])
    return times[0] / times[1]
