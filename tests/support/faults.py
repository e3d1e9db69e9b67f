"""Faults that the gate or a start must catch, and a trace of what every rank must agree on.

`plant` is safe at interpreter start: it only registers hooks. Faults go in at the point where a
serving step calls the kernels, so the checks at start-up do not meet them first.
"""

import functools
import hashlib
import os
import threading
import time
from dataclasses import replace

from glmpatch.patching.patcher import Patcher
from glmpatch.patching.record import Patch, Target


def plant(name):
    target = Target(
        "vllm.v1.worker.gpu_worker", "Worker.load_model", _LOAD_MODEL, f"{__name__}:_after_loading"
    )
    _planted.append(_FAULTS[name])
    Patcher((Patch(name, "A test.", (target,), "Never."),), required=True).install()


_LOAD_MODEL = ("load_dummy_weights",)
_planted, _kept = [], []


def _after_loading(original):
    def load_model(worker, *args, **kwargs):
        original(worker, *args, **kwargs)
        for fault in _planted:
            fault(worker.get_draft_model() if fault is _misrouted_draft else worker.get_model())

    return load_model


def _moe_weights(model):
    from glmpatch.ops.moe.adapter import STATE

    found = [state.weights for state in map(STATE.get, model.modules()) if state]
    assert found, "the moe patch has declined, so there is nothing to plant the fault in"
    return found


def _swapped_scales(model):
    for weights in _moe_weights(model):
        weights.global_scales[:, :2] = weights.global_scales[:, :2].flip(1)


def _bf16_bias(model):
    for weights in _moe_weights(model):
        weights.router_bias.copy_(weights.router_bias.bfloat16())


def _shifted_indices(_model):
    from glmpatch_kernels.sparse_mla import op

    def shifted(attend, q_latent, q_rope, keys, *rest, **options):
        keys = replace(keys, positions=keys.positions - 1)
        return attend(q_latent, q_rope, keys, *rest, **options)

    op.attend = functools.partial(shifted, op.attend)


def _stale_metadata(_model):
    """A step's graph learns its contexts from the step before it."""
    import torch

    from glmpatch_kernels.prompt_attention.layout import Rows

    of, earlier = Rows.of, torch.zeros(1024, dtype=torch.int32, device="cuda")

    def stale(starts, lengths, *rest):
        known = earlier[: len(lengths)]
        # Never more keys than there are, so that answers go wrong and nothing crashes.
        rows = of(starts, known.clamp(starts.diff(), lengths), *rest)
        known.copy_(lengths)
        return rows

    Rows.of = stale


def _stale_settings(_model):
    """A replayed step keeps the temperatures, seeds and block counts of its capture."""
    from glmpatch.patches.step_graph.capture import Mirrors

    Mirrors.refresh = lambda _: None


def _shifted_rows(_model):
    """The first draft's experts write to each request's neighbouring row."""
    from glmpatch.patches import draft_rows

    def run_rows(original, sound=draft_rows.run_rows):
        def forward(*args, **kwargs):
            return sound(original)(*args, **kwargs).roll(int(draft_rows._rows.get() is not None), 0)

        return forward

    draft_rows.run_rows = run_rows


def _stale_map(_model):
    """In the later drafts, every token reads the first request's keys."""
    from glmpatch.patches import draft_graph

    def stale(metadata, sound=draft_graph._map_tokens_to_requests):
        sound(metadata)
        metadata.req_id_per_token.zero_()

    draft_graph._map_tokens_to_requests = stale


def _early_padding(_model):
    """The padding begins a row too soon."""
    from glmpatch.patches import padding

    def equal_rows(original):
        def prepare_inputs(*args):
            batch = original(*args)
            batch.input_ids[batch.num_tokens - 1 :].zero_()
            return batch

        return prepare_inputs

    padding.equal_rows = equal_rows


def _failed_capture(_model):
    """prompt_graph waits for the GPU, which no capture allows."""
    from glmpatch_kernels.prompt_attention.layout import Rows

    Rows.of = lambda starts, *_: starts.tolist()


def _hung_capture(_model):
    from glmpatch.patches.step_graph.capture import Capture

    Capture.step = lambda *_: threading.Event().wait()


def _misrouted_draft(draft):
    """The target verifies every draft, so this changes no answer."""
    (block,) = draft.moe_mlp_layers
    block.gate.weight.data.copy_(block.gate.weight.data.roll(1, 0))


def _lost_rank(model):
    """Once the file GLMPATCH_TEST_SIGNAL exists, rank 3's sums no longer reach any inbox."""
    import torch

    from glmpatch.ops.all_reduce.state import STATE

    (mailbox,) = STATE.get(model.model.norm).mailboxes
    elsewhere, stream = torch.empty_like(mailbox.inbox), torch.cuda.Stream()
    addresses = torch.full_like(mailbox.addresses, elsewhere.data_ptr())

    @torch.inference_mode()
    def lose():
        while not os.path.exists(os.environ["GLMPATCH_TEST_SIGNAL"]):
            time.sleep(0.1)
        with torch.cuda.stream(stream):
            mailbox.addresses.copy_(addresses)

    if mailbox.rank == 3:
        _kept.append(elsewhere)
        threading.Thread(target=lose, daemon=True).start()


def _trace_routing(_model):
    import torch
    from vllm.distributed import get_tensor_model_parallel_rank

    from glmpatch_kernels.nvfp4_moe import op as moe
    from glmpatch_kernels.sparse_mla import op as mla

    path = os.path.join(
        os.environ["GLMPATCH_TEST_TRACE"], f"rank{get_tensor_model_parallel_rank()}.txt"
    )

    def write(label, *tensors):
        bits = b"".join(t.contiguous().view(torch.uint8).cpu().numpy().tobytes() for t in tensors)
        with open(path, "a") as file:
            print(label, hashlib.sha256(bits).hexdigest(), file=file)

    def of_decode(call):
        pairs = call.table.pairs[: call.table.size.item()]
        weights = call.table.routing_weights[: len(pairs)][pairs >= 0]
        return call.table.experts[: len(pairs)], pairs, weights

    def of_grouped(call):
        records = call.sorted.records[: call.sorted.size.item()]
        weights = call._routing_buffers[1].weights
        return records, call.sorted.tokens[: records[:, 2].sum().item()], weights

    def routed(run, routing):
        def traced(call, *arguments):
            out = run(call, *arguments)
            if not torch.cuda.is_current_stream_capturing():
                write("routing", *routing(call))
            return out

        return traced

    def attended(attend, q_latent, q_rope, keys, *rest, **options):
        if not torch.cuda.is_current_stream_capturing():
            # The indexer promises a set of positions, not their order.
            write("selection", keys.positions.sort(dim=1).values)
        return attend(q_latent, q_rope, keys, *rest, **options)

    moe._Call.decode = routed(moe._Call.decode, of_decode)
    moe._Call.grouped = routed(moe._Call.grouped, of_grouped)
    mla.attend = functools.partial(attended, mla.attend)


_FAULTS = {
    "swapped_scales": _swapped_scales,
    "bf16_bias": _bf16_bias,
    "shifted_indices": _shifted_indices,
    "stale_metadata": _stale_metadata,
    "stale_settings": _stale_settings,
    "shifted_rows": _shifted_rows,
    "stale_map": _stale_map,
    "early_padding": _early_padding,
    "failed_capture": _failed_capture,
    "hung_capture": _hung_capture,
    "misrouted_draft": _misrouted_draft,
    "lost_rank": _lost_rank,
    "trace_routing": _trace_routing,
}
