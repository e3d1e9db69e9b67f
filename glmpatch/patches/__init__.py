"""The patches, in the order in which they wrap. Importing this imports nothing heavy."""

from dataclasses import replace

from glmpatch.ops import OPS, moe
from glmpatch.ops.record import KERNELS_REFUSE
from glmpatch.ops.targets import MODELOPT, after_loading, expert_conversion, step_inputs
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.patches.start_check import START_CHECK
from glmpatch.patches.step_graph import STEP_GRAPH
from glmpatch.patches.token_cache import TOKEN_CACHE
from glmpatch.patches.turns import TURNS
from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch, Target

_SPECULATION = "vllm.v1.worker.gpu.spec_decode"

GATE_UP_SCALES = Patch(
    name="gate_up_scales",
    reason="Keeps the global scales of gate and up apart where vLLM would use one for both.",
    targets=(
        expert_conversion("glmpatch.patches.gate_up_scales:keep_up_scale"),
        Target(
            MODELOPT,
            "ModelOptLinearMethod.process_weights_after_loading",
            ("layer",),
            "glmpatch.patches.gate_up_scales:keep_linear_scales",
        ),
    ),
    remove_when="vLLM keeps both global scales on every NVFP4 backend.",
)

DRAFT_NVFP4 = Patch(
    name="draft_nvfp4",
    reason="Quantises the MTP draft's BF16 experts to NVFP4. It may lower acceptance.",
    targets=(after_loading("glmpatch.patches.draft_nvfp4:quantise_draft"), moe.RUN_BLOCK),
    remove_when="Checkpoints store the draft's experts in NVFP4.",
    default_on=False,
    unsupported=moe.OP.patch.unsupported | {Feature.NO_MTP},
)

DRAFT_ROWS = Patch(
    name="draft_rows",
    reason="Runs the first draft's experts on each request's last accepted row alone.",
    targets=(
        Target(
            f"{_SPECULATION}.mtp.speculator",
            "MTPSpeculator.load_draft_model",
            ("target_model", "target_attn_layer_names"),
            "glmpatch.patches.draft_rows:install_draft",
        ),
        Target(
            f"{_SPECULATION}.target_dependent_ar.speculator",
            "TargetDependentARSpeculator._prefill",
            (
                *("num_reqs", "num_tokens", "attn_metadata", "slot_mappings"),
                *("num_tokens_across_dp", "cudagraph_runtime_mode", "mm_inputs", "skip_sample"),
            ),
            "glmpatch.patches.draft_rows:name_rows",
        ),
        replace(moe.RUN_BLOCK, replacement="glmpatch.patches.draft_rows:run_rows"),
    ),
    remove_when="GLM's draft model has set_prefill_rows.",
    unsupported=KERNELS_REFUSE | {Feature.NO_MTP},
)

DRAFT_GRAPH = Patch(
    name="draft_graph",
    reason="Replays MTP's later drafts as one CUDA graph on Hopper, as vLLM does on Blackwell.",
    targets=(
        Target(
            "vllm.v1.attention.backends.mla.flashmla_sparse",
            "FlashMLASparseMetadataBuilder.__init__",
            ("self", "kv_cache_spec", "layer_names", "vllm_config", "device"),
            "glmpatch.patches.draft_graph:refresh_on_the_gpu",
        ),
        Target(
            "vllm.v1.attention.backend",
            "AttentionMetadataBuilder.update_draft_decode_metadata",
            ("self", "metadata"),
        ),
        Target(
            "vllm.v1.attention.ops.metadata",
            "compute_token_to_req_indices",
            ("query_start_loc", "out", "num_mapped_tokens", "num_tokens"),
        ),
    ),
    remove_when="FlashMLA's sparse backend updates a draft's metadata in place.",
    unsupported=frozenset(
        {Feature.OTHER_MODEL, Feature.OTHER_DRAFTS, Feature.CONTEXT_PARALLEL}
        | {Feature.OTHER_KV_DTYPE, Feature.HISPARSE}
    ),
)

PADDING = Patch(
    name="padding",
    reason="Makes the rows that pad a step equal, so that they bring in at most eight experts.",
    targets=(step_inputs("glmpatch.patches.padding:equal_rows"),),
    remove_when="All of vLLM's MoE kernels skip padded rows, as ours do.",
)

KERNEL_PATCHES = (
    GATE_UP_SCALES,
    *(op.patch for op in OPS.values()),
    DRAFT_NVFP4,
    DRAFT_ROWS,
    DRAFT_GRAPH,
    PADDING,
    STEP_GRAPH,
    START_CHECK,
)
PATCHES: tuple[Patch, ...] = (*KERNEL_PATCHES, *SCHEDULER_PATCHES, TOKEN_CACHE, TURNS)
