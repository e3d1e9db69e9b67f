"""Has the workers capture CUDA graphs for every draft length that the scheduler may choose.

vLLM can vary the length by a table of batch sizes, and captures draft graphs for each length in
it. So we give it a table that names every candidate. The scheduler never follows that table.
"""

from collections.abc import Callable
from typing import Any

from glmpatch.patches.scheduler import DRAFT_LENGTH, lengths
from glmpatch.patching import blame, receipts
from glmpatch.patching.features import DRAFT_TABLE, Features, default_draft_length

# What the workers found after their capture, by the engine's `instance_id`.
_missing_graphs: dict[str, str] = {}


def unsupported_reason(config: Any) -> str | None:
    """Why the draft length must stay as it is under this `VllmConfig`, if it must."""
    found = Features.from_vllm_config(config).refusal(DRAFT_LENGTH.unsupported)
    return found or _missing_graphs.get(config.instance_id)


def draft_lengths(config: Any) -> list[int]:
    """The candidate lengths if the table is ours and names them; else none.

    Only the table is asked, so that the copy of the config made for the draft model agrees.
    """
    if _table_default(config) is None or len(getattr(config.speculative_config, DRAFT_TABLE)) == 1:
        return []
    return list(_limits(config))


def default_length(config: Any) -> int | None:
    """The launcher's default length, if it has raised the number of drafts beyond that."""
    default = _table_default(config)
    return None if default == config.num_speculative_tokens else default


def declare_lengths(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def set_cudagraph_sizes(config: Any) -> None:
        if not unsupported_reason(config):
            default = _table_default(config) or config.num_speculative_tokens
            table = lengths.table_of(default, list(_limits(config)))
            setattr(config.speculative_config, DRAFT_TABLE, table)
        original(config)

    return set_cudagraph_sizes


def capture_every_length(original: Callable[[Any, int], dict[int, int]]) -> Callable[..., Any]:
    def query_lens(config: Any, decode_query_len: int) -> dict[int, int]:
        # vLLM would capture each length only up to its row's batch size.
        stock = original(config, decode_query_len)
        if not draft_lengths(config):
            return stock
        limits, sampled = _limits(config), decode_query_len - config.num_speculative_tokens
        return {
            query_len: limits.get(query_len - sampled, most) for query_len, most in stock.items()
        }

    return query_lens


def skip_unused_drafts(original: Callable[..., None]) -> Callable[..., None]:
    """vLLM would capture every length at every batch size."""

    def capture(manager: Any, create_forward: Any, *args: Any, **kwargs: Any) -> None:
        config = manager.vllm_config
        if not draft_lengths(config):
            return original(manager, create_forward, *args, **kwargs)
        # The manager of the later drafts has one token a request, whatever the length.
        unused = _pad_further(manager) if manager.decode_query_len > 1 else set()
        limits, default = _limits(config), _table_default(config)
        for shapes in manager._capture_descs.values():
            sizes = [shape.num_tokens for shape in shapes]
            shapes[:] = [s for s in shapes if s not in unused and _is_reached(s, sizes, limits)]

        def create_blamed(shape: Any) -> Callable[[Any], None]:
            forward, tokens = create_forward(shape), shape.uniform_token_count
            if tokens and getattr(shape, "num_speculative_tokens", tokens - 1) != default:
                return blame.on("draft_length", "capturing its graphs")(forward)
            return forward

        original(manager, create_blamed, *args, **kwargs)

    return capture


def _pad_further(manager: Any) -> set[Any]:
    """Has the launcher's other lengths pad to their few sizes. Returns the graphs left unused."""
    default, unused = default_length(manager.vllm_config), set()
    for (tokens, *_), by_requests in manager._decode_descs.items():
        if default and tokens - 1 != default:
            before, last = list(by_requests), len(by_requests) - 1
            sizes = [*(n for n in lengths.GRAPH_REQUESTS[tokens - 1] if n < last), last]
            by_requests[:] = [before[min(n for n in sizes if n >= at)] for at in range(last + 1)]
            unused |= set(before) - set(by_requests)
    return unused


def _is_reached(shape: Any, sizes: list[int], limits: dict[int, int]) -> bool:
    """A batch pads to the smallest graph that holds it."""
    most = limits.get(getattr(shape, "num_speculative_tokens", -1))
    return most is None or not any(most <= size < shape.num_tokens for size in sizes)


def score_as_default(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """On Hopper, vLLM scores a request's rows in one pass only if the longest draft allows that.

    It asks again at every step, so the default length may decide.
    """
    from vllm.v1.attention.backends.mla.indexer import _supports_native_decode

    def use_flattening(config: Any) -> bool:
        default = default_length(config)
        return original(config) and not (default and _supports_native_decode(1 + default))

    return use_flattening


def largest_graph_batches(config: Any) -> dict[int, int]:
    """For each candidate length, the most requests that a full graph holds."""
    from vllm.config import compilation

    graphs = config.compilation_config
    largest = dict.fromkeys(draft_lengths(config), 0)
    if largest and graphs.cudagraph_mode.has_full_cudagraphs():
        for requests, query_len in compilation.decode_cudagraph_capture_shapes(
            graphs.decode_cudagraph_capture_request_sizes or (),
            {length + 1: most for length, most in _limits(config).items()},
            compilation.decode_cudagraph_capture_max_tokens(graphs),
        ):
            largest[query_len - 1] = max(largest[query_len - 1], requests)
    return largest


def check_graphs(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def compile_or_warm_up_model(worker: Any) -> Any:
        result = original(worker)
        if reason := _missing_graph(worker):
            receipts.declined("draft_length", reason)
        elif largest := largest_graph_batches(worker.vllm_config):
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
        if not most and default_length(worker.vllm_config):
            return f"vLLM captures no full CUDA graph for {length} drafts"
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


def _table_default(config: Any) -> int | None:
    return default_draft_length(getattr(config.speculative_config, DRAFT_TABLE, None))


def _limits(config: Any) -> dict[int, int]:
    longest, max_num_seqs = config.num_speculative_tokens, config.scheduler_config.max_num_seqs
    return lengths.max_requests(longest, _table_default(config) or longest, max_num_seqs)
