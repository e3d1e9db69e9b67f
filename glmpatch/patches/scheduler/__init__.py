"""The scheduler's patches. One is on by default only if it wins alone, and never loses."""

from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch, Target

_INDEXER = "vllm.v1.attention.backends.mla.indexer"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_POOL = "vllm.v1.core.block_pool"
_GRAPH_SIZES = ("vllm.config.vllm", "VllmConfig._set_cudagraph_sizes", ("self",))

# Shared by both. Each replacement does no harm when it is applied more than once.
_STEERING = (
    Target(
        "vllm.config.scheduler",
        "SchedulerConfig.get_scheduler_cls",
        ("self",),
        "glmpatch.patches.scheduler.adapter:use_steered_scheduler",
    ),
    Target(
        "vllm.v1.metrics.loggers",
        "StatLoggerManager.record",
        ("self", "scheduler_stats", "iteration_stats", "mm_cache_stats", "engine_idx"),
        "glmpatch.patches.scheduler.metrics:export_decisions",
    ),
    Target(
        "vllm.v1.metrics.loggers",
        "StatLoggerManager.log_engine_initialized",
        ("self",),
        "glmpatch.patches.scheduler.metrics:import_early",
    ),
    Target(_SCHEDULER, "Scheduler.schedule", ("self", "throttle_prefills")),
    Target(_SCHEDULER, "Scheduler._needs_no_more_steps", ("self", "request")),
    Target(_SCHEDULER, "Scheduler._handle_blocked_waiting_request", ("self", "request")),
    Target(_SCHEDULER, "Scheduler._update_after_schedule", ("self", "scheduler_output")),
    Target(
        _SCHEDULER,
        "Scheduler._reserve_prefill_lookahead",
        ("self", "request", "num_computed_tokens", "num_new_tokens"),
    ),
    Target(
        _SCHEDULER,
        "Scheduler.update_from_output",
        ("self", "scheduler_output", "model_runner_output"),
    ),
)

STEERING_REFUSES = frozenset(
    {
        *(Feature.OTHER_SCHEDULER, Feature.SYNC_SCHEDULING, Feature.UNCHUNKED_PREFILL),
        *(Feature.OTHER_MODEL, Feature.LORA, Feature.PIPELINE_PARALLEL, Feature.DATA_PARALLEL),
        *(Feature.OTHER_KV_CONNECTOR, Feature.HISPARSE),
    }
)

SHORT_FIRST = Patch(
    name="short_first",
    reason="Lets a prompt with little uncached work pass, and computes a shared prefix once.",
    targets=(
        *_STEERING,
        Target(_POOL, "BlockPool.get_cached_block", ("self", "block_hash", "kv_cache_group_ids")),
        Target(_POOL, "BlockPool.touch", ("self", "blocks")),
        Target(_POOL, "BlockPool.free_blocks", ("self", "ordered_blocks", "evict_first")),
    ),
    remove_when="vLLM lets a short prompt pass a long one that is being prefilled.",
    # A limit on KV loads splits the queue. With a threshold, a request that waits for a prefix
    # would lose its turn to later, more urgent ones.
    unsupported=STEERING_REFUSES | {Feature.KV_LOAD_LIMIT, Feature.PRIORITY_WITH_THRESHOLD},
)

DRAFT_LENGTH = Patch(
    name="draft_length",
    reason="Chooses MTP's draft length from measured step cost and live acceptance.",
    targets=(
        *_STEERING,
        Target(*_GRAPH_SIZES, "glmpatch.patches.scheduler.graphs:declare_lengths"),
        Target(
            "vllm.config.vllm",
            "VllmConfig.get_decode_cudagraph_query_lens",
            ("self", "decode_query_len"),
            "glmpatch.patches.scheduler.graphs:capture_every_length",
        ),
        Target(
            "vllm.v1.worker.gpu.cudagraph_utils",
            "CudaGraphManager.capture",
            ("self", "create_forward_fn", "progress_bar_desc", "stream"),
            "glmpatch.patches.scheduler.graphs:skip_unused_drafts",
        ),
        Target(
            _INDEXER,
            "_use_flattening",
            ("vllm_config",),
            "glmpatch.patches.scheduler.graphs:score_as_default",
        ),
        Target(_INDEXER, "_supports_native_decode", ("next_n",)),
        Target(
            "vllm.v1.worker.gpu_worker",
            "Worker.compile_or_warm_up_model",
            ("self",),
            "glmpatch.patches.scheduler.graphs:check_graphs",
        ),
        Target(
            "vllm.v1.executor.abstract",
            "Executor.compile_or_warm_up_model",
            ("self",),
            "glmpatch.patches.scheduler.graphs:ask_workers",
        ),
    ),
    remove_when="vLLM chooses the draft length from acceptance.",
    unsupported=STEERING_REFUSES
    | {Feature.NO_MTP, Feature.OWN_DRAFT_TABLE, Feature.ADAPTIVE_VERIFICATION}
    | {Feature.ONE_SEQUENCE, Feature.FIXED_DRAFT_COUNT},
)

SCHEDULER_PATCHES = (SHORT_FIRST, DRAFT_LENGTH)
