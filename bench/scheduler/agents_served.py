"""The agent load against real servers on one GPU."""

import argparse
import json
import random
from collections.abc import Sequence
from dataclasses import replace

from bench import rank, recording, servers
from bench.scheduler import agents, workloads
from bench.scheduler.workloads import Call, Outcome, fresh_tokens
from glmpatch.checkpoint import configs
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark.streams import send
from glmpatch.evaluation.client import Client
from glmpatch.host.files import make_writable, write_json
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.serving.supervisor import exit_on_signals
from glmpatch.tuning.case import first_gpu


def measure_agents(args: argparse.Namespace) -> int:
    """The servers start together, and serve one at a time.

    A model with a share of `rank`'s layers is that much faster, and so are the load and its limits.
    """
    settings = agents.MEASURED if args.only == ["*"] else agents.matching(args.only)
    gpu, log, rows = first_gpu().name, make_writable(args.logs) / "agents", []
    config, pace = configs.model_config("rank", layers=args.layers), args.layers / rank.LAYERS
    variants = {agents.name(each): point_of(each, config) for each in settings}
    calls, rng = agents.load(), random.Random("warm-up")
    # Whatever is compiled at first use is compiled here: a long context, and streams.
    warm_up = [Call(fresh_tokens(rng, 70_000), 8)]
    warm_up += [Call(fresh_tokens(rng, 99 * n), 64, n / 9) for n in range(1, 13)]
    exit_on_signals()
    rank.tuned_plan(config)
    with (
        rank.model_folder(config) as model,
        servers.started(model, variants, args.server_args, log) as running,
    ):
        for setting, server in zip(settings, running, strict=True):
            send(server.client, warm_up)
            patches = servers.patches_of(server)
            if any((p.name in patches) != (p.name in setting.patches) for p in SCHEDULER_PATCHES):
                raise GlmpatchError(f"{server.label} runs {', '.join(patches)}. See {args.logs}.")
            servers.say(f"Serving the agents with {server.label}")
            scores = agents.score(calls, send_calls(server.client, calls, pace), pace)
            facts = {"setting": server.label, "layers": args.layers, "patches": patches, "gpu": gpu}
            rows.append({"case": "scheduler/agents", **facts, **scores, **recording.stamp()})
            print(json.dumps(rows[-1]))
            write_json(recording.results_file(args.out, "scheduler-agents", gpu), rows)
    return 0


def point_of(setting: workloads.Setting, config: configs.Config) -> dict[str, str]:
    """Only the scheduler differs between the variants: all have our kernels."""
    switches = {p.name: "on" if p.name in setting.patches else "off" for p in SCHEDULER_PATCHES}
    return switches | servers.server_flags(
        config,
        max_model_len=workloads.MAX_MODEL_LEN,
        cache_tokens=agents.CACHE_TOKENS["agents"],
        max_num_seqs=workloads.MAX_REQUESTS,
        max_num_batched_tokens=setting.chunk,
        long_prefill_token_threshold=setting.threshold,
        long_prefill_token_threshold_adaptive=setting.adaptive or None,
        cache_aware_admission_window=setting.window,
        cache_aware_admission_threshold=0,
        # Without it, a short prompt holds up every stream for 130 ms or more, on either side.
        attention_config={"sparse_mla_force_mqa": True},
        enable_prompt_tokens_details=True,
        drafts=setting.drafts,
        prefill_graphs=setting.graphs,
        decode_graphs=workloads.REQUEST_GRAPHS,
    )


def send_calls(client: Client, calls: Sequence[Call], pace: float) -> list[Outcome]:
    answers = send(client, [replace(call, delay=pace * call.delay) for call in calls])
    return [
        Outcome(each.sent, each.chunks[0], each.chunks[-1], each.input_tokens - each.cached_tokens)
        for each in answers
    ]
