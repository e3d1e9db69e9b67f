"""Replays the work around the model in a decode step with drafts: inputs, verification, drafts."""

from glmpatch.ops.record import KERNELS_REFUSE
from glmpatch.ops.targets import RUNNER, attention_metadata, graph_capture, step_inputs
from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch, Target

_ADAPTER = f"{__name__}.adapter"
_GPU = "vllm.v1.worker.gpu"

STEP_GRAPH = Patch(
    name="step_graph",
    reason="Replays a decode step's inputs, verification and drafts from CUDA graphs.",
    targets=(
        graph_capture(f"{_ADAPTER}:capture_after_stock"),
        step_inputs(f"{_ADAPTER}:advance"),
        attention_metadata(f"{_ADAPTER}:known_metadata"),
        Target(RUNNER, "GPUModelRunner.prepare_attn", ("input_batch",), f"{_ADAPTER}:known_tables"),
        Target(
            RUNNER,
            "GPUModelRunner._get_num_drafted_and_verified",
            ("input_batch",),
            f"{_ADAPTER}:known_counts",
        ),
        Target(
            RUNNER,
            "GPUModelRunner.sample",
            ("hidden_states", "input_batch", "grammar_output"),
            f"{_ADAPTER}:verify",
        ),
        Target(
            f"{_GPU}.spec_decode.target_dependent_ar.speculator",
            "TargetDependentARSpeculator.propose",
            (
                *("input_batch", "attn_metadata", "slot_mappings", "last_hidden_states"),
                *("aux_hidden_states", "num_sampled", "num_rejected", "last_sampled"),
                *("next_prefill_tokens", "temperature", "seeds", "dp_sync_state", "dummy_run"),
                *("skip_attn_for_dummy_run", "mm_inputs", "is_profile", "num_speculative_tokens"),
            ),
            f"{_ADAPTER}:draft",
        ),
        Target(
            f"{_GPU}.input_batch",
            "prepare_pos_seq_lens",
            ("idx_mapping", "query_start_loc", "num_computed_tokens", "pos", "seq_lens"),
        ),
        Target(
            f"{_GPU}.input_batch",
            "combine_sampled_and_draft_tokens",
            (
                *("input_ids", "idx_mapping", "last_sampled_tokens", "query_start_loc", "seq_lens"),
                *("prefill_len", "draft_tokens", "cu_num_logits", "num_logits"),
                "num_new_sampled_tokens",
            ),
        ),
    ),
    remove_when="vLLM captures these itself.",
    unsupported=KERNELS_REFUSE
    | {Feature.NO_MTP, Feature.EAGER, Feature.ADAPTIVE_VERIFICATION}
    # vLLM's own offloading is safe. The runner calls it between the methods above, its copies wait
    # for the stream that replays, and the only graph before its wait for them writes no keys.
    | {Feature.OTHER_KV_CONNECTOR, Feature.HISPARSE}
    | {Feature.SLEEP_MODE, Feature.PROMPT_EMBEDS, Feature.SHARDED_SAMPLING},
)
