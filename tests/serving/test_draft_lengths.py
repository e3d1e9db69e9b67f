"""Where the launcher lets `draft_length` choose among longer drafts, and where 3 stay."""

import json

import pytest

from glmpatch.checkpoint import configs, generated
from glmpatch.host.gpus import ASSUMABLE
from glmpatch.patching.features import DRAFT_TABLE, default_draft_length
from support.configuring import resolved

B200, H200 = ASSUMABLE["b200"], ASSUMABLE["h200"]


@pytest.fixture
def model(tmp_path):
    generated.write_folder(tmp_path, configs.model_config("rank"))
    return tmp_path


def drafts_of(model, words, gpu=B200):
    config = resolved(model, ["-tp", "1", *words], [gpu])
    return config.args.speculative_config, config.notes[len(config.stock().notes) :]


@pytest.mark.parametrize("words", [[], ["--enable-mtp"], ["-sc.moe_backend=triton"]])
def test_without_a_count_there_is_room_for_seven_and_vllm_alone_would_draft_three(model, words):
    settings, notes = drafts_of(model, words)
    assert (settings["num_speculative_tokens"], notes) == (7, ())
    assert (
        [length for *_, length in settings[DRAFT_TABLE]]
        == [default_draft_length(settings[DRAFT_TABLE])]
        == [3]
    )


@pytest.mark.parametrize(
    ("words", "count"),
    [
        (["--spec-tokens", "3"], 3),
        (["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 5})], 5),
        (["--speculative-config.num_speculative_tokens=2"], 2),
        (["--no-enable-mtp"], None),
        (["--max-num-seqs", "1"], 3),
        (["--no-async-scheduling"], 3),
    ],
)
def test_a_users_count_stays_and_so_does_ours_where_the_patch_declines(model, words, count):
    settings, notes = drafts_of(model, words)
    assert (settings.get("num_speculative_tokens"), DRAFT_TABLE in settings, notes) == (
        count,
        False,
        (),
    )


@pytest.mark.parametrize(
    ("words", "gpu", "cause"),
    [
        ("--enforce-eager", B200, "--enforce-eager"),
        ("--speculative-config.draft_sample_method=probabilistic", B200, "draft_sample_method"),
        ("--gpu-memory-utilization 0.42 --max-model-len 64k", B200, "tokens of KV cache"),
        ("--max-model-len 500k", H200, "tokens of KV cache"),
    ],
)
def test_three_stay_and_a_note_names_the_cause(model, words, gpu, cause):
    settings, (note,) = drafts_of(model, words.split(), gpu)
    assert (settings["num_speculative_tokens"], DRAFT_TABLE in settings) == (3, False)
    assert note.startswith("MTP keeps to 3 drafts: ") and cause in note


@pytest.mark.parametrize(
    ("variables", "count"),
    [({}, 7), ({"GLMPATCH": "off"}, 3), ({"GLMPATCH_DISABLE": "draft_length"}, 3)],
)
def test_the_launcher_raises_the_count_only_with_the_patch(model, variables, count):
    words = ["-tp", "1", "--max-num-seqs", "8", "--max-model-len", "8k"]
    assert resolved(model, words, **variables).args.draft_tokens == count
