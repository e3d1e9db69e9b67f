"""`short_first` on vLLM's real scheduler: where it gains, and that it never loses."""

import random
from concurrent.futures import Future

import pytest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from bench.scheduler.against_stock import compare, ratios
from bench.scheduler.workloads import Call, Outcome, Trace, fresh_tokens
from support.scheduling import engine_with, steps


def tokens(seed, count):
    return fresh_tokens(random.Random(seed), count)


def beside_a_long_prefill(length=30_000, **options):
    engine = engine_with("short_first", **{"chunk": 1024} | options)
    long = engine.add(Trace(0, length, 1))
    steps(engine, 3)
    return engine, long


def both_sides(calls, **options):
    return [engine_with(*patches, **options).serve(calls) for patches in (["short_first"], [])]


def test_it_never_loses_on_a_sample_of_the_random_loads():
    small_saving = [57, 85, 107, 157, 338, 342, 1118, 1425]
    full_cache = [506, 2789, 3562, 4857, 7425, 7835]
    with_threshold = [10897, 12621, 12795, 13101]
    comparisons = compare([*range(24, 34), *small_saving, *full_cache, *with_threshold])
    assert [each for each in comparisons if not each.holds] == []
    assert min(each.latency for each in comparisons) < 0.9
    assert any(each.preemptions for each in comparisons)


def test_each_limit_sees_its_own_loss():
    stock = [Outcome(0, 1, 2, 100), Outcome(0, 3, 6, 100)]
    ours = [Outcome(0, 5, 6, 150), Outcome(0, 1, 4, 100)]
    assert ratios(ours, stock) == (1.25, 1.25, 1.5, 3)


def test_a_short_prompt_passes_a_long_one_and_then_decodes_in_every_step():
    engine, long = beside_a_long_prefill()
    short = engine.add(Trace(0, 200, 100))
    first, *later = (each.num_scheduled_tokens for each in steps(engine, 20))
    assert first == {long.request_id: 824, short.request_id: 200}
    assert later == [{long.request_id: 1023, short.request_id: 1}] * 19


@pytest.mark.parametrize("window", [0, 8])
def test_a_turn_that_is_nearly_all_cached_goes_first(window):
    engine = engine_with("short_first", chunk=512, drafts=3, cache_aware_admission_window=window)
    engine.serve([Call(tokens(1, 20_000), 1, 0)])
    engine.add(Trace(0, 12_000, 1))
    steps(engine, 2)
    cold, turn = engine.add(Trace(0, 3000, 1)), engine.add(Trace(0, 20_100, 1), tokens(1, 20_100))
    scheduled = engine.step().num_scheduled_tokens
    assert 100 <= scheduled[turn.request_id] < 200
    assert cold.request_id not in scheduled


def test_a_prompt_goes_first_once_its_prefix_has_been_cached():
    shared = tokens(1, 12_000)
    calls = [Call(shared, 1, 0), Call(tokens(2, 20_000), 1, 0.01), Call([*shared, 5], 1, 0.02)]
    leader, _, follower = engine_with("short_first", chunk=1024).serve(calls)
    assert follower.first_token < leader.first_token + 0.3


@pytest.mark.parametrize("threshold", [0, 256])
def test_a_shared_prefix_is_computed_once(threshold):
    shared = tokens(1, 12_000)
    calls = [Call(shared + tokens(2 + i, own), 1, i / 10) for i, own in enumerate((9000, 50, 300))]
    ours, stock = both_sides(calls, chunk=1024, drafts=3, long_prefill_token_threshold=threshold)
    assert sum(each.prefill_tokens for each in ours) < 12_000 + 9350 + 3 * 64
    assert all(a.first_token < b.first_token + 0.1 for a, b in zip(ours, stock, strict=True))
    assert ours[1].first_token < stock[1].first_token - 0.5


def test_a_prompt_whose_log_probabilities_are_wanted_counts_in_full():
    engine, long = beside_a_long_prefill()
    scored = engine.add(Trace(0, 2000, 1), long.prompt_token_ids[:2000])
    scored.prefix_cache_hit_limit = 0
    assert engine.step().num_scheduled_tokens == {scored.request_id: 1024}


def test_followers_go_on_when_their_leader_is_aborted():
    shared = tokens(1, 12_000)
    calls = [Call(shared, 1, 0, patience=0.5), Call([*shared, 5], 1, 0), Call([*shared, 6], 1, 0)]
    outcomes = engine_with("short_first", long_prefill_token_threshold=512).serve(calls)
    assert [each.first_token is None for each in outcomes] == [True, False, False]
    assert sum(each.prefill_tokens for each in outcomes) < 12_200


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 2}, {"blocks": 400}], ids=["seats", "blocks"])
def test_with_no_room_for_those_ahead_the_schedule_is_stocks(scarce):
    calls = [Call(tokens(i, 20_000), 300, 0) for i in range(2)] + [Call(tokens(2, 100), 5, 0.5)]
    ours, stock = both_sides(calls, chunk=1024, **scarce)
    assert ours == stock
    assert engine_with("short_first", chunk=1024).serve(calls)[2].wait < ours[2].wait / 5


@pytest.mark.parametrize(("share", "passes"), [("", False), ("0.5", True)])
def test_the_order_changes_only_within_a_share_of_the_cache(share, passes):
    engine, _ = beside_a_long_prefill(30_000, blocks=70_000 // 64, share=share)
    short = engine.add(Trace(0, 200, 1))
    assert (short.request_id in engine.step().num_scheduled_tokens) == passes


def test_a_turn_that_passed_is_not_evicted_before_the_prompt_that_it_passed():
    history = tokens(1, 4000)
    calls = [Call(history, 1, 0), Call(tokens(2, 20_000), 1, 0, after=0)]
    calls += [Call([*history, 5], 1, 0.3, after=0), Call(tokens(3, 64_000), 1, 1, after=1)]
    calls += [Call([*history, 5, 6], 1, 0, after=3)]
    ours, stock = both_sides(calls, chunk=1024, blocks=80_000 // 64)
    assert ours[2].wait < stock[2].wait / 3
    assert ours[4].prefill_tokens == stock[4].prefill_tokens < 100


def test_one_that_was_passed_is_not_the_first_to_be_preempted():
    engine = engine_with("short_first", chunk=1024)
    long, short = engine.add(Trace(0, 12_000, 1)), engine.add(Trace(0, 1024, 100))
    assert engine.step().num_scheduled_tokens == {short.request_id: 1024}
    assert engine.scheduler.make_stats().num_waiting_reqs == 1
    engine.step()
    assert engine.scheduler.running == [long, short]


def test_a_grammar_that_is_compiling_holds_up_nobody_and_then_passes():
    engine, long = beside_a_long_prefill(60_000, share="0.75")
    structured, grammar = engine.add(Trace(0, 1500, 1)), Future()
    params = StructuredOutputsParams(json_object=True)
    structured.structured_output_request = StructuredOutputRequest(params, grammar)
    structured.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    assert [each.num_scheduled_tokens for each in steps(engine, 2)] == [{long.request_id: 1024}] * 2
    plain = engine.add(Trace(0, 3000, 100))
    assert engine.step().num_scheduled_tokens == {plain.request_id: 1024}
    grammar.set_result(object())
    assert engine.step().num_scheduled_tokens == {structured.request_id: 1024}


@pytest.mark.parametrize("started", [False, True])
def test_ageing_bounds_a_long_prompts_delay_under_a_flood(started):
    engine = engine_with("short_first", chunk=1024)
    long = engine.add(Trace(0, 30_720, 1))
    steps(engine, started)
    for index in range(8192 // 1024 + 2 * 30 + 6):
        for each in range(4):
            engine.add(Trace(index + each / 4, 300, 1))
        engine.step()
    assert long.is_finished()


def test_client_priority_outranks_length_and_age():
    engine = engine_with("short_first", chunk=1024, policy="priority")
    engine.add(Trace(0, 100, 1), priority=1)
    urgent = engine.add(Trace(0, 30_000, 1), priority=0)
    served = {name for each in steps(engine, 29) for name in each.num_scheduled_tokens}
    assert served == {urgent.request_id}


def test_an_evicted_conversation_is_loaded_back_and_then_passes():
    history = tokens(1, 8000)
    calls = [Call(history, 4, 0), Call(tokens(2, 44_000), 4, 0, after=0)]
    calls += [
        Call(history + tokens(3, 1000), 4, 0, after=1),
        Call(tokens(4, 20_000), 4, 0, after=1),
    ]
    options = {"chunk": 1024, "drafts": 3, "blocks": 700, "offload_gib": 0.1, "share": "0.75"}
    ours, stock = (side[2] for side in both_sides(calls, **options))
    assert ours.prefill_tokens == stock.prefill_tokens <= 1064
    assert ours.wait < stock.wait / 2
