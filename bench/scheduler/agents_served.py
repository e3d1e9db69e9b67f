"""The agent load against real servers on one GPU."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from bench.recording import Row
from bench.scheduler import agents, serving, workloads
from bench.scheduler.calls import Call, Outcome
from bench.scheduler.workloads import Setting, Trace
from glmpatch.checkpoint import configs, generated
from glmpatch.serving.at_work import at_work

_LOAD = "agents"
_KV_ROW, _INDEX_ROW = 656, 132  # bytes


def measure_agents(
    settings: Sequence[Setting], layers: int, args: Sequence[str], logs: Path
) -> Iterator[Row]:
    """The servers start together, and serve one at a time.

    A model with a share of `rank`'s layers is that much faster, and so are the load and its limits.
    """
    config = configs.model_config("rank", layers=layers)
    pace = layers / configs.model_config("rank")["num_hidden_layers"]
    calls = agents.load()
    with ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rank")
        generated.write_folder(model, config)
        servers = {}
        for each in settings:
            words = [*server_args(each, config), *args]
            servers[each] = serving.Server(model, each, words, logs / f"{agents.name(each)}.log")
            stack.callback(servers[each].stop)
            servers[each].take_gpu()
        for server in servers.values():
            # Whatever is compiled at first use is compiled here: a long context, and streams.
            server.serve([Trace(0, 70_000, 8), *(Trace(i / 9, 99 * i, 64) for i in range(1, 13))])
            server.check_patches()
        for setting, server in servers.items():
            print(f"Serving the agents with {agents.name(setting)}", flush=True)
            running = server.started.result()
            scores = agents.score(calls, send_calls(running.url, calls, pace), pace)
            facts = {"layers": layers, "patches": at_work(running.receipts()).patches}
            yield {"case": f"scheduler/{_LOAD}", "setting": agents.name(setting), **facts, **scores}


def server_args(setting: Setting, config: configs.Config) -> list[str]:
    # The draft layer has both caches too.
    layers, indexers = config["num_hidden_layers"] + 1, config["indexer_types"].count("full") + 1
    token_bytes = layers * _KV_ROW + indexers * _INDEX_ROW
    graphs = {
        "prefill_cudagraph_capture_token_sizes": setting.graphs,
        "decode_cudagraph_capture_request_sizes": workloads.REQUEST_GRAPHS,
    }
    overrides = {
        "max-model-len": agents.MAX_MODEL_LEN,
        "kv-cache-memory-bytes": agents.CACHE_TOKENS[_LOAD] * token_bytes,
        "max-num-batched-tokens": setting.chunk,
        "cache-aware-admission-window": setting.window,
        "cache-aware-admission-threshold": 0,
        "compilation-config": json.dumps(graphs),
    }
    return [*serving.server_args(setting, overrides), "--enable-prompt-tokens-details"]


def send_calls(url: str, calls: Sequence[Call], pace: float) -> list[Outcome]:
    """Each call is sent its delay, times `pace`, after the end of the one that it follows."""
    bodies = [serving.request_body(call.prompt, call.output_tokens) for call in calls]
    outcomes: list[Future[Outcome]] = []
    start = time.perf_counter()

    def send(call: Call, body: str) -> Outcome:
        since = 0 if call.after is None else outcomes[call.after].result().end
        trace = Trace(since + pace * call.delay, len(call.prompt), call.output_tokens)
        usage = serving.stream(url, trace, body, start)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Outcome(trace.arrival, trace.times[0], trace.times[-1], len(call.prompt) - cached)

    with ThreadPoolExecutor(len(calls)) as pool:
        for call, body in zip(calls, bodies, strict=True):
            outcomes.append(pool.submit(send, call, body))
    return [outcome.result() for outcome in outcomes]
