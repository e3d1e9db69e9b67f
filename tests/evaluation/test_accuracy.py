"""glmpatch accuracy with the real lm-eval, on a local task and test servers that think."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import yaml
from lm_eval.tasks import TaskManager
from scipy import stats

from glmpatch import cli
from glmpatch.evaluation.accuracy import harness, paired
from support import stand_in_launcher
from support.launching import write_model
from support.openai_server import serving

THOUGHTS = "Question: is it #### 999?"  # It holds the task's stop word, and a wrong answer.
TASK = {
    "task": "doubles",
    "dataset_path": "json",
    "test_split": "test",
    "fewshot_split": "test",
    "num_fewshot": 2,
    "output_type": "generate_until",
    "doc_to_text": "Question: twice {{n}}",
    "doc_to_target": "{{2 * n}}.",
    "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 5},
    "metric_list": [{"metric": "exact_match", "ignore_punctuation": True}],
    "filter_list": [
        {
            "name": "last",
            "filter": [
                {"function": "regex", "regex_pattern": r"#### (\d+)", "group_select": -1},
                {"function": "take_first"},
            ],
        }
    ],
}


def doubling(wrong=(), endless=(), parser=True):
    """The options of a server that answers the task."""

    def reply(body):
        n = int(body["messages"][-1]["content"].split()[-1])
        if n in endless or body.get("stop") or body["max_tokens"] < 100:
            return {"reasoning": f"#### {2 * n}", "content": None}
        answer = f"#### {2 * n + (n in wrong)}\n{THOUGHTS}"
        if parser:
            return {"reasoning": THOUGHTS, "content": answer}
        return {"content": f"{THOUGHTS}</think>{answer}"}

    return {"reply": reply}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "n.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(20)))
    return {"data_files": {"test": str(folder / "n.jsonl")}, "cache_dir": str(folder)}


@pytest.fixture
def accuracy(tmp_path, monkeypatch, data):
    def run(*words, **changes):
        Path("task.yaml").write_text(yaml.safe_dump(TASK | {"dataset_kwargs": data} | changes))
        return cli.main(["accuracy", "--task", "task.yaml", "--out", "out", *words])

    monkeypatch.chdir(tmp_path)
    write_model(Path("m"))
    return run


def result():
    return json.loads(Path("out/accuracy.json").read_text())


def test_it_launches_both_sides_and_pairs_their_answers(accuracy, monkeypatch, capsys):
    sides = {"stock": doubling(wrong={0, 1}), "patched": doubling(wrong={1, 2, 3}, endless={4})}
    launches = stand_in_launcher.install(monkeypatch, **sides)
    launches.options_for = lambda args, env: {"api_key": "hush-hush"}
    assert accuracy("--model", "m", "--", "--api-key", "hush-hush") == 0
    assert [side for side, _ in launches.started] == ["stock", "patched"]
    (row,) = result()["scores"]
    assert (row["questions"], row["higher"], row["lower"]) == (20, 1, 3)
    assert (row["baseline"], row["candidate"], row["difference"]) == (0.9, 0.8, -0.1)
    assert [(side["cut_off"], side["empty"]) for side in result()["sides"].values()] == [
        (0, 0),
        (1, 1),
    ]
    printed = capsys.readouterr().out
    assert "doubles exact_match,last, on 20 questions: baseline 90.00%, candidate 80.00%" in printed
    assert "-10.00 points (95% interval -32.43 to +14.25)" in printed
    assert "no clear difference" in printed
    assert "kernels: moe" in result()["sides"]["candidate"]["patches"]
    assert not [path for path in Path("out").iterdir() if "hush" in path.read_text()]
    assert Path("out/candidate.samples.json").stat().st_mode & 0o077 == 0

    assert accuracy("--model", "m") == 1
    assert "give another --out" in capsys.readouterr().err
    assert cli.main(["report", "out"]) == 0
    report = Path("glmpatch-report.json").read_text()
    assert "exact_match" in report and "twice" not in report


def test_running_servers_get_the_same_chats_and_each_its_own_key(accuracy, capsys):
    with (
        serving(api_key="hush-one", **doubling(parser=False)) as stock,
        serving(api_key="hush-two", **doubling(wrong=range(9))) as ours,
    ):
        words = ["--url", ours.url, "--baseline", stock.url, "--baseline-api-key", "hush-one"]
        assert accuracy(*words, "--api-key", "hush-wrong") == 1
        refused = capsys.readouterr().err
        assert "HTTP 401" in refused and "hush" not in refused
        assert {path for path, _ in stock.requests} == {"/v1/models"}
        metrics = [*TASK["metric_list"], {"metric": "bleu"}]
        assert accuracy(*words, "--api-key=hush-two", "--limit=10", metric_list=metrics) == 0
    first, second = (
        sorted((body for _, body in each.requests if body), key=str) for each in (stock, ours)
    )
    assert first == second and len(first) == 10
    assert {(len(body["messages"]), body["temperature"]) for body in first} == {(5, 0)}
    (row,) = result()["scores"]
    assert (row["baseline"], row["candidate"]) == (1, 0.1)
    printed = capsys.readouterr().out
    assert "a clear difference" in printed and "left out: doubles bleu,last" in printed
    assert not [path for path in Path("out").iterdir() if "hush" in path.read_text()]


def test_a_group_also_gets_a_score_over_all_its_questions(accuracy, monkeypatch, data):
    stand_in_launcher.install(monkeypatch, stock=doubling(), patched=doubling(wrong={0}))
    tasks = [TASK | {"dataset_kwargs": data, "task": name} for name in ("one", "two")]
    Path("group.yaml").write_text(yaml.safe_dump({"group": "both", "task": tasks}))
    listed = TaskManager(include_path=Path.cwd(), include_defaults=False)
    monkeypatch.setattr(harness, "TaskManager", lambda include_defaults: listed)
    assert accuracy("--model", "m", "--task", "both") == 0
    assert [(row["questions"], row["lower"]) for row in result()["scores"]] == [
        (20, 1),
        (20, 1),
        (40, 2),
    ]


def test_a_failed_request_is_no_wrong_answer(accuracy, monkeypatch, capsys):
    broken = doubling() | {"stream_status": 500}
    launches = stand_in_launcher.install(monkeypatch, stock=doubling(), patched=broken)
    assert accuracy("--model", "m") == 1
    assert "HTTP 500" in capsys.readouterr().err
    assert not (Path("out/accuracy.json").exists() or launches.running)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]}, "generate_until"),
        ({"gen_prefix": "It is"}, "begins the answer"),
        ({"unsafe_code": True}, "unsafe"),
        ({"metric_list": [{"metric": "bleu"}]}, "none of its metrics"),
        ({"doc_to_text": "{{absent}}"}, "absent"),
        ({"dataset_kwargs": {"data_files": "absent.jsonl"}}, "absent.jsonl"),
    ],
)
def test_a_task_that_cannot_run_costs_no_start(accuracy, monkeypatch, capsys, changes, cause):
    launches = stand_in_launcher.install(monkeypatch)
    assert accuracy("--model", "m", **changes) == 1
    assert cause in capsys.readouterr().err.partition("The task task.yaml cannot be run.")[2]
    assert not launches.started


def test_it_says_what_is_missing(accuracy, monkeypatch, capsys):
    with serving() as server:
        assert accuracy("--url", server.url) == 1
    assert "give --baseline URL" in capsys.readouterr().err
    monkeypatch.setenv("GLMPATCH", "off")
    assert accuracy("--model", "m") == 1
    assert "GLMPATCH=off" in capsys.readouterr().err
    monkeypatch.delitem(sys.modules, "glmpatch.evaluation.accuracy.harness")
    monkeypatch.setitem(sys.modules, "lm_eval.evaluator", None)
    assert accuracy("--model", "m") == 1
    assert "pip install '.[accuracy]'" in capsys.readouterr().err


@pytest.mark.parametrize(("questions", "gains", "losses"), [(30, 0.0, 0.05), (200, 0.005, 0.02)])
def test_the_interval_holds_the_true_difference_when_few_answers_differ(questions, gains, losses):
    outcomes = stats.multinomial(questions, [gains, losses, 1 - gains - losses])
    covered = 0
    for up, down in itertools.product(range(7), range(14)):
        same = questions - up - down
        row = paired.compare([0] * up + [1] * (down + same), [1] * up + [0] * down + [1] * same)
        covered += outcomes.pmf([up, down, same]) * (row.low <= gains - losses <= row.high)
    assert covered >= paired.CONFIDENCE
