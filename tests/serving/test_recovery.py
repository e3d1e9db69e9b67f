"""A start that fails, on the toy server: what is dropped, said and remembered."""

import json
import os
import shutil
import signal
import socket
import time
from types import SimpleNamespace

import pytest

from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.cli import main
from glmpatch.errors import GlmpatchError
from glmpatch.host import gpus
from glmpatch.host.ports import free_port
from glmpatch.serving import preflight
from glmpatch.serving.budget import Budget
from glmpatch.serving.process import ServerStartError
from glmpatch.serving.recovery import Recovery
from glmpatch.serving.watch import Failure, Watch
from support.configuring import resolved
from support.launching import write_model
from support.processes import eventually

IMPATIENT = {
    "serving.watch._IN_A_PATCH_S": 2.5,
    "serving.watch._ELSEWHERE_S": 2.5,
    "serving.watch._PER_FURTHER_RANK_S": 0,
}


def applied(node):
    patches = node.receipts()[-1]["patches"]
    return [name for name, entry in patches.items() if entry["state"] == "applied"]


def outcome(toy, *args, **variables):
    """The patches of the server that came up, and what it dropped."""
    with toy.launcher(*args, **variables) as launcher:
        node = toy.node(launcher)
        assert node, toy.log.read_text()
    return applied(node), [(each.patch, each.kind, each.remembered) for each in node.dropped()]


def records(toy):
    return list(toy.folder.glob("cache/glmpatch/failures/*"))


def test_the_patch_at_fault_is_dropped_named_and_remembered(toy, capsys):
    key, fault = "harbour-4f9a1c77", {"TOY_DOUBLE_FAULT": "raise"}
    with toy.launcher(VLLM_API_KEY=key, **fault) as launcher:
        node = toy.node(launcher)
        assert (main(["status"]), main(["ready"])) == (1, 0)
        text = capsys.readouterr().out
        main(["status", "--json"])
    (server,) = json.loads(capsys.readouterr().out)["servers"]
    (dropped,) = server["dropped"]
    assert (applied(node), server["fallback"], dropped["patch"]) == (["add"], None, "double")
    assert "RuntimeError: planted" in dropped["cause"] and "capturing its" in dropped["cause"]
    assert f"DROPPED double: {dropped['cause']}" in text
    assert list(server["phases"])[:4] == ["checks", "tuning", "failed tries", "imports"]
    log, (record,) = toy.log.read_text(), records(toy)
    assert f"ready on port {node.port}; DROPPED double (raised); " in log and str(record) in log
    assert key not in log + text + record.read_text()

    assert outcome(toy, **fault) == (["add"], [("double", "raised", True)])
    assert "DROPPED double, as in an earlier start: RuntimeError" in toy.log.read_text()
    assert toy.tries() == 3
    with toy.server() as strict:
        assert (applied(strict), strict.dropped) == (["add", "double"], [])
    record.unlink()
    assert outcome(toy) == (["add", "double"], [])


@pytest.mark.parametrize(
    ("fault", "patch", "kind"),
    [
        ({"TOY_ADD_FAULT": "segfault"}, "add", "crashed"),
        ({"TOY_ADD_FAULT": "oom", "TOY_LINGER_S": 100}, "add", "out of memory"),
        ({"TOY_ADD_FAULT": "sleep"}, "add", "hung"),
        ({"TOY_ADD_FAULT": "spin"}, "add", "hung"),
        ({"TOY_PATCHED_FAULT": "idle"}, "add", "receipts"),
        ({"TOY_PATCHED_FAULT": "silent"}, None, "receipts"),
        ({"TOY_PATCHED_FAULT": "crash"}, None, "crashed"),
        ({"TOY_PATCHED_FAULT": "oom@profiling"}, None, "out of memory"),
        ({"TOY_PATCHED_FAULT": "spin"}, None, "hung"),
    ],
)
def test_each_kind_of_failure_ends_in_a_server(toy, fault, patch, kind):
    toy.set(IMPATIENT | {"serving.watch._LAST_WORDS_S": 0.3})
    assert outcome(toy, **fault) == (["double"] if patch else [], [(patch, kind, False)])
    assert toy.tries() == 2 and records(toy)
    assert patch or f"FELL BACK TO stock vLLM: no patch is at work ({kind})" in toy.log.read_text()


def test_a_second_failure_gives_stock_and_the_next_start_drops_only_what_failed(toy):
    faults = {"TOY_ADD_FAULT": "raise", "TOY_DOUBLE_FAULT": "raise"}
    dropped = [(name, "raised", False) for name in ("add", "double", None)]
    assert outcome(toy, **faults) == ([], dropped)
    assert outcome(toy, **faults)[1] == [("add", "raised", True), ("double", "raised", True)]
    assert toy.tries() == 4


def test_with_time_for_one_more_try_that_is_stock(toy):
    found = outcome(toy, TOY_ADD_FAULT="raise", GLMPATCH_START_S=400)
    assert (found, toy.tries()) == (([], [("add", "raised", False), (None, "raised", False)]), 2)


def test_the_last_resort_needs_no_receipts(toy):
    with toy.launcher(TOY_FAULT="silent") as launcher:
        assert "left no receipt" in toy.node(launcher).fallback() and main(["ready"]) == 0


def test_a_stalled_load_is_tried_again_but_not_held_against_the_patches(toy):
    toy.set(IMPATIENT)
    assert outcome(toy, TOY_PATCHED_FAULT="sleep@loading") == ([], [(None, "hung", False)])
    assert not records(toy)


@pytest.mark.parametrize("fault", [{"TOY_ADD_FAULT": "compile"}, {"TOY_FAULT": "read@loading"}])
def test_a_slow_and_silent_start_is_left_alone(toy, fault):
    toy.set(IMPATIENT)
    assert outcome(toy, **fault) == (["add", "double"], [])


@pytest.mark.parametrize(("ranks", "limit_s"), [(1, 40), (8, 110)])
def test_a_patch_may_be_silent_for_longer_where_ranks_share_the_cores(monkeypatch, ranks, limit_s):
    monkeypatch.setattr("glmpatch.serving.watch._SAMPLE_S", 1000)
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    watch = Watch(lambda _: None, ranks)
    watch.take({"pid": os.getpid(), "open": [["moe", "checking itself", 0]]})
    monkeypatch.setattr(time, "monotonic", lambda: limit_s - 1)
    assert not watch.failure(os.getpid(), look_for_hangs=True)
    monkeypatch.setattr(time, "monotonic", lambda: limit_s + 1)
    assert watch.failure(os.getpid(), look_for_hangs=True).patches == ("moe",)


@pytest.mark.parametrize(
    ("fault", "code"),
    [("usage", 2), ("raise@setting_up", 3), ("damaged@loading", 3), ("stop", 128 + signal.SIGHUP)],
)
def test_a_failure_that_stock_would_have_is_not_retried(toy, fault, code):
    with toy.launcher(TOY_FAULT=fault) as launcher:
        assert (launcher.returncode, toy.tries()) == (code, 1)


def test_a_failure_that_stock_turns_out_to_have_is_not_remembered(toy):
    with toy.launcher(TOY_FAULT="oom") as launcher:
        assert (launcher.returncode, toy.tries(), records(toy)) == (3, 2, [])


def test_a_signal_to_stop_ends_a_start_for_good(toy):
    with toy.launcher(TOY_ADD_FAULT="sleep", wait=False) as launcher:
        eventually(lambda: len(toy.pids()) == 2)
        launcher.terminate()
        assert (launcher.wait(), toy.tries()) == (128 + signal.SIGTERM, 1)


@pytest.mark.parametrize(
    ("args", "variables"),
    [
        ("", {"GLMPATCH_FALLBACK": 0}),
        ("", {"GLMPATCH_REQUIRE": "add"}),
        ("--nnodes 2 --node-rank 1 --headless", {}),
    ],
)
def test_a_strict_start_fails_with_the_cause(toy, args, variables):
    with toy.launcher(*args.split(), TOY_DOUBLE_FAULT="raise", **variables) as launcher:
        assert (launcher.returncode, toy.tries()) == (3, 1)
    assert "did not come up: RuntimeError: planted" in toy.log.read_text()


def test_a_patch_that_fails_its_check_is_named_and_costs_no_second_try(toy):
    assert outcome(toy, TOY_ADD_FAULT="check")[1] == [("add", "check", False)]
    log = toy.log.read_text()
    assert "DROPPED add: its replay differs" in log and "DROPPED add (check); stock vLLM" in log
    assert (toy.tries(), records(toy)) == (1, [])
    with pytest.raises(ServerStartError, match="failed its"), toy.server(TOY_ADD_FAULT="check"):
        pass
    with toy.launcher(TOY_ADD_FAULT="check", GLMPATCH_REQUIRE="add") as launcher:
        assert launcher.returncode == 1


@pytest.mark.parametrize("log", ["full", "closed"])
def test_a_start_recovers_with_no_log_cache_or_temporary_folder(toy, log):
    reader, pipe = os.pipe()
    os.close(reader)
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), "/dev/null/nowhere")
    shutil.rmtree(os.environ["TMPDIR"])
    with (
        open("/dev/full", "wb") as full,
        open(pipe, "wb") as closed,
        toy.launcher(
            output=full if log == "full" else closed, TOY_ADD_FAULT="raise", **nowhere
        ) as launcher,
    ):
        assert applied(toy.node(launcher)) == ["double"] and main(["ready"]) == 0
    assert launcher.returncode == 40 + signal.SIGTERM


@pytest.fixture
def failed(tmp_path, monkeypatch):
    """Gives the recovery of a start, after another of the same model has dropped step_graph."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = write_model(tmp_path / "model")

    def recovery(words="", gpu="b200", model=model, **variables):
        return Recovery(resolved(model, words, [gpus.ASSUMABLE[gpu]] * 8, **variables))

    (first := recovery()).drop(Failure("hung", "?", ("step_graph",)), has_time_for_two=True)
    first.remember()
    return recovery


def test_a_record_holds_for_the_same_start_only(failed, tmp_path, monkeypatch):
    same = failed("--port 81 --host 127.0.0.1 --api-key other --served-model-name x")
    assert "step_graph" not in same.config().patches and "moe" in same.config().patches
    assert not failed("--max-num-seqs 8").dropped
    assert not failed(gpu="b300").dropped
    assert not failed(GLMPATCH_DISABLE="moe").dropped
    assert not failed(NCCL_P2P_DISABLE="1").dropped
    assert not failed(model=write_model(tmp_path / "other")).dropped
    for name in ("installed_vllm_version", "_code_hash"):
        with monkeypatch.context() as changed:
            changed.setattr(f"glmpatch.serving.recovery.{name}", lambda *_: "newer")
            assert not failed().dropped


@pytest.mark.parametrize("content", ["{half", '{"format": "glmpatch-failures/2"}'])
def test_a_record_that_cannot_be_read_only_costs_a_try(failed, tmp_path, content):
    (record,) = tmp_path.glob("cache/glmpatch/failures/*")
    record.write_text(content)
    assert not failed().dropped


def test_the_other_patches_never_serve_without_their_check(failed):
    (recovery := failed()).drop(Failure("hung", "?", ("start_check",)), has_time_for_two=True)
    assert not recovery.config().patches


@pytest.mark.parametrize("unequal", [False, True])
def test_the_last_resort_still_reads_the_scales_right(failed, tmp_path, unequal):
    write_checkpoint(tmp_path / "tiny", "tiny", unequal_scales=unequal)
    recovery = failed("-tp 1", model=tmp_path / "tiny")
    recovery.drop(Failure("crashed", "?"), has_time_for_two=True)
    assert recovery.config().patches == (("gate_up_scales",) if unequal else ())


@pytest.mark.parametrize(
    ("loaded", "compiled", "now", "gives_up"),
    [
        (5, 0, 30, False),
        (5, 0, 36, True),
        (5, 36, 36, False),  # Stock would compile too.
        (25, 0, 44, False),  # Stock would be too late as well.
        (None, 0, 50, False),
    ],
)
def test_a_try_that_drags_on_gives_way_only_if_stock_can_be_in_time(
    monkeypatch, loaded, compiled, now, gives_up
):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    budget = Budget(45 * 60)
    monkeypatch.setattr(time, "monotonic", lambda: 60 * now)
    watch = SimpleNamespace(began=0, loaded_at=loaded and 60 * loaded, helped_at=60 * compiled)
    assert budget.must_give_up(watch) == gives_up


@pytest.mark.parametrize(("share", "spared"), [(0.92, 0), (0.1, 1)])
def test_the_next_try_waits_for_the_gpus_and_needs_the_port(monkeypatch, share, spared):
    before = gpus.ASSUMABLE["b200"]._replace(free_bytes=2**37)
    answers = [[before], [before._replace(free_bytes=2**36)], [before._replace(free_bytes=0)]]
    monkeypatch.setattr(gpus, "visible_gpus", answers.pop)
    monkeypatch.setattr(preflight, "_POLL_S", 0)
    with (
        socket.create_server(address := ("127.0.0.1", free_port())),
        pytest.raises(GlmpatchError, match="in use"),
    ):
        preflight.wait_until_free(address, [before], share)
    assert len(answers) == spared
