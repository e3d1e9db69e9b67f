"""Adjusts the lines of serve.yaml to the checkpoint, the node and the user's arguments."""

import math
from collections.abc import Collection, Sequence

from glmpatch.checkpoint import schema
from glmpatch.checkpoint.config_reader import read_config
from glmpatch.checkpoint.generated import LOAD_FORMAT
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import ASSUMABLE, NODE_GPUS, Gpu
from glmpatch.serving import memory
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.draft_lengths import with_draft_lengths
from glmpatch.serving.model import Model, ignore_list, is_nvfp4, native_context
from glmpatch.serving.overrides import with_unquantised_head

_NO_PARSERS = dict.fromkeys(["reasoning_parser", "tool_call_parser", "enable_auto_tool_choice"])
_BF16_ATTENTION = ("FLASH_ATTN_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE_FA4")
# vLLM has no such kernel for BF16 experts, and does not choose another by itself.
_NVFP4_MOE = ("cutlass", "b12x", "flashinfer_b12x", "flashinfer_moe_ep_cutedsl", "emulation")
_EXECUTORS = (None, "mp", "ray", "uni", "external_launcher")
# vLLM looks at the free memory once its own CUDA context and NCCL have taken theirs.
_START_UP_BYTES = 3 * 2**30


def fit_defaults(
    asked: ServeArgs, model: Model, gpus: Sequence[Gpu], patches: Collection[str]
) -> tuple[ServeArgs, list[str]]:
    """The final arguments, and a note for each adjustment. The user's own values stay."""
    fit = _Fit(asked, model)
    fit.to_checkpoint()
    fit.to_arguments()
    fit.parallelism()
    fit.chunk()
    fit.drafts()
    enough = len(gpus) >= len(fit.args.ranks)
    gpu = memory.tightest(gpus, fit.args) if enough else ASSUMABLE["b200"]
    fit.to_memory(gpu)
    args, on_head = with_unquantised_head(fit.args, model)
    args, on_lengths = with_draft_lengths(args, model, gpu._replace(free_bytes=None), patches)
    return args, [*fit.notes, *on_head, *on_lengths]


class _Fit:
    def __init__(self, args: ServeArgs, model: Model) -> None:
        self.args, self._model, self._config = args, model, model.config_under(args)
        self.notes: list[str] = []

    def _adjust(self, cause: str, **values: object) -> None:
        """Change those that are defaults, or with None leave them to vLLM."""
        for old in self.args.flags:
            if old.dest not in values.keys() - self.args.given:
                continue
            if old.values != (str(value := values[old.dest]),):
                self.args = self.args.changed(**{old.dest: value})
                outcome = "is left out" if value is None else f"becomes {value}"
                self.notes.append(f"the default {' '.join(old.words())} {outcome}: {cause}")

    @property
    def _context(self) -> int:
        """0 if it is left to vLLM."""
        return max(self.args.max_model_len or 0, 0)

    @property
    def _chunk(self) -> int:
        return max(self.args.max_num_batched_tokens or 0, 0)

    def to_checkpoint(self) -> None:
        model = self._model
        if model.revision and not self.args.revision:
            self.args = self.args.changed(revision=model.revision)
        if model.missing_pin:
            self.notes.append(
                f"{model.name} is cached at commit {model.revision}, and not at the tested "
                f"{model.missing_pin}. It is served if its audit passes"
            )
        if model.is_generated() and "load_format" not in self.args.given:
            self.args = self.args.changed(load_format=LOAD_FORMAT)
        if self.args.draft_tokens and not model.has_mtp():
            if self.args.asks_for_drafts:
                raise GlmpatchError(f"MTP was asked for, but {model.name} has no MTP layer")
            self.args = self.args.changed(speculative_config=None)
        if self.args.hf_config_path:
            self._adjust("--hf-config-path names another config", quantization=None)
        if (kind := self._config.get("model_type")) and not is_nvfp4(self._config):
            self._adjust("the checkpoint is not in modelopt's NVFP4", quantization=None)
        if kind and not str(kind).startswith("glm"):
            self._adjust("the model is not a GLM", kv_cache_dtype=None, **_NO_PARSERS)
        if (native := native_context(self._config)) and native < self._context:
            self._adjust("that is the checkpoint's own context", max_model_len=native)

    def to_arguments(self) -> None:
        args = self.args
        if (backend := args.attention_backend.upper()) in _BF16_ATTENTION:
            self._adjust(f"{backend} reads no FP8 cache", kv_cache_dtype="bfloat16")
        if args.skip_tokenizer_init or args.tokens_only:
            switch = "--tokens-only" if args.tokens_only else "--skip-tokenizer-init"
            self._adjust(f"{switch} leaves no text to parse", **_NO_PARSERS)
        if (args.long_prefill_token_threshold or 0) > self._context:
            cause = "it cannot be less than --long-prefill-token-threshold"
            self._adjust(cause, max_model_len=None)
        if not args.tool_call_parser:
            self._adjust("there is no --tool-call-parser", enable_auto_tool_choice=None)
        if args.distributed_executor_backend not in _EXECUTORS:
            self._adjust("this executor may not support it", async_scheduling=None)

    def parallelism(self) -> None:
        """Too few GPUs are no reason: a node that has lost one must not serve on half of them."""
        size, groups = self.args.tensor_parallel_size, self.args.tensor_parallel_groups
        executor, gpus = self.args.distributed_executor_backend, NODE_GPUS * self.args.nnodes
        if executor == "uni":
            return self._adjust("that executor has one worker", tensor_parallel_size=1)
        # Ray may have more nodes than the arguments show.
        if executor != "ray" and size * groups > gpus:
            size = max(gpus // groups, 1)
            cause = f"the arguments ask for {groups} such groups on {gpus} GPUs"
            self._adjust(cause, tensor_parallel_size=size)
        heads = self._config.get("num_attention_heads")
        if isinstance(heads, int) and heads > 0 and heads % size:
            size = math.gcd(size, heads)
            self._adjust(f"it must divide the {heads} heads", tensor_parallel_size=size)

    def chunk(self) -> None:
        for option, least in {
            "--max-num-seqs": self.args.max_num_seqs,
            "--max-num-scheduled-tokens": self.args.max_num_scheduled_tokens,
        }.items():
            if (least or 0) > self._chunk:
                self._adjust(f"it cannot be less than {option}", max_num_batched_tokens=least)
        if not self.args.enable_chunked_prefill:
            cause = "without chunked prefill, a prompt must fit one step"
            if self._context > self._chunk > 0:
                self._adjust(cause, max_model_len=self._chunk)
            if not 0 < self._context <= self._chunk:
                self._adjust(cause, max_num_batched_tokens=self._context or None)

    def drafts(self) -> None:
        args, settings = self.args, self.args.speculative_config
        if not settings:
            return
        has_room = not 0 < self._chunk <= args.draft_tokens + 1
        causes = {
            "--watermark-config needs other drafts": args.watermark_config,
            "--kv-sharing-fast-prefill forbids it": args.kv_sharing_fast_prefill,
            "--runner pooling generates nothing": args.runner == "pooling",
            "--max-num-batched-tokens leaves no room for drafts": not has_room,
            "--hf-overrides removes its layer": self._config.get("num_nextn_predict_layers") == 0,
        }
        cause = next((cause for cause, holds in causes.items() if holds), None)
        if cause and not args.asks_for_drafts:
            self.args = args.changed(speculative_config=None)
            self.notes.append(f"the default MTP is left out: {cause}")
        elif args.moe_backend in _NVFP4_MOE and not settings.keys() & {"model", "moe_backend"}:
            experts = f"model.layers.{self._config.get('num_hidden_layers')}.mlp.experts"
            if schema.is_excluded(experts, ignore_list(self._config)):
                self.args = args.changed(speculative_config=settings | {"moe_backend": "auto"})
                self.notes.append(
                    f"the draft's BF16 experts cannot use {args.moe_backend}, so vLLM chooses"
                )

    def to_memory(self, gpu: Gpu) -> None:
        # Several nodes must arrive at one context, so there nothing may depend on what is free.
        if self.args.nnodes == 1 and gpu.free_bytes and not self.args.kv_cache_memory_bytes:
            share = math.floor(100 * (gpu.free_bytes - _START_UP_BYTES) / gpu.total_bytes) / 100
            if 0 < share < (self.args.gpu_memory_utilization or 0):
                cause = f"only {gpu.free_bytes / 2**30:.1f} GiB are free"
                self._adjust(cause, gpu_memory_utilization=share)
        if self._model.folder is None or "model_type" not in self._config:
            return
        try:
            config = read_config(self._model.folder)
            plan = memory.plan_memory(config, gpu._replace(free_bytes=None), self.args)
        except (GlmpatchError, memory.UnsupportedError):
            return self._adjust("only vLLM can tell what fits here", max_model_len="auto")
        if memory.check_fit(plan) and (largest := plan.largest_context()):
            # With `auto`, vLLM first sets workspaces aside for the checkpoint's whole context.
            roomy = plan.cache_tokens(native_context(self._config) or 0) > largest // 2
            cause = f"about {largest:,} tokens fit on this {gpu.name}"
            self._adjust(cause, max_model_len="auto" if roomy else largest * 9 // 10)
