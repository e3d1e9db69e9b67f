"""The batches that the check makes, and how it judges two runs of them."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from glmpatch.patches.start_check import scripts
from glmpatch.patches.start_check.batches import Batches, Limits
from glmpatch.patches.start_check.checks import CHECKS
from glmpatch.patches.start_check.distances import Outcome, distances, objection

NODE = Limits(1024, 8192, 1_000_000, 154_880, (64,), 321, max_drafts=7, default_drafts=3)
LENGTHS = [7, 5, 3, 1, 0]
SCRIPTS = list(dict.fromkeys(check.script for check in CHECKS))


def run(script, limits=NODE, placement="a", accepted=math.inf):
    batches, found = Batches(limits, "seed", placement), []
    for batch in batches.schedule(script([n for n in LENGTHS if n <= limits.max_drafts])):
        sampled = {name: [0] * min(n, accepted) for name, n in batch.num_scheduled_tokens.items()}
        batches.update(batch, sampled)
        found.append(batch)
    return found


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("accepted", [1, 8])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"max_num_seqs": 1},
        {"max_num_seqs": 6, "max_num_batched_tokens": 160, "max_drafts": 0, "default_drafts": 0},
        {"max_num_batched_tokens": 32},
        {"max_model_len": 256},
        {"max_model_len": 16},
        {"blocks": 9},
        {"block_sizes": (16, 64)},
    ],
)
def test_every_batch_is_one_that_the_scheduler_could_make(script, accepted, changes):
    limits = replace(NODE, **changes)
    held, used = {}, [0]
    for batch in run(script, limits, accepted=accepted):
        for name in batch.finished_req_ids:
            del held[name]
        new, old = batch.scheduled_new_reqs, batch.scheduled_cached_reqs
        held |= {each.req_id: [0] * len(limits.block_sizes) for each in new}
        for name, computed, blocks in (
            *((each.req_id, 0, each.block_ids) for each in new),
            *zip(old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True),
        ):
            for group, ids in enumerate(blocks or ()):
                held[name][group] += len(ids) * limits.block_sizes[group]
                used += ids
            end = computed + batch.num_scheduled_tokens[name] + limits.max_drafts
            assert end <= min(*held[name], limits.max_model_len)
        assert len(held) <= limits.max_num_seqs
        assert batch.total_num_scheduled_tokens <= limits.max_num_batched_tokens
    assert not held
    assert len(set(used)) == len(used) and max(used) < limits.blocks


@pytest.mark.parametrize("script", SCRIPTS)
def test_runs_have_the_same_batches_in_other_blocks(script):
    first, second = run(script), run(script, placement="b", accepted=1)
    assert [b.num_scheduled_tokens for b in first] == [b.num_scheduled_tokens for b in second]
    one, other = (batches[0].scheduled_new_reqs[0] for batches in (first, second))
    assert one.prompt_token_ids == other.prompt_token_ids
    assert one.sampling_params.seed == other.sampling_params.seed
    assert one.block_ids != other.block_ids


def test_the_scripts_reach_what_is_replayed():
    repeats = {
        (len(now.num_scheduled_tokens), now.num_spec_tokens_to_schedule)
        for last, now in itertools.pairwise(run(scripts.repeated))
        if now.num_scheduled_tokens == last.num_scheduled_tokens
        and set(now.num_scheduled_tokens.values()) == {1 + now.num_spec_tokens_to_schedule}
    }
    assert repeats == {(7, 7), (7, 5), (7, 3), (7, 1), (1, 3)}
    verified = [set(batch.num_scheduled_tokens.values()) for batch in run(scripts.each_length)]
    assert verified[1:-1] == [{1 + length} for length in LENGTHS]
    *steps, turn, _ = run(scripts.prompts)
    sizes = [step.total_num_scheduled_tokens for step in steps]
    assert sizes == [109, 23, 402, 912, 2512, 3713, 3812]
    assert turn.scheduled_cached_reqs.num_computed_tokens[-1] == 3800
    assert list(turn.num_scheduled_tokens.values()) == [4, 4, 4, 200]


def reference():
    """A prompt beside three decoding requests, and then six steps of seven requests."""
    torch.manual_seed(0)
    mixed = {"a": 4, "b": 4, "c": 4, "long": 100}
    return [
        Outcome(
            rows,
            frozenset(["long"]),
            hidden=torch.randn(sum(rows.values()), 256),
            sampled={name: [1] for name in rows},
            drafts=torch.ones(len(rows), length),
            draft_hidden=torch.randn(len(rows), 256),
        )
        for rows, length in ((mixed, 3), *((dict.fromkeys("abcdefg", 4), n) for n in (7, 3, 1) * 2))
    ]


def noisy(size):
    outcomes = reference()
    for each in outcomes:
        for tensor in (each.hidden, each.draft_hidden):
            tensor += size * torch.randn_like(tensor)
    return outcomes


def judge(outcomes, noise=0.0):
    return objection(distances(outcomes, reference()), distances(noisy(noise), reference()))


def test_rounding_and_near_ties_pass():
    outcomes = noisy(0.01)
    for each in outcomes:
        each.hidden[::5] *= 1.3
        each.drafts[0, -1] += 1
    assert judge(outcomes) is None


def test_the_limit_follows_the_models_own_noise_up_to_a_ceiling():
    assert judge(noisy(0.1)) is not None
    assert judge(noisy(0.1), noise=0.05) is None
    assert "against 0.7" in judge(noisy(1.0), noise=0.3)
    assert judge(noisy(0.8), noise=0.8) is None
    assert "by inf" in judge(noisy(math.nan), noise=math.nan)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda run: run[0].hidden[12:].mul_(1.1), "the prompt of long in step 1"),
        (lambda run: run[0].hidden[50, 3].fill_(math.nan), "the prompt of long in step 1, by inf"),
        (lambda run: run[2].hidden.mul_(1.1), "the decodes of step 3"),
        (lambda run: [each.hidden[4:8].mul_(1.1) for each in run], "the decodes of b"),
        (lambda run: [each.hidden[-1].neg_() for each in run], "the last row of each step"),
        (lambda run: run[3].sampled["g"].append(5), "the sampled tokens"),
        (lambda run: [run[n].drafts[:, 6].add_(1) for n in (1, 4)], "the drafts of length 7"),
        (
            lambda run: [each.draft_hidden[1:].mul_(1.1) for each in run],
            "the drafts of steps with prompts",
        ),
    ],
)
def test_a_fault_is_named(spoil, named):
    spoil(outcomes := reference())
    assert named in judge(outcomes)
