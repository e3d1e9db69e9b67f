import ast
import contextlib
import importlib.util
import json
import os
import re
import shutil
from importlib import metadata
from pathlib import Path

import pytest

from glmpatch.checkpoint import configs
from glmpatch.checkpoint.presets import pinned_revision
from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.cli import main
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import BLACKWELL, HOPPER, Gpu, visible_gpus
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.doctor import check_config
from glmpatch.serving.doctor.flashinfer import check_flashinfer
from glmpatch.serving.doctor.machine import check_libraries
from glmpatch.serving.memory import check_fit, plan_memory
from support.checkpoints import EXPERT, edit_tensor, set_config
from support.configuring import resolved, value

GIB = 2**30
H100 = Gpu("H100", 9, int(79.2 * GIB))
B200 = Gpu("B200", 10, int(178.3 * GIB))
MTP = '--speculative-config={"method":"mtp","num_speculative_tokens":3}'
SHORT = "--max-model-len 8K"


def rank_memory(gpu, words):
    args = ServeArgs.parse(f"-tp 1 --no-enable-mtp --no-max-model-len {words}".split())
    return plan_memory(configs.model_config("rank"), gpu, args)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("tiny"), "tiny")
    return folder


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "a model")


@pytest.fixture
def binaries(tmp_path, monkeypatch):
    """Makes FlashInfer's wheels appear, each in the version given or else in the right one."""

    def install(**versions):
        for name, version in versions.items():
            version = version or metadata.version("flashinfer-python")
            (info := tmp_path / f"site/flashinfer_{name}-{version}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: flashinfer_{name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")

    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    monkeypatch.delenv("FLASHINFER_CUBIN_DIR", raising=False)
    return install


@pytest.fixture
def launch(folder, monkeypatch, binaries):
    binaries(cubin=None, jit_cache=None)

    def check(gpu, words=SHORT):
        config = resolved(folder, f"-tp 1 --no-enable-mtp {words}", [gpu] * 8 if gpu else [])
        check_config(config)

    return check


def test_the_arithmetic_meets_vllms_figures_for_rank_on_an_h100():
    memory = rank_memory(H100, "--max-model-len 140000 --max-num-seqs 128")
    assert memory.weights / GIB == pytest.approx(54.7, rel=0.01)
    assert memory.cache_tokens(140_000) == pytest.approx(214_000, rel=0.05)


@pytest.mark.parametrize(
    ("gpu", "words", "expected"),
    [
        (H100, "", 53_940),
        (H100, MTP, 53_940 + 788),
        (H100, "--attention-backend FLASHINFER_MLA_SPARSE_SM90", 47_700),
        (B200, "", 47_700),
        (B200, "--kv-cache-dtype bfloat16", 92_628),
    ],
)
def test_bytes_per_token(gpu, words, expected):
    assert rank_memory(gpu, words).token_bytes == expected


def test_a_million_tokens_fit_a_b200_and_an_h100_is_told_what_does():
    assert check_fit(rank_memory(B200, f"--max-model-len 1m {MTP}")) is None
    finding = check_fit(rank_memory(H100, f"--max-model-len 1m {MTP}"))
    assert finding.is_error
    largest = int(re.search(r"--max-model-len (\d+)", finding.message)[1])
    assert check_fit(rank_memory(H100, f"--max-model-len {largest} {MTP}")) is None
    # Just beyond it the verdict rests on an estimate, which must not block a start.
    assert not check_fit(rank_memory(H100, f"--max-model-len {largest + 1000} {MTP}")).is_error
    assert check_fit(rank_memory(H100, f"--max-model-len auto {MTP}")) is None


def test_a_fixed_cache_is_checked_exactly_and_ignores_the_share(launch):
    shared = "-tp 8 --nnodes 8 --gpu-memory-utilization 0.001 --kv-cache-memory-bytes 500000000"
    launch(H100, f"{shared} --max-model-len 97k")
    with pytest.raises(GlmpatchError, match=r"--max-model-len 97\d\d\d\."):
        launch(H100, f"{shared} --max-model-len 98k")


@pytest.mark.parametrize(
    ("gpu", "words", "warning"),
    [
        (H100._replace(free_bytes=GIB), SHORT, "Only 1.0 GiB are free"),
        (H100, "--decode-context-parallel-size 8", "not checked"),
        (H100, "--kv-cache-dtype nvfp4_ds_mla", "not checked"),
        (H100._replace(name="A100", generation=8), SHORT, "neither Hopper nor Blackwell"),
        (None, SHORT, "no GPU"),
        (H100, f"{SHORT} --kv-offloading-size 100000", "100000 GiB, and /dev/shm has"),
    ],
)
def test_a_doubt_is_a_warning(launch, capsys, gpu, words, warning):
    launch(gpu, words)
    assert warning in capsys.readouterr().err


def test_an_old_driver_and_an_odd_split_are_errors(launch):
    with pytest.raises(GlmpatchError, match=r"driver runs CUDA 11\.8"):
        launch(H100._replace(driver=11080))
    with pytest.raises(GlmpatchError, match="3 does not divide 8 heads"):
        launch(H100, f"{SHORT} -tp 3")


def test_a_fault_blocks_only_a_server_that_would_meet_it(launch, folder, monkeypatch):
    edit_tensor(folder, f"{EXPERT}.up_proj.input_scale", lambda _: None)
    edit_tensor(folder, "model.layers.7.hnorm.weight", lambda _: None)
    launch(H100)
    with pytest.raises(GlmpatchError, match="input_scale"):
        launch(B200)
    with pytest.raises(GlmpatchError, match="hnorm"):
        launch(H100, f"{SHORT} {MTP}")
    launch(B200, f"{SHORT} --load-format dummy")
    monkeypatch.setenv("GLMPATCH_DOCTOR", "off")
    launch(B200)


def test_another_model_is_left_to_vllm(launch, folder, capsys):
    set_config(folder, model_type="llama")
    launch(H100)
    assert "warning: " + str(folder) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "matters"),
    [
        ("-ac.sparse_mla_force_mqa=true", None),
        ('-ac={"backend":"FLASHMLA_SPARSE","indexer_kv_dtype":"auto"}', None),
        ('--hf-overrides={"index_topk":1024,"rope_theta":1,"num_hidden_layers":7}', None),
        ("-ac.indexer_kv_dtype=mxfp4", "indexer_kv_dtype"),
        ("--hf-overrides.num_hidden_layers=4", "num_hidden_layers"),
        ("--hf-overrides.kv_lora_rank=null", "kv_lora_rank"),
        ('--hf-overrides={"quantization_config":{}}', "quantization_config"),
    ],
)
def test_checks_are_skipped_only_for_keys_that_matter(launch, folder, capsys, words, matters):
    edit_tensor(folder, f"{EXPERT}.up_proj.weight", lambda _: None)
    softened = matters and "hf-overrides" in words
    with contextlib.nullcontext() if softened else pytest.raises(GlmpatchError, match="up_proj"):
        launch(H100, f"{SHORT} {words}")
    assert (f"because of {matters}" if matters else "memory: ") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"indexer_types": None, "index_topk_pattern": "FSFSSSF"}, "other tensors"),
        ({"indexer_types": None, "index_topk_freq": 2}, "other tensors"),
        ({"indexer_types": ["full"] * 7}, "other tensors"),
        ({"num_hidden_layers": 4}, "other tensors"),
        ({"n_routed_experts": None}, "other tensors"),
        ({"index_topk_freq": 2}, "index_topk_freq in --hf-overrides has no effect"),
        ({"index_topk_pattern": "FSFSSSF"}, "no effect beside indexer_types"),
        ({"num_nextn_predict_layers": 0}, "use --no-enable-mtp"),
        ({"indexer_types": None, "index_topk_pattern": "FFFSSSF"}, None),
        ({"use_index_cache": True, "index_topk_freq": 4}, None),
    ],
)
def test_an_override_loads_and_takes_effect_or_is_refused(launch, overrides, message):
    words = f"{SHORT} --hf-overrides {json.dumps(overrides, separators=(',', ':'))}"
    with pytest.raises(GlmpatchError, match=message) if message else contextlib.nullcontext():
        launch(H100, words)
    if message == "other tensors":
        launch(H100, f"{words} --load-format dummy")


def test_a_missing_certificate_is_found_before_the_load(launch):
    with pytest.raises(GlmpatchError, match=r"absent\.pem cannot be read"):
        launch(H100, f"{SHORT} --ssl-certfile absent.pem")


def test_another_commit_than_the_pin_is_served_if_its_audit_passes(folder, tmp_path, monkeypatch):
    hub_id, commit = "nvidia/GLM-5.2-NVFP4", "ab" * 20
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshots = tmp_path / "models--nvidia--GLM-5.2-NVFP4/snapshots"
    cached = shutil.copytree(folder, snapshots / commit)
    config = resolved(hub_id, SHORT)
    assert (config.argv()[2], value(config, "--revision")) == (hub_id, commit)
    assert f"cached at commit {commit}, and not at the tested" in config.notes[0]
    check_config(config)
    assert resolved(hub_id, f"{SHORT} --revision v2").model.folder is None

    set_config(cached, model_type="llama")
    with pytest.raises(GlmpatchError, match="model_type 'llama'"):
        check_config(resolved(hub_id, SHORT))
    pinned = shutil.copytree(folder, snapshots / pinned_revision(hub_id))
    assert resolved(hub_id, SHORT).model.folder == pinned


def test_stale_flashinfer_binaries_are_named(binaries):
    binaries(python="0.7.6", cubin="0.6.0", jit_cache="0.7.6+cu130")
    (finding,) = check_flashinfer(BLACKWELL)
    assert "(flashinfer-cubin)" in finding.message
    assert any("found 0.7.6." in finding.message for finding in check_libraries())


def test_blackwell_offline_needs_the_binaries_or_a_cache_that_holds_them(
    binaries, tmp_path, monkeypatch
):
    def verdicts(generation=BLACKWELL):
        return [finding.is_error for finding in check_flashinfer(generation)]

    binaries(cubin="0.1", jit_cache=None)
    assert (verdicts(), verdicts(HOPPER)) == ([True], [False])

    source = Path(importlib.util.find_spec("flashinfer").origin).with_name("artifacts.py")
    (paths,) = (
        n for n in ast.parse(source.read_text()).body if getattr(n, "name", "") == "ArtifactPath"
    )
    pins = {n.target.id: n.value for n in paths.body if isinstance(n, ast.AnnAssign)}
    cache = tmp_path / ".cache/flashinfer/cubins"
    folders = [cache / pins[name].value for name in ("TRTLLM_GEN_FMHA", "TRTLLM_GEN_BMM")]
    for each in (*folders, cache / "another release"):
        each.mkdir(parents=True)
        (each / "checksums.txt").write_text("00 a.cubin\n11 b.cubin\n")
    (cache / "another release/a.cubin").write_text("code")
    assert verdicts() == [True]
    for name, expected in (("a.cubin", [False]), ("b.cubin", [])):
        for each in folders:
            (each / name).write_text("code")
        assert verdicts() == expected

    monkeypatch.setenv("FLASHINFER_CUBIN_DIR", str(tmp_path / "empty"))
    assert verdicts() == [True]


def test_the_command_checks_for_another_machine(tmp_path, capsys):
    write_checkpoint(tmp_path, "rank")
    doctor = ["doctor", "--no-compile"]
    assert main([*doctor, "--assume", "b200", str(tmp_path), "-tp", "1", "-ep"]) == 0
    out = capsys.readouterr().out
    assert "will stay stock: --enable-expert-parallel" in out
    tokens = int(re.search(r"of KV cache \((2,[\d,]+)", out)[1].replace(",", ""))
    assert f"about {tokens // 32_000} of 32,000 tokens, {tokens // 128_000} of 128,000" in out
    on_h100 = [*doctor, str(tmp_path), "--assume", "H100", "--", "-tp", "1"]
    assert main([*on_h100, "--conversation", "1m"]) == 0
    assert re.search(
        r"(?s)default --max-model-len 1000000 becomes.* 0 of 1,000,000", capsys.readouterr().out
    )
    assert main([*on_h100, "--max-model-len", "1m"]) == 1
    assert "The largest that fits is --max-model-len" in capsys.readouterr().out


@pytest.mark.parametrize("command", [["doctor", "--assume", "b200"], ["rehearse", "--sample", "1"]])
def test_a_kernel_that_cannot_be_compiled_fails_the_command(command, tmp_path, monkeypatch, capsys):
    (tmp_path / "vllm.py").write_text(
        "import os; raise ImportError('offline: ' + os.environ['HF_HUB_OFFLINE'])"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("PATH", os.environ["PATH"])
    for name in ("HF_HUB_OFFLINE", "MODEL_PATH"):
        monkeypatch.delenv(name, raising=False)
    # The child's hook would refuse that vLLM before it ran.
    monkeypatch.setenv("GLMPATCH", "off" if command[0] == "rehearse" else "on")
    assert main(command) == 1
    out = capsys.readouterr().out
    assert "sm_100:" in out
    assert ("offline: 1" if command[0] == "rehearse" else "the rehearsal ended") in out


@pytest.mark.gpu
def test_the_probe_agrees_with_torch():
    import torch

    gpu, expected = visible_gpus()[0], torch.cuda.get_device_properties(0)
    assert gpu[:3] == (expected.name, expected.major, expected.total_memory)
