"""Loads checkpoints into vLLM's real GLM model and MTP draft on the CPU.

vLLM is told that it runs on an H100, and stops before its post-load step, which needs one.
That changes the process for good, so run it as `python -m support.vllm_loading OUT DIR...`.
OUT/<name of DIR>.pt gets the parameters, or the text of the error that stopped the load.
"""

import sys
import traceback
import types
from pathlib import Path

import torch

from glmpatch.checkpoint import generated
from glmpatch.serving.model import find_model


def pose_as_hopper():
    for name in ("_C_stable_libtorch", *(f"vllm_flash_attn._vllm_fa{n}_C" for n in (2, 3))):
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = type("Stream", (), {})
    torch.cuda.Event = type("Event", (), {})

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    facts = {
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H100",
        "get_device_total_memory": 80 * 2**30,
        "device_count": 1,
        "num_compute_units": 132,
    }
    methods = {name: staticmethod(lambda *_, fact=fact, **__: fact) for name, fact in facts.items()}
    vllm.platforms._current_platform = type("Hopper", (NonNvmlCudaPlatform,), methods)()
    torch.library.define("_C::silu_and_mul", "(Tensor! out, Tensor input) -> ()")
    for kind, has in {"fp8": True, "block_fp8": True, "fp4": False}.items():
        op = f"_C::cutlass_scaled_mm_supports_{kind}"
        torch.library.define(op, "(int capability) -> bool")
        torch.library.impl(op, "CompositeExplicitAutograd", lambda capability, has=has: has)


def load(folder, rendezvous):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    generated.register()
    has_mtp = find_model(str(folder)).has_mtp()
    current_platform.device_type = "cuda"
    config = EngineArgs(
        model=str(folder),
        load_format=generated.LOAD_FORMAT if generated.is_generated(folder) else "auto",
        kv_cache_dtype="fp8",
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=256,
        speculative_config={"method": "mtp", "num_speculative_tokens": 1} if has_mtp else None,
        kernel_config={"linear_backend": "emulation"},  # Hopper's choice needs the driver
        compilation_config={"custom_ops": ["none"]},
    ).create_engine_config()
    current_platform.device_type = "cpu"
    parameters = {}
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
            initialize_model_parallel(backend="gloo")
            init_workspace_manager(torch.device("cpu"))
        loader = get_model_loader(config.load_config)
        drafts = [config.speculative_config.draft_model_config] if has_mtp else []
        for part in (config.model_config, *drafts):
            model = loader.create_model(config, part)
            for parameter in model.parameters():
                if parameter.ndim and parameter.is_floating_point():
                    parameter.data.fill_(torch.nan)  # shows what no tensor was loaded into
            loader.load_weights(model, part)
            parameters = {name: value.data for name, value in model.named_parameters()} | parameters
    return parameters


if __name__ == "__main__":
    out, *folders = map(Path, sys.argv[1:])
    pose_as_hopper()
    for folder in folders:
        try:
            result = load(folder, out / "rendezvous")
        except Exception:
            result = traceback.format_exc()
        torch.save(result, out / f"{folder.name}.pt")
