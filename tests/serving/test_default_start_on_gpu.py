"""The launcher's own context, graphs, drafts and cache, on a shallow model.

vLLM sizes that cache with warm-up steps that no server with a fixed cache runs, and then leaves
little memory free. So each server needs the whole GPU.
"""

import pytest

from bench import rank, servers
from bench.node import trial
from bench.node.__main__ import served
from glmpatch.evaluation.benchmark import sweep
from glmpatch.evaluation.benchmark.streams import Request, send
from glmpatch.evaluation.client import Client
from glmpatch.host.gpus import is_blackwell
from glmpatch.serving.at_work import at_work
from glmpatch.serving.process import running_server
from support import gpu_serving

pytestmark = pytest.mark.gpu

LAYERS = 5
ARGS = ["--tensor-parallel-size=1", "--distributed-executor-backend=mp"]
ARGS += [] if is_blackwell() else ["--speculative-config.moe_backend=triton"]


def loads():
    """Each way for a step to take much memory, and turns of every route on a long context."""
    long = servers.prompt("long", 70_000)
    return [
        [Request(long, 4)],
        [Request(servers.prompt(f"short {n}", 2000), 4) for n in range(9)],
        [Request(servers.prompt(f"chat {n}", 30), 40) for n in range(150)],
        *([Request(long + servers.prompt(str(n), n), 4)] for n in (9, 300, 1500, 3000, 6000)),
    ]


@pytest.mark.parametrize("setup", ["one rank", "one of eight"])
def test_it_comes_up_with_its_patches_and_serves(setup, tmp_path_factory):
    config, _ = served(LAYERS, modelled=True)
    worker, point, expected = rank.WORKER, rank.PATCHED, {"start_check"}
    if setup == "one of eight":
        trial.run_if_needed()
        # Beside the stand-in, a split step gets echoes for the rows of other ranks.
        worker, point, expected = trial.WORKER, point | {"start_check": "off"}, {"split"}
    log = gpu_serving.output_folder(tmp_path_factory, "default_start") / f"{setup}.log"
    options = {"log_path": log, "timeout_s": gpu_serving.START_TIMEOUT_S}
    args, env = [*ARGS, *sweep.arguments({"worker-cls": worker})], rank.environment(point)
    with (
        rank.model_folder(config) as model,
        running_server(str(model), args=args, env=env, **options) as server,
    ):
        gpu_serving.say(f"{server.phases}\n{at_work(server.receipts()).summary()}")
        for load in loads():
            assert len(send(Client(server.url), load)) == len(load)
        assert not server.dropped
        expected |= {"draft_rows", "padding", "prompt_graph", "step_graph"}
        assert expected <= set(at_work(server.receipts()).patches)
