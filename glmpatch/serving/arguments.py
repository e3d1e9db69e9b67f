"""What the user asks of a server, from every source, as one typed value."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError
from glmpatch.ops.setup import Setup
from glmpatch.patching.activation import submission_folder
from glmpatch.serving import stored_settings
from glmpatch.serving.config_file import read_config
from glmpatch.serving.flags import (
    Flag,
    check_values,
    combined,
    flag,
    json_object,
    only_value,
    parse_flags,
    parse_number,
)
from glmpatch.serving.speculation import (
    COUNT,
    SPECULATION_OPTIONS,
    SPECULATIVE,
    Speculation,
    is_mtp,
)

AUTO = -1
"""A number that is left to vLLM, as --max-model-len can be."""

Json = dict[str, Any]
_FILES = ("--settings", "--config")


@dataclass(frozen=True, kw_only=True, repr=False)
class _Sources:
    env: Env  # with the variables of the settings files
    flags: tuple[Flag, ...]  # all that vLLM gets, as they were written, and the model
    user_flags: tuple[Flag, ...]  # the user's own, with those of their files
    settings: str | None  # the last --settings
    notes: tuple[str, ...]
    is_checked: bool  # False for a vLLM whose flags we do not know


@dataclass(frozen=True, kw_only=True, repr=False)
class ServeArgs(_Sources):
    """Each field here is read from the flag of its name. A default is for a flag that is absent."""

    model: str | None = None
    revision: str | None = None
    hf_config_path: str | None = None
    hf_overrides: Json = field(default_factory=dict)
    quantization: str | None = None
    dtype: str = "auto"
    load_format: str = "auto"
    runner: str = "auto"
    enable_lora: bool = False
    cpu_offload_gb: float | None = None
    offload_group_size: int | None = None

    host: str = "0.0.0.0"
    port: int | None = None
    headless: bool = False
    api_key: tuple[str, ...] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    shutdown_timeout: int = 0
    uds: str | None = None
    grpc: bool = False

    tokenizer: str | None = None
    skip_tokenizer_init: bool = False
    tokens_only: bool = False
    enable_prompt_embeds: bool = False
    tool_call_parser: str | None = None

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    data_parallel_size_local: int | None = None
    data_parallel_rank: int | None = None
    decode_context_parallel_size: int = 1
    prefill_context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    enable_dbo: bool = False
    ubatch_size: int | None = None
    distributed_executor_backend: str | None = None
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_scheduled_tokens: int | None = None
    long_prefill_token_threshold: int | None = None
    enable_chunked_prefill: bool = True
    async_scheduling: bool = True
    scheduler_cls: str | None = None
    scheduling_policy: str = "fcfs"

    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_dtype: str = "auto"
    kv_cache_dtype_skip_layers: tuple[str, ...] = ()
    enable_prefix_caching: bool = True
    kv_sharing_fast_prefill: bool = False
    kv_offloading_size: float | None = None
    kv_offloading_backend: str = "native"
    kv_transfer_config: Json = field(default_factory=dict)
    max_num_inflight_kv_loads: int | None = None
    max_async_kv_loads_per_step: int | None = None

    attention_backend: str = "auto"  # also from --attention-config
    attention_config: Json = field(default_factory=dict)
    moe_backend: str = "auto"  # also from --kernel-config
    kernel_config: Json = field(default_factory=dict)
    compilation_config: Json = field(default_factory=dict)
    optimization_level: str | None = None
    enforce_eager: bool = False
    enable_sleep_mode: bool = False
    enable_batch_sharded_sampling: bool = False
    enable_return_routed_experts: bool = False
    speculative_config: Json = field(default_factory=dict)
    watermark_config: Json = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        words: Sequence[str],
        env: Env | None = None,
        *,
        model: str | Path | None = None,
        check: bool = True,
    ) -> "ServeArgs":
        """Later wins: serve.yaml, the variables, baked settings, --settings, --config, the words.

        `model` stands for MODEL_PATH. With `check`, it refuses what vLLM's parser would.
        """
        typed = parse_flags(words, refuse_unknown=check)
        settings, configs = ([only_value(f) for f in typed if f.name == name] for name in _FILES)
        stored, env, notes = stored_settings.read(settings, env or Env.read(), check=check)
        stored += [
            each for path in configs for each in read_config(Path(path), refuse_unknown=check)
        ]
        if nested := [each.name for each in stored if each.option in _FILES]:
            raise GlmpatchError(f"{nested[0]} must be an argument. It cannot be in a file.")
        given = [*stored, *(each for each in typed if each.name not in _FILES)]
        drafting = [each for each in given if each.option in SPECULATION_OPTIONS]
        others = [each for each in given if each.option not in SPECULATION_OPTIONS]
        if check:
            check_values([each for each in others if each.option != "--port"])
        return cls._of(
            env=env,
            flags=_with_defaults(others, Speculation.read(drafting), env, model),
            user_flags=(*combined(others), *drafting),
            settings=settings[-1] if settings else None,
            notes=tuple(notes),
            is_checked=check,
        )

    @classmethod
    def _of(cls, **sources: Any) -> "ServeArgs":
        values = {
            each.name: _value(each, given)
            for each in fields(cls)
            if (given := [flag for flag in sources["flags"] if flag.dest == each.name])
        }
        values = {name: value for name, value in values.items() if value is not None}
        attention = values.get("attention_backend") or values.get("attention_config", {}).get(
            "backend"
        )
        moe = values.get("moe_backend") or values.get("kernel_config", {}).get("moe_backend")
        values["attention_backend"] = str(attention or "auto")
        values["moe_backend"] = str(moe or "auto").lower().replace("-", "_")
        return cls(**values | sources)

    def changed(self, **values: object) -> "ServeArgs":
        """With these flags set, each in its old place. None leaves one out, and a dict is JSON."""
        flags = list(self.flags)
        for name, value in values.items():
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            place = next((i for i, each in enumerate(flags) if each.dest == name), len(flags))
            flags = [each for each in flags if each.dest != name]
            if value is not None:
                flags.insert(place, flag(f"--{name.replace('_', '-')}", text))
        sources = {each.name: getattr(self, each.name) for each in fields(_Sources)}
        return self._of(**sources | {"flags": tuple(flags)})

    @property
    def given(self) -> frozenset[str]:
        """The flags that the user set, named as the fields are, and `num_speculative_tokens`."""
        counted = {COUNT} & Speculation.read(self.user_flags).settings.keys()
        return frozenset(counted | {each.dest for each in self.user_flags})

    @property
    def asks_for_drafts(self) -> bool:
        """Whether speculation is the user's own wish, and not a default that may be adjusted."""
        return bool(Speculation.read(self.user_flags).is_on)

    @property
    def draft_tokens(self) -> int:
        """How many tokens the checkpoint's own MTP layer drafts; 0 if it is not used."""
        return self.speculative_config.get(COUNT) or 1 if is_mtp(self.speculative_config) else 0

    @property
    def ranks(self) -> list[int]:
        """The rank in its replica of each worker on this node. Each needs a GPU."""
        total = self.tensor_parallel_size * self.tensor_parallel_groups
        count, left_over = divmod(total, self.nnodes)
        if left_over:
            raise GlmpatchError(f"--nnodes {self.nnodes} does not divide {total} ranks")
        if self.node_rank >= self.nnodes:
            raise GlmpatchError(
                f"--node-rank {self.node_rank} must be less than --nnodes {self.nnodes}"
            )
        replica = total // self._replicas
        return [(self.node_rank * count + worker) % replica for worker in range(count)]

    @property
    def tensor_parallel_groups(self) -> int:
        """How many of them share the nodes' GPUs."""
        return self.pipeline_parallel_size * self.prefill_context_parallel_size * self._replicas

    @property
    def _replicas(self) -> int:
        if self.nnodes > 1:
            return self.data_parallel_size
        if (local := self.data_parallel_size_local) is None:
            # Behind an outside load balancer, each replica is started alone.
            return self.data_parallel_size if self.data_parallel_rank is None else 1
        if local < 1:
            raise GlmpatchError(f"--data-parallel-size-local must be 1 or more, not {local}")
        return local

    def setup(self, model_config: Mapping[str, Any]) -> Setup:
        """What the ops and the tuner need to know."""
        return Setup(
            model_config,
            self.tensor_parallel_size,
            self.kv_cache_dtype,
            self.attention_backend,
            # Trials split each expert among the ranks, which some such backends refuse.
            "auto" if self.enable_expert_parallel else self.moe_backend,
        )


def parse_port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text.strip()) or not 1 <= int(text) <= 65535:
        raise GlmpatchError(f"PORT must be a number from 1 to 65535, not {text!r}")
    return int(text)


def _with_defaults(
    given: Sequence[Flag], drafts: Speculation, env: Env, model: str | Path | None
) -> tuple[Flag, ...]:
    written = read_config(Path(submission_folder(), "serve.yaml"))
    speculative = drafts.over(Speculation.read(written))
    defaults = {
        "--model": str(model or env.variables.get("MODEL_PATH", "")),
        "--port": env.variables.get("PORT", "").strip(),
        SPECULATIVE: json.dumps(speculative) if speculative else "",
    }
    flags = combined(
        [
            *(flag(option, value) for option, value in defaults.items() if value),
            *(each for each in written if each.option not in SPECULATION_OPTIONS),
            *given,
        ]
    )
    is_headless = flag("--headless") in flags
    return tuple(f for f in flags if not (f.is_removal or (is_headless and f.option == "--port")))


def _value(target: Field[Any], given: Sequence[Flag]) -> Any:
    """What the flags of one option give a field of that type. None leaves it at its default."""
    kind, last = target.type, given[-1]
    if kind is bool:
        return last.name == last.option
    if kind == Json:
        return json_object(given)
    if kind == tuple[str, ...]:
        return last.values
    text = only_value(last)
    if target.name == "port":
        return parse_port(text)
    if kind is int:  # a count, or with a default of 0 an index
        least = 1 if target.default else 0
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
            raise GlmpatchError(f"{last.name} must be a whole number from {least}, not {text!r}")
        return int(text)
    if text in ("", "None"):
        return None
    if kind in (int | None, float | None):
        number = AUTO if text.strip().lower() == "auto" else parse_number(text)
        return int(number) if number is not None and kind == int | None else number
    return text
