import json
import subprocess
import sys
from pathlib import Path

import pytest

from glmpatch.ops import OPS
from glmpatch.plan.store import read_plan
from glmpatch.serving.planning import plan_for_command
from glmpatch.serving.process import running_server
from glmpatch.tuning import startup
from support import toy_server
from support.configuring import resolved
from support.glm_widths import GLM_WIDTHS
from support.launching import write_model

TP8 = ["--tensor-parallel-size", "8", "--kv-cache-dtype", "fp8"]


def ensure_plan(model, words):
    return plan_for_command(resolved(model, words))


@pytest.fixture
def model(tmp_path, bench, monkeypatch):
    monkeypatch.setenv("GLMPATCH_DISABLE", ",".join(set(OPS) - {"moe", "sparse_mla"}))
    (tmp_path / "config.json").write_text(json.dumps(GLM_WIDTHS), encoding="utf-8")
    return tmp_path


def test_the_first_start_tunes_and_the_second_imports_no_torch(bench, model):
    plan = ensure_plan(model, TP8)
    assert [entry.config_for(1) for entry in read_plan(plan)] == [{"us": 50}, {"us": 60}]
    script = (
        "import sys, glmpatch.serving.planning as t, support.planted_trials as planted;"
        "planted.install();"
        "from support.configuring import resolved;"
        "print(t.plan_for_command(resolved(sys.argv[1], sys.argv[2:])));"
        "assert not {'torch', 'vllm', 'triton'} & set(sys.modules)"
    )
    again = subprocess.check_output([sys.executable, "-c", script, model, *TP8], text=True)
    assert again.strip() == str(plan)
    assert len(bench.calls("boot")) == 1


@pytest.mark.parametrize(("fault", "tries"), [("wrong", 1), (None, 1), ("raise", 3), ("crash", 3)])
def test_starts_survive_a_bad_kernel_and_soon_stop_trying_it(bench, model, capsys, fault, tries):
    bench.plant(moe=[{"us": 200, "fault": fault, "only": 1}], sparse_mla=[{"us": 60}])
    tuned = []
    for _ in range(5):
        before = len(bench.calls("boot"))
        moe, attention = read_plan(ensure_plan(model, TP8))
        tuned.append(len(bench.calls("boot")) > before)
        assert all(row.config is None and row.reason for row in moe.rows)
        assert attention.config_for(1) == {"us": 60}
    assert tuned == [True] * tries + [False] * (5 - tries)
    assert ("a start tries no more" in capsys.readouterr().err) == (tries > 1)


def test_a_start_finds_the_kernel_once_its_failure_has_passed(bench, model):
    bench.plant(moe=[{"us": 50, "fault": "raise"}], sparse_mla=[{"us": 60}])
    ensure_plan(model, TP8)
    bench.plant(moe=[{"us": 50}])
    assert read_plan(ensure_plan(model, TP8))[0].config_for(1) == {"us": 50}


def test_a_retry_that_hangs_is_cut_short_and_counted(bench, model, monkeypatch):
    bench.plant(moe=[{"us": 50, "fault": "raise"}], sparse_mla=[{"us": 60}])
    ensure_plan(model, TP8)
    bench.plant(boot="hang")
    monkeypatch.setattr(startup, "RETRY_LIMIT_S", 0.2)
    for attempts in (2, 3, 3):
        moe, attention = read_plan(ensure_plan(model, TP8))
        assert (moe.attempts, attention.config_for(1)) == (attempts, {"us": 60})


def test_the_launcher_starts_all_ranks_on_one_plan_that_keeps_bad_kernels_out(bench, tmp_path):
    two_ranks = GLM_WIDTHS | {"num_attention_heads": 16, "moe_intermediate_size": 512}
    model = write_model(tmp_path / "model", **two_ranks)
    bad = {
        "moe": ({"us": 50, "fault": "wrong"}, "was wrong"),
        "sparse_mla": ({"us": 200}, "0.500x stock's speed"),
        "indexer": ({"us": 50, "fault": "crash"}, "crashed"),
        "projections": ({"us": 50, "fault": "hang"}, "hung"),
    }
    bench.plant(o_proj=[{"us": 50}], **{op: [config] for op, (config, _) in bad.items()})
    variables = toy_server.install(tmp_path / "toy")
    with running_server(str(model), args=["-tp", "2"], env=variables, timeout_s=120) as server:
        _engine, *ranks = server.receipts()
    first, second = (rank["patches"]["add"]["notes"]["plan"] for rank in ranks)
    assert first == second
    rows = {entry.key.op: entry.rows for entry in read_plan(Path(first))}
    assert all(row.config == {"us": 50} for row in rows["o_proj"])
    for op, (_, reason) in bad.items():
        assert all(row.config is None and reason in row.reason for row in rows[op]), rows[op]


@pytest.mark.parametrize(
    ("gpu", "argv", "cause"),
    [
        ("Planted GPU, 9.0", TP8, "did not start"),
        ("Old GPU, 8.0", TP8, "Old GPU is 8.0"),
        ("", TP8, "needs a GPU"),
        ("Planted GPU, 9.0", ["-tp", "7"], "does not split 7 ways"),
    ],
)
def test_a_failure_is_reported_and_not_raised(bench, model, capsys, gpu, argv, cause):
    bench.gpu(gpu)
    bench.plant(boot="crash")
    assert ensure_plan(model, argv) is None
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "words", "cache_format"),
    [
        ("9.0", "-tp 8 -tp=8 --trust-remote-code -cc.mode=0 -asc 2", "fp8_ds_mla"),
        ("10.0", "--tensor_parallel_size=8", "fp8"),
        ("10.0", "-tp 8 --kv_cache_dtype fp8_ds_mla", "fp8_ds_mla"),
        ("9.0", "-tp 8 --attention-backend FLASHINFER_MLA_SPARSE_SM90", "fp8"),
        ("9.0", "-tp 8 -ac.backend=flashinfer_mla_sparse_sm90", "fp8"),
        ("10.0", '-tp 8 --attention-config {"backend":"FLASHMLA_SPARSE"}', "fp8_ds_mla"),
    ],
)
def test_the_case_follows_the_arguments(bench, model, capability, words, cache_format):
    bench.gpu(f"Planted GPU, {capability}")
    ensure_plan(model, words)
    assert [call[1:3] for call in bench.calls("boot")] == [[8, cache_format]]


def test_ops_that_will_not_run_are_not_tuned(bench, model, monkeypatch):
    ensure_plan(model, ["-tp", "8", "--kv-cache-dtype", "bfloat16"])
    monkeypatch.setenv("GLMPATCH_DISABLE", ",".join(set(OPS) - {"moe"}))
    ensure_plan(model, ["-tp", "4"])
    bench.gpu("Planted B200, 10.0")
    ensure_plan(model, ["-tp", "8", "--moe-backend", "flashinfer_cutlass"])
    assert [call[-1] for call in bench.calls("boot")] == [["moe"]]


def test_another_backend_for_stock_is_tuned_against_and_the_default_by_name_is_not(bench, model):
    for words in ("", "--moe-backend humming", "--kernel-config.moe_backend marlin"):
        ensure_plan(model, [*TP8, *words.split()])
    expected = [[None, ["moe", "sparse_mla"]], [{"moe": "marlin"}, ["moe"]]]
    assert [call[-2:] for call in bench.calls("boot")] == expected
    backends = [entry.key.backend for entry in read_plan(bench.plan)]
    assert backends == ["humming", "flashmla_sparse", "marlin"]


def test_a_shipped_entry_is_used_and_a_stale_one_is_named_and_remade(bench, model, capsys):
    ensure_plan(model, TP8)
    document = json.loads(bench.plan.read_text())
    document["entries"][1]["key"]["libraries"]["triton"] = "0.1"
    bench.plan.unlink()
    bench.shipped.mkdir()
    (bench.shipped / "planted.json").write_text(json.dumps(document))
    assert len(read_plan(ensure_plan(model, TP8))) == 2
    assert "planted.json is stale: triton was 0.1" in capsys.readouterr().err
    assert [entry.key.op for entry in read_plan(bench.plan)] == ["sparse_mla"]


def test_a_damaged_plan_is_named_kept_and_remade(bench, model, capsys):
    bench.plan.parent.mkdir(parents=True)
    bench.plan.write_text("{half")
    ensure_plan(model, TP8)
    assert f"{bench.plan} is damaged" in capsys.readouterr().err
    assert len(read_plan(bench.plan)) == 2
    assert [path.read_text() for path in bench.plan.parent.glob("*.damaged-*")] == ["{half"]
