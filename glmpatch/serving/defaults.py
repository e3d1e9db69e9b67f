"""serve.yaml, after each line has yielded to the checkpoint, the node and the user's arguments."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from glmpatch.checkpoint import schema
from glmpatch.checkpoint.config_reader import read_config as read_checkpoint_config
from glmpatch.checkpoint.generated import LOAD_FORMAT
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import ASSUMABLE, NODE_GPUS, Gpu
from glmpatch.patching.activation import submission_folder
from glmpatch.serving import memory
from glmpatch.serving.flags import (
    Flag,
    attention_backend,
    flag,
    has,
    integer,
    is_on,
    moe_backend,
    number,
    read_config,
    value_of,
)
from glmpatch.serving.model import Model, ignore_list, is_nvfp4, native_context
from glmpatch.serving.ranks import local_ranks, tensor_parallel_groups
from glmpatch.serving.speculation import SPECULATIVE, asks_for_drafts, speculation

_CONTEXT, _CHUNK, _SHARE = "--max-model-len", "--max-num-batched-tokens", "--gpu-memory-utilization"
_PARSERS = ("--reasoning-parser", "--tool-call-parser", "--enable-auto-tool-choice")
_BF16_ATTENTION = ("FLASH_ATTN_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE_FA4")
# vLLM has no such kernel for BF16 experts, and does not choose another by itself.
_NVFP4_MOE = ("cutlass", "b12x", "flashinfer_b12x", "flashinfer_moe_ep_cutedsl", "emulation")
_EXECUTORS = (None, "mp", "ray", "uni", "external_launcher")
# vLLM looks at the free memory once its own CUDA context and NCCL have taken theirs.
_START_UP_BYTES = 3 * 2**30


class Defaults:
    """`flags` are those that the user left to us, and `drafts` the whole speculative config."""

    def __init__(self, given: Sequence[Flag], model: Model, gpus: Sequence[Gpu]) -> None:
        self._given, self._model, self._config = given, model, model.config_under(given)
        written = read_config(Path(submission_folder(), "serve.yaml"))
        if model.revision:
            written.append(flag("--revision", model.revision))
        if model.is_generated():
            written.append(flag("--load-format", LOAD_FORMAT))
        self.drafts = speculation(written, given, model)
        self.flags = [
            each for each in written if each.option != SPECULATIVE and not has(given, each.option)
        ]
        self.notes: list[str] = []

        self._yield_to_checkpoint()
        self._yield_to_arguments()
        self._yield_parallelism()
        self._yield_chunk()
        self._yield_drafts()
        needed = len(local_ranks(self._command))
        self._yield_to_memory(gpus[:needed] if len(gpus) >= needed else [ASSUMABLE["b200"]])

    @property
    def _command(self) -> list[Flag]:
        drafts = [flag(SPECULATIVE, json.dumps(self.drafts))] if self.drafts else []
        return [*drafts, *self.flags, *(e for e in self._given if e.option != SPECULATIVE)]

    def _yield(self, option: str, value: object, cause: str) -> None:
        """Change a default, or with None leave it to vLLM. The user's own value stays."""
        for index, old in enumerate(self.flags):
            new = [] if value is None else [flag(option, str(value))]
            if old.option == option and new != [old]:
                self.flags[index : index + 1] = new
                outcome = "is left out" if value is None else f"becomes {value}"
                self.notes.append(f"the default {' '.join(old.words())} {outcome}: {cause}")
                return

    def _number(self, option: str) -> int:
        """0 if it is not set, or is left to vLLM."""
        return max(int(number(self._command, option) or 0), 0)

    def _yield_to_checkpoint(self) -> None:
        if has(self._given, "--hf-config-path"):
            self._yield("--quantization", None, "--hf-config-path names another config")
        if (kind := self._config.get("model_type")) and not is_nvfp4(self._config):
            self._yield("--quantization", None, "the checkpoint is not in modelopt's NVFP4")
        if kind and not str(kind).startswith("glm"):
            for option in (*_PARSERS, "--kv-cache-dtype"):
                self._yield(option, None, "the model is not a GLM")
        if (native := native_context(self._config)) and native < self._number(_CONTEXT):
            self._yield(_CONTEXT, native, "that is the checkpoint's own context")

    def _yield_to_arguments(self) -> None:
        given = self._given
        if (backend := attention_backend(given).upper()) in _BF16_ATTENTION:
            self._yield("--kv-cache-dtype", "bfloat16", f"{backend} reads no FP8 cache")
        for switch in ("--skip-tokenizer-init", "--tokens-only"):
            for option in _PARSERS if is_on(given, switch) else ():
                self._yield(option, None, f"{switch} leaves no text to parse")
        if self._number(threshold := "--long-prefill-token-threshold") > self._number(_CONTEXT):
            self._yield(_CONTEXT, None, f"it cannot be less than {threshold}")
        if value_of(given, "--tool-call-parser") in ("", "None"):
            self._yield("--enable-auto-tool-choice", None, "there is no --tool-call-parser")
        if value_of(given, "--distributed-executor-backend") not in _EXECUTORS:
            self._yield("--async-scheduling", None, "this executor may not support it")

    def _yield_parallelism(self) -> None:
        """Too few GPUs are no reason: a node that has lost one must not serve on half of them."""
        option, command = "--tensor-parallel-size", self._command
        size, heads = integer(command, option, 1), self._config.get("num_attention_heads")
        executor = value_of(command, "--distributed-executor-backend")
        if executor == "uni":
            return self._yield(option, 1, "that executor has one worker")
        gpus = NODE_GPUS * integer(command, "--nnodes", 1)
        # Ray may have more nodes than the arguments show.
        if executor != "ray" and size * (groups := tensor_parallel_groups(command)) > gpus:
            size = max(gpus // groups, 1)
            self._yield(option, size, f"the arguments ask for {groups} such groups on {gpus} GPUs")
        if isinstance(heads, int) and heads > 0 and heads % size:
            self._yield(option, math.gcd(size, heads), f"it must divide the {heads} heads")

    def _yield_chunk(self) -> None:
        for option in ("--max-num-seqs", "--max-num-scheduled-tokens"):
            if (least := self._number(option)) > self._number(_CHUNK):
                self._yield(_CHUNK, least, f"it cannot be less than {option}")
        if not is_on(self._command, "--enable-chunked-prefill", default=True):
            cause = "without chunked prefill, a prompt must fit one step"
            if self._number(_CONTEXT) > self._number(_CHUNK) > 0:
                self._yield(_CONTEXT, self._number(_CHUNK), cause)
            if not 0 < self._number(_CONTEXT) <= self._number(_CHUNK):
                self._yield(_CHUNK, self._number(_CONTEXT) or None, cause)

    def _yield_drafts(self) -> None:
        if self.drafts is None:
            return
        drafts = self.drafts.get("num_speculative_tokens") or 0
        causes = {
            "--watermark-config needs other drafts": has(self._given, "--watermark-config"),
            "--kv-sharing-fast-prefill forbids it": is_on(self._given, "--kv-sharing-fast-prefill"),
            "--runner pooling generates nothing": value_of(self._given, "--runner") == "pooling",
            f"{_CHUNK} leaves no room for drafts": 0 < self._number(_CHUNK) <= drafts + 1,
            "--hf-overrides removes its layer": self._config.get("num_nextn_predict_layers") == 0,
        }
        cause = next((cause for cause, holds in causes.items() if holds), None)
        if cause and not asks_for_drafts(self._given):
            self.drafts = None
            self.notes.append(f"the default MTP is left out: {cause}")
        elif (backend := moe_backend(self._given)) in _NVFP4_MOE and "model" not in self.drafts:
            experts = f"model.layers.{self._config.get('num_hidden_layers')}.mlp.experts"
            is_bf16 = schema.is_excluded(experts, ignore_list(self._config))
            if is_bf16 and "moe_backend" not in self.drafts:
                self.drafts["moe_backend"] = "auto"
                self.notes.append(f"the draft's BF16 experts cannot use {backend}, so vLLM chooses")

    def _yield_to_memory(self, gpus: Sequence[Gpu]) -> None:
        gpu = memory.tightest(gpus)
        # Several nodes must arrive at one context, so there nothing may depend on what is free.
        alone = integer(self._given, "--nnodes", 1) == 1
        if alone and gpu.free_bytes and not has(self._given, "--kv-cache-memory-bytes"):
            share = math.floor(100 * (gpu.free_bytes - _START_UP_BYTES) / gpu.total_bytes) / 100
            if 0 < share < (number(self.flags, _SHARE) or 0):
                self._yield(_SHARE, share, f"only {gpu.free_bytes / 2**30:.1f} GiB are free")
        if self._model.folder is None or "model_type" not in self._config:
            return
        try:
            config = read_checkpoint_config(self._model.folder)
            plan = memory.plan_memory(config, gpu._replace(free_bytes=None), self._command)
        except (GlmpatchError, memory.NotCoveredError):
            return self._yield(_CONTEXT, "auto", "only vLLM can tell what fits here")
        if memory.check_fit(plan) and (largest := plan.largest_context()):
            # With `auto`, vLLM first sets workspaces aside for the checkpoint's whole context.
            roomy = plan.cache_tokens(native_context(self._config) or 0) > largest // 2
            cause = f"about {largest:,} tokens fit on this {gpu.name}"
            self._yield(_CONTEXT, "auto" if roomy else largest * 9 // 10, cause)
