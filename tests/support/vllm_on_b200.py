"""Gives serve commands to vLLM's own parser, which is told that it runs on eight B200s.

That changes the process for good, so run `python -m support.vllm_on_b200 COMMANDS`, with a JSON
object of argv lists, which may start with NAME=value. It prints what vLLM made of each, which
features it uses, and how the patches met the real modules.
"""

import contextlib
import importlib
import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import glmpatch
from glmpatch.patches import PATCHES
from glmpatch.patching import builtin
from glmpatch.patching.checks import check_patches
from glmpatch.patching.features import Features
from support.vllm_loading import pose_as_hopper


def pose_as_b200_node():
    pose_as_hopper()
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    facts = {
        "get_device_capability": DeviceCapability(10, 0),
        "get_device_name": "NVIDIA B200",
        "get_device_total_memory": 178 * 2**30,
        "device_count": 8,
    }
    for name, fact in facts.items():
        setattr(type(current_platform), name, staticmethod(lambda *_, fact=fact, **__: fact))


def serve_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers())


def flag_table(serve):
    """The lines of glmpatch/serving/vllm_flags.txt."""
    spellings = {}
    for name, action in serve._option_string_actions.items():
        spellings.setdefault(action, []).append(name)
    return sorted(
        f"{' '.join(sorted(names, key=lambda name: name[1] != '-'))}: {takes(action)}"
        for action, names in spellings.items()
    )


def takes(action):
    """How many values an option takes and, as far as trying its converter shows, of what kind."""

    def converted(text):
        with contextlib.suppress(Exception):
            return [(action.type or str)(text)]

    count = 1 if action.nargs is None else action.nargs
    # Some converters change case or dashes before argparse looks at the choices.
    if action.choices and converted("A-b_c") == ["A-b_c"]:
        return f"{count} of {' '.join(str(choice) for choice in action.choices)}"
    if not converted("word"):
        if converted("{}"):
            return f"{count} json"
        if converted("1") in ([1], [1.0]):
            samples = {"auto": "size/auto", "1k": "size", "0.5": "float", "1": "int"}
            return f"{count} number {next(samples[text] for text in samples if converted(text))}"
    return str(count)


def judge(parser, words):
    """What `configure` returns, or vLLM's objection."""
    start = words.index("vllm")
    # Building a configuration sets variables too.
    with mock.patch.dict(os.environ, dict(word.split("=") for word in words[:start])):
        try:
            return configure(parser, words[start:])
        except (Exception, SystemExit) as error:
            return {"error": repr(error)}


def configure(parser, argv):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.usage.usage_lib import UsageContext

    args = parser.parse_args(argv[1:])
    ServeSubcommand().validate(args)
    args.model = args.model_tag
    engine = AsyncEngineArgs.from_cli_args(args)
    config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
    speculation = config.speculative_config
    head = f"model.layers.{config.model_config.hf_config.num_hidden_layers}.head"
    return {
        "features": [each.name for each in Features.from_vllm_config(config).reasons],
        "plain_head": config.model_config.quantization == "modelopt_fp4"
        and config.quant_config.is_layer_excluded(head),
        "splits": config.attention_config.flash_attn_max_num_splits_for_cuda_graph,
        "sharded_from": config.attention_config.sparse_mla_shard_q_min_tokens,
        "force_mqa": config.attention_config.sparse_mla_force_mqa,
        "dcp": config.parallel_config.decode_context_parallel_size,
        "address": [args.host, args.port],
        "name": config.model_config.served_model_name,
        "tp": config.parallel_config.tensor_parallel_size,
        "quantization": config.model_config.quantization,
        "kv": config.cache_config.cache_dtype,
        "context": config.model_config.max_model_len,
        "remote_code": config.model_config.trust_remote_code,
        "chunked": config.scheduler_config.enable_chunked_prefill,
        "chunk": config.scheduler_config.max_num_batched_tokens,
        "memory": config.cache_config.gpu_memory_utilization,
        "async": config.scheduler_config.async_scheduling,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "drafts": speculation and [speculation.method, speculation.num_speculative_tokens],
        "draft_moe": speculation and speculation.moe_backend,
        "moe": config.kernel_config.moe_backend,
        "graphs": (config.compilation_config.decode_cudagraph_capture_request_sizes or [])[:3],
        "keys": [*(args.api_key or ()), args.hf_token],
        "parsers": args.enable_auto_tool_choice
        and args.reasoning_parser in ReasoningParserManager.list_registered()
        and args.tool_call_parser in ToolParserManager.list_registered(),
    }


def meet_real_modules():
    """Imports every target, so that its live signature is checked, and runs our own hooks."""
    everything = [*PATCHES, builtin.LOADER, builtin.RECEIPTS]
    for target in (target for patch in everything for target in patch.targets):
        importlib.import_module(target.module)
    check_patches(everything)

    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu_worker import Worker

    from glmpatch.checkpoint.generated import LOAD_FORMAT

    loader = get_model_loader(LoadConfig(load_format=LOAD_FORMAT))
    targets = [state for entry in glmpatch.status().values() for state in entry["targets"].values()]
    # Without the patches, which would need a model, the real method needs only this of a worker.
    os.environ["GLMPATCH"] = "off"
    glmpatch.activate()
    runner = SimpleNamespace(eplb=SimpleNamespace(suppress=contextlib.nullcontext))
    worker = SimpleNamespace(rank=5, model_runner=runner, _compile_or_warm_up_model=lambda: "times")
    return {
        "loader": type(loader).__module__,
        "targets": sorted(set(targets)),
        "warm_up": Worker.compile_or_warm_up_model(worker),
        "engine_wrapped": hasattr(EngineCore.__init__, "__wrapped__"),
    }


if __name__ == "__main__":
    pose_as_b200_node()
    parser, serve = serve_parser()
    configs = {name: judge(parser, argv) for name, argv in json.loads(sys.argv[1]).items()}
    print(json.dumps({"configs": configs, "flags": flag_table(serve)} | meet_real_modules()))
