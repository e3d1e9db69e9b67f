"""Values that vLLM is sure to refuse. It would do so only after the kernels have been tuned."""

from collections.abc import Mapping, Sequence

from glmpatch.errors import GlmpatchError
from glmpatch.serving.flags import Flag, is_on, number, value_of
from glmpatch.serving.model import Model, native_context, quantisation_method


def check_limits(flags: Sequence[Flag], model: Model, environment: Mapping[str, str]) -> None:
    """Raise for the first such value, with its limit."""
    config = model.config_under(flags)
    text = value_of(flags, "--gpu-memory-utilization")
    if text is not None and not 0 < (number(flags, "--gpu-memory-utilization") or 0) <= 1:
        raise GlmpatchError(f"--gpu-memory-utilization takes a share, such as 0.92, not {text!r}")

    context, native = number(flags, "--max-model-len") or 0, native_context(config)
    allowed = environment.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")
    if native and context > native and not allowed:
        raise GlmpatchError(
            f"--max-model-len {context:.0f} is more than the checkpoint's context of {native}"
        )

    if batched := number(flags, "--max-num-batched-tokens"):
        if (seats := number(flags, "--max-num-seqs") or 0) > batched:
            raise GlmpatchError(
                f"--max-num-seqs {seats:.0f} is more than --max-num-batched-tokens {batched:.0f}"
            )
        if context > batched and not is_on(flags, "--enable-chunked-prefill", default=True):
            raise GlmpatchError(
                f"without chunked prefill, --max-model-len {context:.0f} cannot be more than "
                f"--max-num-batched-tokens {batched:.0f}"
            )

    method = quantisation_method(config)
    if value_of(flags, "--quantization") == "modelopt_fp4" and method and "modelopt" not in method:
        raise GlmpatchError(f"--quantization modelopt_fp4 cannot load a checkpoint in {method}")
