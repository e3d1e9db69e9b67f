"""Has the workers capture CUDA graphs for every draft length that the scheduler may choose.

vLLM can vary the length by a table of batch sizes, and captures draft graphs for each length in
it. So we give it a table that names every candidate. The scheduler never follows that table.
"""

from collections.abc import Callable
from typing import Any

from glmpatch.patching import receipts
from glmpatch.scheduling.binding.obstacles import first_obstacle, steering_obstacle
from glmpatch.scheduling.drafts import candidate_lengths

# What the workers found after their capture, by the engine's `instance_id`.
_missing_graphs: dict[str, str] = {}


def draft_obstacle(config: Any) -> str | None:
    """Why the draft length must stay as it is under this `VllmConfig`, if it must."""
    if (spec := config.speculative_config) is None or spec.method != "mtp":
        return "MTP is off"
    own_table = spec.uses_dynamic_speculative_decoding() and not draft_lengths(config)
    obstacles = {
        "num_speculative_tokens_per_batch_size sets the draft length": own_table,
        "adaptive verification sets the draft length": spec.enable_adaptive_verification,
        "--max-num-seqs 1 leaves room for one draft length only": len(_table(config)) == 1,
    }
    found = steering_obstacle(config) or first_obstacle(obstacles)
    return found or _missing_graphs.get(config.instance_id)


def draft_lengths(config: Any) -> list[int]:
    """The candidate lengths if the table is ours; else none.

    Only the table is asked, so that the copy of the config made for the draft model agrees.
    """
    spec = config.speculative_config
    if spec is None:
        return []
    table = spec.num_speculative_tokens_per_batch_size
    return [length for *_, length in table] if table == _table(config) else []


def declare_lengths(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def set_cudagraph_sizes(config: Any) -> None:
        if not draft_obstacle(config):
            config.speculative_config.num_speculative_tokens_per_batch_size = _table(config)
        original(config)

    return set_cudagraph_sizes


def capture_every_length(original: Callable[[Any, int], dict[int, int]]) -> Callable[..., Any]:
    def query_lens(config: Any, decode_query_len: int) -> dict[int, int]:
        # vLLM would capture each length only up to its row's batch size.
        stock = original(config, decode_query_len)
        if draft_lengths(config):
            return dict.fromkeys(stock, config.scheduler_config.max_num_seqs)
        return stock

    return query_lens


def largest_graph_batches(config: Any) -> dict[int, int]:
    """For each candidate length, the most requests that a full graph holds."""
    from vllm.config import compilation

    settings = config.compilation_config
    largest = dict.fromkeys(draft_lengths(config), 0)
    if settings.cudagraph_mode.has_full_cudagraphs():
        for requests, query_len in compilation.decode_cudagraph_capture_shapes(
            settings.decode_cudagraph_capture_request_sizes or (),
            {length + 1: config.scheduler_config.max_num_seqs for length in largest},
            compilation.decode_cudagraph_capture_max_tokens(settings),
        ):
            largest[query_len - 1] = max(largest[query_len - 1], requests)
    return largest


def check_graphs(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def compile_or_warm_up_model(worker: Any) -> Any:
        result = original(worker)
        if reason := _missing_graph(worker):
            receipts.declined("draft_length", reason)
        else:
            largest = largest_graph_batches(worker.vllm_config)
            receipts.note("draft_length", "full_graphs_up_to_requests", largest)
        return result

    return compile_or_warm_up_model


def ask_workers(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """In the engine, before it builds its scheduler."""

    def compile_or_warm_up_model(executor: Any) -> Any:
        result, config = original(executor), executor.vllm_config
        if draft_lengths(config):
            for reason in filter(None, executor.collective_rpc(_missing_graph)):
                _missing_graphs[config.instance_id] = reason
        return result

    return compile_or_warm_up_model


def _missing_graph(worker: Any) -> str | None:
    for length, most in largest_graph_batches(worker.vllm_config).items():
        for requests in (1, most) if most else ():
            if missing := _without_full_graph(worker.model_runner, requests, length):
                return (
                    f"{requests} requests with {length} drafts have no full CUDA graph for the "
                    f"{' or the '.join(missing)}"
                )
    return None


def _without_full_graph(runner: Any, requests: int, length: int) -> list[str]:
    """Asks the dispatchers what they will answer when such a batch arrives."""
    batch = (requests, requests * (length + 1), length + 1, 0)
    draft = runner.speculator
    graphs = {
        "target": runner.cudagraph_manager.dispatch(*batch),
        "first draft": draft.prefill_cudagraph_manager.dispatch(*batch),
    }
    if length > 1:
        manager = draft.decode_cudagraph_manager
        later = manager.dispatch(requests, requests, 1, 0)
        graphs["later drafts"] = manager.specialize_spec_tokens(later, length)
    return [name for name, graph in graphs.items() if graph.cg_mode.name != "FULL"]


def _table(config: Any) -> list[tuple[int, int, int]]:
    lengths = candidate_lengths(
        config.speculative_config.num_speculative_tokens, config.scheduler_config.max_num_seqs
    )
    return [(row, row, length) for row, length in enumerate(lengths, start=1)]
