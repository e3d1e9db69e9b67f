"""vLLM's real scheduler, steered, in front of a modelled GPU."""

import os
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.request import RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

import glmpatch
from bench.scheduler.simulation import build_config, only_patches
from bench.scheduler.step_costs import DRAFT_S
from bench.scheduler.workloads import ACCEPTANCE, MAX_MODEL_LEN, Call, Setting, Trace
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.patches.scheduler import adapter as scheduler
from glmpatch.patches.scheduler import graphs as scheduler_graphs
from glmpatch.patching.features import Features
from support.scheduling import Engine, engine_with, steps

ALL = ("short_first", "draft_length")
LAUNCHERS_DEFAULT = {"setting": Setting(["draft_length"], drafts=7), "usual_drafts": 3}


def refusals(config):
    features = Features.from_vllm_config(config)
    found = {patch.name: features.refusal(patch.unsupported) for patch in SCHEDULER_PATCHES}
    return {name: reason for name, reason in found.items() if reason}


def start_streams(engine, count):
    streams = [engine.add(Trace(index, 100, 20_000)) for index in range(count)]
    steps(engine, 10)
    return streams


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    patches=st.sets(st.sampled_from(ALL), min_size=1),
    drafts=st.sampled_from([0, 1, 5]),
    chunk=st.sampled_from([64, 512, 2048]),
    blocks=st.sampled_from([66, 100, 1000]),
    seats=st.sampled_from([1, 3, 32]),
    threshold=st.sampled_from([0, 48]),
    policy=st.sampled_from(["fcfs", "priority"]),
    offload_gib=st.sampled_from([None, 0.01]),
    seed=st.integers(0, 10**6),
)
def test_every_request_ends_within_budget_and_no_block_leaks(
    patches, drafts, chunk, blocks, seats, threshold, policy, offload_gib, seed
):
    engine = engine_with(
        *patches,
        drafts=drafts,
        chunk=chunk,
        blocks=blocks,
        max_num_seqs=seats,
        long_prefill_token_threshold=threshold,
        policy=policy,
        offload_gib=offload_gib,
    )
    rng, requests, aborted = random.Random(seed), [], set()
    pool = engine.scheduler.kv_cache_manager.block_pool
    free = pool.get_num_free_blocks()
    for _ in range(20_000):
        while len(requests) < 16 and (not engine.busy or rng.random() < 0.2):
            length = rng.choice([1, 65, rng.randint(2, 500), rng.randint(1000, 3500)])
            prompt = [rng.randrange(4)] * length  # four families, so prefixes hit
            trace = Trace(0, length, rng.choice([1, 2, rng.randint(3, 400)]))
            requests.append(engine.add(trace, prompt, priority=rng.randrange(3)))
        if not engine.busy:
            break
        if rng.random() < 0.01:
            name = rng.choice(requests).request_id
            aborted.update(engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED))
        if scheduled := engine.step():
            assert scheduled.total_num_scheduled_tokens <= chunk
            running = engine.scheduler.running
            assert len(running) <= seats
            # The patches read this set instead of scanning.
            assert engine.scheduler._inflight_prefills == {r for r in running if r.is_prefill_chunk}
    assert not engine.busy
    assert all(each.num_output_tokens == each.max_tokens for each in set(requests) - aborted)
    assert pool.get_num_free_blocks() == free


def test_a_full_cache_preempts_and_still_finishes():
    engine = engine_with(*ALL, drafts=3, blocks=40)
    requests = [engine.add(Trace(index, 300, 600)) for index in range(8)]
    while engine.busy:
        engine.step()
    assert any(request.num_preemptions for request in requests)
    assert {request.num_output_tokens for request in requests} == {600}


def test_a_lone_prompt_gets_the_largest_chunk():
    engine = engine_with(*ALL)
    engine.add(Trace(0, 40_000, 1))
    assert [each.total_num_scheduled_tokens for each in steps(engine, 4)] == [8192] * 4


def test_steps_are_timed_from_completion_to_completion_on_a_delayed_pipeline(monkeypatch):
    engine, seen = engine_with("draft_length", drafts=5, jitter=0), []
    engine.seconds = lambda tokens, scored: 0.05
    monkeypatch.setattr(engine.scheduler._drafts, "observe_time", lambda *facts: seen.append(facts))
    engine.serve([Call([1] * 100, 60, 0), Call([2] * 1000, 1, 0.051), Call([3] * 20_000, 1, 60)])
    assert len({step.drafted_before for step, _ in seen}) > 2
    for step, seconds in seen:
        assert seconds == pytest.approx(0.05 + DRAFT_S * step.drafted_before)


@pytest.mark.parametrize("streams", [1, 16])
def test_the_draft_length_follows_acceptance_down_and_back(streams):
    engine = engine_with("draft_length", drafts=5)
    start_streams(engine, streams)
    for acceptance, usual in [("published", {3, 5}), ("collapsed", {0, 1}), ("published", {3, 5})]:
        engine.acceptance = ACCEPTANCE[acceptance]
        last = steps(engine, 450)[-200:]
        assert sum(each.num_spec_tokens_to_schedule in usual for each in last) > 190
        # A batch of one query length is what replays as a full graph.
        assert all(len(set(each.num_scheduled_tokens.values())) == 1 for each in last)


def test_every_length_gets_graphs_for_every_batch_that_fits():
    with only_patches(["draft_length"]):
        config = build_config(Setting(drafts=5), max_num_seqs=32)
        assert config.get_decode_cudagraph_query_lens(6) == dict.fromkeys([1, 2, 3, 4, 6], 32)
        config.model_config = config.speculative_config.draft_model_config
        config._set_cudagraph_sizes()  # vLLM refuses sizes that differ the second time
        config.compilation_config.max_decode_cudagraph_capture_tokens = 96
        assert scheduler_graphs.largest_graph_batches(config) == {0: 32, 1: 32, 2: 32, 3: 24, 5: 16}


def lengths_under(engine, chances, streams):
    engine.acceptance = chances
    start_streams(engine, streams)
    return Counter(each.num_spec_tokens_to_schedule for each in steps(engine, 450)[-200:])


@pytest.mark.parametrize(("chance", "best"), [(0.99, 7), (0.0, 0)])
def test_the_default_needs_no_variable_and_reaches_both_ends(chance, best):
    with only_patches(["draft_length"]):
        del os.environ["GLMPATCH_ENABLE"]
        engine = Engine(**LAUNCHERS_DEFAULT)
    assert lengths_under(engine, [chance] * 7, streams=1)[best] > 180


def test_a_given_count_stays_fixed_unless_the_patch_is_asked_for():
    with only_patches(["draft_length"]):
        del os.environ["GLMPATCH_ENABLE"]
        engine = Engine(Setting(["draft_length"], drafts=5))
        assert "drafts is fixed" in glmpatch.status()["draft_length"]["declined"][0]
    assert lengths_under(engine, ACCEPTANCE["collapsed"], streams=2) == {5: 200}


def test_without_the_patch_the_default_is_three():
    with only_patches([]):
        engine = Engine(**LAUNCHERS_DEFAULT)
    assert lengths_under(engine, [0.99] * 7, streams=2) == {3: 200}


def test_only_the_default_length_gets_graphs_for_every_batch():
    with only_patches(["draft_length"]):
        config = build_config(**LAUNCHERS_DEFAULT, max_num_seqs=256)
        assert config.get_decode_cudagraph_query_lens(8) == {1: 16, 2: 64, 4: 256, 6: 16, 8: 64}


def test_a_users_own_table_of_lengths_wins():
    with only_patches(["draft_length"]):
        config = build_config(Setting(drafts=5))
        config.speculative_config.num_speculative_tokens_per_batch_size = [(1, 4, 5), (5, 32, 2)]
        assert config.get_decode_cudagraph_query_lens(6) == {6: 4, 3: 32}
        assert scheduler_graphs.draft_lengths(config) == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scheduler_cls": AsyncScheduler}, "--scheduler-cls"),
        ({"async_scheduling": False}, "--no-async-scheduling"),
        ({"enable_chunked_prefill": False}, "--no-enable-chunked-prefill"),
    ],
)
def test_it_declines_with_the_reason(options, reason):
    with only_patches(ALL):
        engine = Engine(Setting(chunk=MAX_MODEL_LEN, drafts=3), **options)
        assert all(reason in glmpatch.status()[name]["declined"][0] for name in ALL)
    assert not isinstance(engine.scheduler, scheduler.SteeredScheduler)
    assert engine.scheduler.dynamic_sd_lookup is None


@pytest.mark.parametrize(
    ("part", "field", "value", "reason"),
    [
        ("speculative_config", "method", "ngram", "MTP is off"),
        ("speculative_config", "num_speculative_tokens_per_batch_size", [(1, 32, 2)], "per_batch"),
        ("speculative_config", "enable_adaptive_verification", True, "adaptive_verification"),
        ("scheduler_config", "max_num_seqs", 1, "--max-num-seqs 1"),
    ],
)
def test_the_draft_length_declines_alone_and_changes_nothing(part, field, value, reason):
    config = build_config(Setting(drafts=3))
    setattr(getattr(config, part), field, value)
    table = config.speculative_config.num_speculative_tokens_per_batch_size
    scheduler_graphs.declare_lengths(lambda _: None)(config)
    assert config.speculative_config.num_speculative_tokens_per_batch_size == table
    ((patch, found),) = refusals(config).items()
    assert (patch, reason in found) == ("draft_length", True)


@pytest.mark.parametrize(
    ("options", "fixed"),
    [({"setting": Setting(["draft_length"], drafts=5)}, 5), (LAUNCHERS_DEFAULT, 3)],
)
def test_the_draft_length_stays_fixed_where_the_workers_lack_a_graph(monkeypatch, options, fixed):
    reason = "1 requests with 2 drafts have no full CUDA graph for the later drafts"

    def after_the_workers_answer(*args, **kwargs):
        config = build_config(*args, **kwargs)
        monkeypatch.setitem(scheduler_graphs._missing_graphs, config.instance_id, reason)
        return config

    monkeypatch.setattr("bench.scheduler.simulation.build_config", after_the_workers_answer)
    with only_patches(["draft_length"]):
        engine = Engine(**options)
        assert glmpatch.status()["draft_length"]["declined"] == [reason]
    assert lengths_under(engine, [0.0] * 7, streams=2) == {fixed: 200}


def test_without_mtp_the_draft_length_says_so_and_the_others_work():
    with only_patches(ALL):
        Engine(Setting())
        assert [glmpatch.status()[name]["declined"] for name in ALL] == [[], ["MTP is off"]]


def test_only_vllms_own_offloading_leaves_the_patches_on(monkeypatch):
    monkeypatch.setenv("GLMPATCH_ENABLE", "draft_length")
    config = build_config(Setting(drafts=3), {"kv_offloading_size": 1})
    assert refusals(config) == {}
    config.scheduler_config.max_num_inflight_kv_loads = 4
    assert list(refusals(config)) == ["short_first"]
    config.cache_config.kv_offloading_backend = "lmcache"
    assert refusals(config) == dict.fromkeys(
        ALL, "--kv-offloading-backend lmcache is not supported"
    )
    config.cache_config.kv_offloading_size = None
    config.kv_transfer_config.kv_connector = "NixlConnector"
    assert "NixlConnector" in refusals(config)["short_first"]


def test_short_first_declines_priorities_with_a_threshold_and_neither_alone():
    for policy, threshold in (("priority", 0), ("fcfs", 512), ("priority", 512)):
        found = refusals(build_config(Setting(threshold=threshold), policy=policy))
        assert ("short_first" in found) == (policy == "priority" and threshold > 0)


def test_a_users_subclass_is_kept_and_not_steered():
    class Own(scheduler.SteeredScheduler):
        pass

    with only_patches(ALL):
        engine = Engine(Setting(chunk=1024), scheduler_cls=Own)
    long, _ = engine.add(Trace(0, 9000, 1)), engine.add(Trace(0, 100, 1))
    assert type(engine.scheduler) is Own
    assert engine.step().num_scheduled_tokens == {long.request_id: 1024}


def test_with_no_patch_the_scheduler_is_stock():
    assert type(engine_with().scheduler) is AsyncScheduler


def test_the_decisions_reach_the_metrics():
    engine = engine_with(*ALL, drafts=3)
    start_streams(engine, 2)
    engine.add(Trace(0, 60_000, 1))
    steps(engine, 3)
    sent = MsgpackEncoder().encode(engine.scheduler.make_stats())
    stats = MsgpackDecoder(SchedulerStats).decode(sent)
    with only_patches(ALL):
        StatLoggerManager(engine.scheduler.vllm_config).record(stats, None)
    page = generate_latest().decode()
    assert all(f"\nglmpatch:{name} " in page for name in ("chunk_tokens", "draft_length"))
    assert stats.num_kv_fetch_reqs_by_stage.keys().isdisjoint(["glmpatch:chunk_tokens"])
