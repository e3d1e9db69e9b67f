import json

import pytest

from glmpatch.serving.at_work import at_work

SIZES = [
    {"first": 1, "last": 96, "stock": None},
    {"first": 97, "last": None, "stock": "stock is faster"},
]
RUNS = {"launches": {"decode": 3}, "notes": {"sizes": SIZES}}


def receipt(rank, **patches):
    plain = {"state": "applied", "targets": {"a:b": "called"}, "chosen": [], "declined": []}
    plain |= {"launches": {}, "notes": {}}
    entries = {name: plain | entry for name, entry in patches.items()}
    return {"role": "engine" if rank is None else "worker", "rank": rank, "patches": entries}


def test_an_op_is_named_with_its_sizes_and_the_others_with_their_reasons():
    patches = {"moe": RUNS, "indexer": {"declined": ["LoRA\x1b"]}, "o_proj": {"state": "off"}}
    engine = receipt(None, moe={}, indexer={}, o_proj={"state": "off"})
    work = at_work([engine, receipt(0, **patches), receipt(1, **patches)])
    assert work.ops == work.patches == ["moe"]
    assert work.summary() == "kernels: moe (1 to 96 tokens); other patches: none"
    assert work.lines() == [
        "moe: runs at 1 to 96 tokens a step; stock at 97 or more (stock is faster)",
        "indexer: stock: LoRA\\x1b",
        "switched off: o_proj",
    ]
    assert json.loads(json.dumps(work.as_json()))["details"]["moe"]["sizes"] == SIZES


@pytest.mark.parametrize(
    ("ranks", "reason"),
    [
        ([RUNS, {}], "have not launched on rank 1"),
        ([{"notes": {"sizes": SIZES}}], "no step has reached its kernels yet"),
        ([{"notes": {"sizes": SIZES[1:]}}], "stock is faster"),
        ([{}], "no layer has reached"),
        ([], "no worker has left a receipt"),
    ],
)
def test_an_op_counts_only_once_every_rank_has_launched_it(ranks, reason):
    workers = [receipt(rank, moe=entry) for rank, entry in enumerate(ranks)]
    work = at_work([receipt(None, moe=RUNS), *workers])
    assert (work.ops, work.summary()) == ([], "stock vLLM: no patch is at work")
    assert reason in work.lines()[0]


@pytest.mark.parametrize(
    ("name", "entry", "works"),
    [
        ("gate_up_scales", {}, False),
        ("gate_up_scales", {"notes": {"corrected": True}}, True),
        ("draft_graph", {"launches": {"map_tokens": 1}}, True),
        ("short_first", {}, True),
        ("short_first", {"targets": {"a:b": "not imported"}}, False),
        ("draft_length", {"notes": {"graphs": {}}, "declined": ["it needs MTP"]}, False),
    ],
)
def test_another_patch_counts_if_it_changed_something(name, entry, works):
    work = at_work([receipt(None, **{name: entry})])
    assert (work.ops, work.patches) == ([], [name] * works)
    assert ("NO kernel" in work.summary()) == works


def test_no_receipt_proves_nothing():
    work = at_work([])
    assert (work.patches, work.lines()) == ([], ["no receipts, so no patch is known to be at work"])
