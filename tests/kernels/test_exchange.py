"""One device plays all the ranks."""

import copy
import multiprocessing
import random
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from glmpatch_kernels.checking import TOLERANCE
from glmpatch_kernels.exchange import cases, op, reference
from glmpatch_kernels.exchange.config import AllReduceConfig, RowsConfig
from glmpatch_kernels.exchange.layout import EMPTY, Watch
from glmpatch_kernels.exchange.op import Phases
from glmpatch_kernels.nvfp4_moe.cases import random_weights
from glmpatch_kernels.nvfp4_moe.config import MoeConfig
from glmpatch_kernels.nvfp4_moe.op import moe_block
from glmpatch_kernels.projection.cases import random_matrix
from glmpatch_kernels.projection.config import GemmConfig
from glmpatch_kernels.projection.op import linear
from support.devices import DEVICE, MARKS, ON_GPU, gpu_only

pytestmark = MARKS
RANKS, HIDDEN, ROWS, EPS = (8, 6144, 24, 1e-5) if ON_GPU else (4, 768, 4, 1e-5)
WIDTH = 4608 if ON_GPU else 72  # BF16 values in a row that changes owner
CONFIG = AllReduceConfig() if ON_GPU else AllReduceConfig(warps=1)
SWAP = RowsConfig() if ON_GPU else RowsConfig(warps=1)
STAGED = GemmConfig(depth=4, blocks=132) if ON_GPU else GemmConfig(warps=16, blocks=10)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def mailboxes(width=HIDDEN):
    return cases.local_mailboxes(RANKS, ROWS, 2 * width, DEVICE)


def terms(tokens):
    partials, residual = cases.random_terms(RANKS, tokens, HIDDEN, DEVICE)
    return partials, residual, (1 + torch.randn(HIDDEN, device=DEVICE) / 4).bfloat16()


def bits(*tensors):
    return torch.cat(tensors).view(torch.int16)


def reduced(boxes, partials, residual, gain, config=CONFIG):
    """Rank 0's result, once all are seen to have its bits and to have emptied their inboxes."""

    def run(box, phases):
        return op.all_reduce_norm(partials[box.rank], residual, gain, EPS, box, config, phases)

    found = cases.in_phases(boxes, run)
    assert all(bits(*each).equal(bits(*found[0])) for each in found)
    assert all((box.inbox == EMPTY).all() for box in boxes)
    return found[0]


def assert_right(boxes, partials, residual, gain, config=CONFIG):
    expected = reference.all_reduce_norm(partials, residual, gain, EPS)
    assert (
        reference.error(reduced(boxes, partials, residual, gain, config), expected) < TOLERANCE / 2
    )


@pytest.mark.parametrize("early", [True, False])
def test_the_sum_and_its_norm_match_fp32(early):
    config = replace(CONFIG, release_early=early)
    partials, residual, gain = terms(2)
    before = bits(*partials, residual).clone()
    assert_right(boxes := mailboxes(), partials, residual, gain, config)
    assert_right(boxes, partials, None, gain, config)
    assert bits(*partials, residual).equal(before)


def test_sums_are_fp32_and_in_the_order_of_the_ranks():
    partials, _, gain = terms(1)
    partials.zero_()
    partials[:4, 0, 0] = torch.tensor([256.0, 1.0, -256.0, 0.0])  # BF16 would lose the 1
    partials[:4, 0, 1] = torch.tensor([2.0**30, 1.0, -(2.0**30), 3.0])  # and FP32 loses this one
    assert reduced(mailboxes(), partials, None, gain)[1][0, :2].tolist() == [1, 3]


@pytest.mark.parametrize("first_generation", [0, 2**31 - 2, -2])
def test_steps_of_different_sizes_take_turns_while_the_counters_wrap(first_generation):
    for box in (boxes := mailboxes()):
        box.generations.fill_(first_generation)
    for tokens in (ROWS, 1, 1, 3, ROWS):
        assert_right(boxes, *terms(tokens))


def test_negative_zeros_are_data():
    partials, _, gain = terms(2)
    partials[:, 0] = -0.0
    partials[:, 1, 0::2], partials[:, 1, 1::2] = 0.0, -0.0
    assert (partials[0, 1].view(torch.int32) == EMPTY).all()
    assert not torch.cat(reduced(mailboxes(), partials, None, gain)).any()


def test_nan_in_padding_stays_in_its_row_and_its_step():
    partials, residual, gain = terms(3)
    clean = reduced(boxes := mailboxes(), partials, residual, gain)
    spoilt = partials.clone()
    spoilt[1, 2].view(torch.int16).fill_(-1)
    found = reduced(boxes, spoilt, residual, gain)
    assert all(a[:2].equal(b[:2]) and a[2].isnan().all() for a, b in zip(found, clean, strict=True))
    for _ in range(2):
        assert bits(*reduced(boxes, partials, residual, gain)).equal(bits(*clean))


def assert_pushing_changes_nothing(boxes, produce, x, pusher):
    """`produce(x, outbox=...)` is a GEMM. The last rank's does not push, as its plan may differ."""
    _, residual, gain = terms(len(x[0]))
    partials = torch.stack([produce(each) for each in x])
    pushed = [produce(x[box.rank], outbox=box.outbox) for box in boxes[:-1]] + [partials[-1]]
    assert [box.outbox.pusher for box in boxes] == [pusher] * (RANKS - 1) + [None]
    assert bits(*pushed).equal(bits(*partials))
    for each in pushed[:-1]:
        each.fill_(torch.nan)  # The inboxes alone hold the sums now.
    op.all_reduce_norm(pushed[-1], residual, gain, EPS, boxes[-1], CONFIG, Phases.SEND)
    found = [
        op.all_reduce_norm(pushed[box.rank], residual, gain, EPS, box, CONFIG) for box in boxes[:-1]
    ]
    found.append(
        op.all_reduce_norm(pushed[-1], residual, gain, EPS, boxes[-1], CONFIG, Phases.RECEIVE)
    )
    expected = reduced(mailboxes(), partials, residual, gain)
    assert all(bits(*each).equal(bits(*expected)) for each in found)
    assert all((box.inbox == EMPTY).all() for box in boxes)


def test_o_proj_pushes_its_sums():
    boxes, weight = mailboxes(), random_matrix(HIDDEN, 2048, DEVICE)
    weight[0], weight[1] = 0, -(2.0**-126)  # With tiny inputs, sums of 0 and -0.
    for tokens in (1, ROWS, 9, 3) if ON_GPU else (1, ROWS):  # Rows differ in their generations.
        x = torch.randn(RANKS, tokens, 2048, device=DEVICE).bfloat16()
        x[:, 0] = 2.0**-22
        produce = partial(linear, weight=weight, config=STAGED)
        if not ON_GPU:  # Tensor cores may lose the sign.
            assert produce(x[0]).view(torch.int32)[0, 0] == EMPTY
        assert_pushing_changes_nothing(boxes, produce, x, "linear")


@gpu_only
def test_down_pushes_its_sums():
    boxes, weights = mailboxes(), random_weights(32, HIDDEN, DEVICE)
    produce = partial(moe_block, weights=weights, config=MoeConfig(up_stages=3, down_cute=True))
    for tokens in (1, ROWS, 3):
        x = torch.randn(RANKS, tokens, HIDDEN, device=DEVICE).bfloat16()
        assert_pushing_changes_nothing(boxes, produce, x, "down")


def test_a_push_must_be_collected_first_and_by_itself():
    (box, *_), (partials, residual, gain) = mailboxes(), terms(1)
    x, weight = random_matrix(1, 2048, DEVICE), random_matrix(HIDDEN, 2048, DEVICE)
    with pytest.raises(ValueError, match=f"does not fit {ROWS} rows of {HIDDEN}"):
        linear(x, weight[:32], STAGED, box.outbox)
    linear(x, weight[:32], GemmConfig(), box.outbox)  # This kernel leaves it to the all-reduce.
    assert (box.inbox == EMPTY).all()
    _sums = linear(x, weight, STAGED, box.outbox)
    with pytest.raises(RuntimeError, match="linear's sums were never collected"):
        linear(x, weight, STAGED, box.outbox)
    with pytest.raises(RuntimeError, match="linear pushed other sums"):
        op.all_reduce_norm(partials[0], residual, gain, EPS, box, CONFIG)


@pytest.mark.parametrize(
    ("tokens", "share"), [(1, 1), (RANKS + 1, 2), (2 * RANKS, 2), (RANKS * ROWS - 1, ROWS), (6, 4)]
)
def test_rows_go_to_their_owners_and_back(tokens, share):
    boxes, x = mailboxes(WIDTH), torch.randn(RANKS, tokens, WIDTH, device=DEVICE).bfloat16()
    owned = cases.in_phases(boxes, lambda b, at: op.to_owners(x[b.rank], share, b, SWAP, at))
    assert [len(each) for each in owned[: tokens // share]] == [share] * (tokens // share)
    assert torch.cat(owned).equal(x.transpose(0, 1))

    out = torch.full((RANKS, tokens + 1, WIDTH), 7, dtype=x.dtype, device=DEVICE)
    cases.in_phases(
        boxes, lambda b, at: op.from_owners(-owned[b.rank], out[b.rank, :-1], share, b, SWAP, at)
    )
    assert out[:, :-1].equal(-x) and (out[:, -1] == 7).all()

    expected = x[torch.arange(tokens) // share, torch.arange(tokens)]
    cases.in_phases(boxes, lambda b, at: op.gather(x[b.rank], share, b, SWAP, at))
    assert all(each.equal(expected) for each in x)
    assert all((box.inbox == EMPTY).all() for box in boxes)


def test_what_a_mailbox_cannot_hold_is_refused():
    (box, *_), (partials, residual, gain) = mailboxes(), terms(ROWS + 1)
    with pytest.raises(ValueError, match=f"takes 1 to {ROWS} rows, not {ROWS + 1}"):
        op.all_reduce_norm(partials[0], residual, gain, EPS, box, CONFIG)
    with pytest.raises(ValueError, match=f"a row must be {2 * HIDDEN} contiguous bytes"):
        op.to_owners(residual[:1, :64], 1, box, SWAP)
    with pytest.raises(ValueError, match=f"is not {RANKS} shares of 1 rows"):
        op.gather(residual.repeat(RANKS, 1), 1, box, SWAP)
    assert (box.inbox == EMPTY).all() and not box.generations.any()


def wait_for_a_missing_rank():
    """Prints whom rank 0 has named, and after how many seconds its wait ended."""
    boxes, (partials, residual, gain) = mailboxes(), terms(1)
    own = replace(boxes[0], watch=Watch.create(1.5, DEVICE))
    awaited = own.watch.awaited.numpy()
    reduced(boxes, partials, residual, gain)
    for box in (box for box in boxes if box.rank != 2):
        op.all_reduce_norm(partials[box.rank], residual, gain, EPS, box, CONFIG, Phases.SEND)
    started = time.monotonic()
    try:
        op.all_reduce_norm(partials[0], residual, gain, EPS, own, CONFIG, Phases.RECEIVE)[0].cpu()
    except Exception:
        print(awaited[0] - 1, time.monotonic() - started, flush=True)


def test_a_missing_rank_is_named_and_the_wait_ends():
    # In a process of its own, since a trap ends the CUDA context.
    script = f"import runpy; runpy.run_path({__file__!r})['wait_for_a_missing_rank']()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert result.stdout, result.stderr.decode()
    rank, seconds = result.stdout.split()
    assert int(rank) == 2 and float(seconds) >= 1.5


class Race:
    """Rounds of both exchanges, at changing sizes, and what each rank must get."""

    def __init__(self):
        self.sums, self.swaps = mailboxes(), mailboxes(WIDTH)
        self.inputs, weight = [], random_matrix(HIDDEN, 2048, DEVICE)
        for tokens, is_pushed in ((1, False), (3, ON_GPU), (2, False), (4, ON_GPU), (1, False)):
            case, produce = terms(tokens), None
            if is_pushed:
                rows = torch.randn(RANKS, tokens, 2048, device=DEVICE).bfloat16()
                produce = [partial(linear, each, weight, STAGED) for each in rows]
                case[0].copy_(torch.stack([each() for each in produce]))
            x = torch.randn(RANKS, 2 * tokens, WIDTH, device=DEVICE).bfloat16()
            self.inputs.append((case, produce, bits(*reduced(self.sums, *case)), x))

    def differs(self, rank, turn):
        (partials, *shared), produce, expected, x = self.inputs[turn % len(self.inputs)]
        own = produce[rank](self.sums[rank].outbox) if produce else partials[rank]
        found = op.all_reduce_norm(own, *shared, EPS, self.sums[rank], CONFIG)
        wrong = (bits(*found) != expected).any()
        share = -(-x.shape[1] // RANKS)
        rows = op.to_owners(x[rank], share, self.swaps[rank], SWAP)
        return wrong | (rows != x[:, op.owned(x.shape[1], share, rank)].transpose(0, 1)).any()


@pytest.mark.skipif(ON_GPU, reason="the GPU's ranks are streams")
def test_processes_race_through_shared_memory():
    race = Race()
    for boxes in (race.sums, race.swaps):
        addresses = [box.inbox.share_memory_().data_ptr() for box in boxes]
        boxes[:] = [
            box.create(box.rank, box.inbox, addresses, Watch.create(60, "cpu")) for box in boxes
        ]

    def run(rank):
        torch.set_num_threads(1)
        delays, was_late = random.Random(rank), False
        for turn in range(15):
            time.sleep(2 if (rank, turn) == (1, 5) else delays.choice([0, 0, 0.1]))
            assert not race.differs(rank, turn)
            was_late |= bool(race.sums[rank].watch.awaited)
        assert not was_late, "a wait that has ended is still shown to the host"

    ranks = [
        multiprocessing.get_context("fork").Process(target=run, args=(i,)) for i in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * RANKS


def race_on_streams(rounds):
    """Torch's kernels follow every wait, so no early launch takes an SM that another rank needs."""
    race, lap = Race(), 50
    # Loading a kernel waits for the GPU, and so would deadlock beside one that spins.
    alone = copy.copy(race)
    alone.sums, alone.swaps = ([cases.mirror(RANKS, ROWS, 2 * n, DEVICE)] for n in (HIDDEN, WIDTH))
    for turn in range(len(race.inputs)):
        alone.differs(0, turn).logical_or_(alone.differs(0, turn))
    torch.cuda._sleep(1)
    wrong = torch.zeros(RANKS, dtype=torch.bool, device=DEVICE)
    streams, graphs = [torch.cuda.Stream() for _ in range(RANKS)], []
    for rank, stream in enumerate(streams):
        graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph, stream=stream):
            for turn in range(lap):
                torch.cuda._sleep(random.choice([0, 0, 5_000, 50_000]))
                wrong[rank].logical_or_(race.differs(rank, turn))
    for _ in range(rounds // lap):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
    print("ranks that were wrong:", wrong.nonzero().flatten().tolist())


@gpu_only
def test_streams_race_for_100_000_rounds(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # read when CUDA starts
    script = f"import runpy; runpy.run_path({__file__!r})['race_on_streams'](100_000)"
    said = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300)
    assert said == "ranks that were wrong: []\n"
