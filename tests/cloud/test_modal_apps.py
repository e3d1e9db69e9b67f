"""Both Modal apps, built and run with no account and no network."""

import importlib.util
import inspect
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from glmpatch.checkpoint import configs, generated
from glmpatch.checkpoint.findings import Finding
from glmpatch.checkpoint.presets import pinned_revision
from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.cloud import checks, jobs, kernel_job, weights
from glmpatch.cloud.node import Node, make_plan, start_unless_it_keeps_failing
from glmpatch.cloud.settings import PRESETS, Settings
from glmpatch.errors import GlmpatchError
from glmpatch.serving.process import free_port
from glmpatch.serving.settings_file import SettingsFile
from support import served_by_launcher
from support.processes import is_alive

modal = pytest.importorskip("modal")
pytestmark = pytest.mark.filterwarnings("ignore:.*executing locally")

ROOT = Path(__file__).parents[2]
SHA = "ab" * 20


def load(path):
    spec = importlib.util.spec_from_file_location(f"app_{Path(path).stem}", ROOT / path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder, "tiny")
    return folder


@pytest.fixture
def hub(tiny, monkeypatch):
    """Stands for the hub: every repository holds `tiny`, and arguments must fit the real call.

    `revisions` has an entry for each time that weights were fetched.
    """
    import huggingface_hub

    state = SimpleNamespace(sha=SHA, revisions=[], config={}, after=lambda folder: None)
    signature = inspect.signature(huggingface_hub.snapshot_download)

    def snapshot_download(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        folder, only = Path(given["local_dir"]), given.get("allow_patterns")
        folder.mkdir(exist_ok=True)
        for path in tiny.iterdir():
            if only is None or path.name in only:
                shutil.copy(path, folder)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | state.config))
        if only is None:
            state.revisions.append(given["revision"])
            state.after(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda hub_id: state)
    return state


@pytest.fixture
def pids(tmp_path, monkeypatch):
    """The launcher starts a test server in place of vLLM. Afterwards none may be left."""
    for name, value in served_by_launcher.install(tmp_path / "stand-in").items():
        monkeypatch.setenv(name, value)
    folder = tmp_path / "stand-in" / "pids"
    yield folder
    assert not [pid.name for pid in folder.iterdir() if is_alive(int(pid.name))]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """serve_modal.py, with local folders as its volumes and each remote call run in place."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLMPATCH_MODAL_ARGS", "--tensor-parallel-size 1")
    module = load("serve_modal.py")
    for name in ("WEIGHTS", "CACHE", "RUNS"):
        monkeypatch.setattr(module, name, str(tmp_path / name))
    module.called = []

    def remote(name, function, *args):
        module.called.append(name)
        return function.local(*args)

    for name in ("download", "check_job", "rehearse", "plan", "run_job"):
        in_place = SimpleNamespace(remote=partial(remote, name, getattr(module, name)))
        in_place.with_options = lambda timeout, same=in_place: same
        monkeypatch.setattr(module, name, in_place)
    # This machine has no prebuilt binaries, and a real rehearsal takes minutes.
    module.rehearsal = SimpleNamespace(code=0, findings=[])
    monkeypatch.setattr(checks, "check_flashinfer", lambda _: module.rehearsal.findings)
    monkeypatch.setattr(
        checks,
        "run_child",
        lambda argv, *_: vars(module.rehearsal).update(argv=argv) or module.rehearsal.code,
    )
    runs = tmp_path / "RUNS"
    volume = SimpleNamespace(
        listdir=lambda name: [SimpleNamespace(path=f"{name}/{n}") for n in os.listdir(runs / name)],
        read_file=lambda path: [(runs / path).read_bytes()],
    )
    monkeypatch.setattr(module.resources, "runs_volume", volume)
    monkeypatch.setattr("glmpatch.serving.planning.plan_for_command", lambda *_: tmp_path / "plan")
    return module


def test_both_apps_authenticate_and_bound_their_cost():
    serve, kernels = load("serve_modal.py"), load("bench/kernels.py")
    server = serve.Server.info()
    assert not server.unauthenticated
    assert server.startup_timeout > serve.START_LIMIT_S
    assert server.volumes[serve.WEIGHTS].read_only
    assert serve.SERVER_SCALING["max_containers"] == 1
    assert not any(each.info().gpus for each in (serve.download, serve.check_job, serve.rehearse))
    assert not any(each.info().max_retries for each in (serve.plan, serve.run_job, kernels.measure))
    assert serve.run_job.info().block_network
    notice = serve._job_cost(jobs.Job("", "", [], {}))
    assert "$100.00" in notice and "2 attempts in all: at most $200.00" in notice


def test_what_the_image_ships_exists():
    from glmpatch.cloud import resources

    assert all((ROOT / name).exists() for name in resources.SHIPPED)


def test_both_apps_load_with_no_network_and_nothing_of_vllm(tmp_path):
    script = f"""
import runpy, sys
def offline(event, args):
    assert event not in ("socket.connect", "socket.getaddrinfo"), args
sys.addaudithook(offline)
runpy.run_path({str(ROOT / "bench/kernels.py")!r}, run_name="kernels")
app = runpy.run_path({str(ROOT / "serve_modal.py")!r}, run_name="serve_modal")
assert not {{"vllm", "torch", "transformers", "requests", "pydantic", "psutil"}} & set(sys.modules)
print(app["Server"].info().gpus)
"""
    environment = {"HOME": str(tmp_path), "GLMPATCH_MODAL_GPU": "b200+"}
    done = subprocess.run(
        [sys.executable, "-I", "-c", script],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "[('B200+', 8)]", done.stderr


def test_a_container_reads_the_operators_settings_again():
    ours = Settings.read(
        {"GLMPATCH_MODAL_MODEL": "mapika", "GLMPATCH_MODAL_ARGS": "--a '{\"b\": 1}'"}
    )
    assert (ours.hub_id, ours.vllm_args) == ("Mapika/GLM-5.2-NVFP4", ["--a", '{"b": 1}'])
    assert Settings.read(ours.environment) == ours
    assert Settings.read({}).hub_id == "lukealonso/GLM-5.2-NVFP4"


def test_settings_reach_the_node_and_keys_and_local_paths_do_not():
    passed = dict.fromkeys(
        ["GLMPATCH_ITL_MS", "GLMPATCH_REQUIRE", "VLLM_REPLICATE_EMBED", "VLLM_SP_MIN_TOKENS"], "1"
    )
    home = ["GLMPATCH_PLAN", "VLLM_API_KEY", "VLLM_CACHE_ROOT", "VLLM_HOST_IP", "VLLM_PORT"]
    ours = Settings.read(passed | dict.fromkeys([*home, "HF_TOKEN", "AWS_SECRET"], "private"))
    assert ours.environment.items() >= passed.items() and ours.left_home == home
    assert "private" not in ours.environment.values()


@pytest.mark.parametrize("shell", ["on", "off"])
def test_the_file_of_optimize_is_taken_as_the_launcher_takes_it(tmp_path, shell):
    arguments = ["--spec-tokens", "5", "--compilation-config", '{"mode": 0}']
    stored = {"GLMPATCH": "on", "GLMPATCH_DISABLE": "indexer", "GLMPATCH_ENABLE": ""}
    SettingsFile(arguments=arguments, environment=stored).save(tmp_path / "settings.json")
    typed = {"GLMPATCH": shell, "GLMPATCH_ENABLE": "short_first", "GLMPATCH_MODAL_ARGS": "--seed=1"}
    ours = Settings.read(typed | {"GLMPATCH_MODAL_SETTINGS": str(tmp_path)})
    assert ours.vllm_args == [*arguments, "--seed=1"]
    assert ours.environment.items() >= (stored | {"GLMPATCH": shell}).items()
    (tmp_path / "settings.json").unlink()  # A container does not have it.
    again = Settings.read(ours.environment)
    assert (again.vllm_args, again.deployment) == (ours.vllm_args, ours.deployment)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"environment": {"GLMPATCH_MODAL_HOURS": "99"}}, "HOURS"),
        ({"arguments": ["--port"]}, "port"),
        ({"environment": {"GLMPATCH_DISABLE": "Indexer"}}, "no such patch"),
    ],
)
def test_a_bad_settings_file_is_refused_at_home(tmp_path, content, message):
    SettingsFile(**content).save(path := tmp_path / "theirs.json")
    with pytest.raises(GlmpatchError, match=message):
        Settings.read({"GLMPATCH_MODAL_SETTINGS": str(path)})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GPU", "B2000"),
        ("GPU", "B200:9"),
        ("MODEL", "../x"),
        ("HOURS", "nan"),
        ("ARGS", "'"),
        ("ARGS", "--port=1"),
        ("ARGS", "--api-k x"),
    ],
)
def test_a_bad_setting_is_refused(name, value):
    with pytest.raises(GlmpatchError, match=name):
        Settings.read({f"GLMPATCH_MODAL_{name}": value})


def test_the_first_check_sees_the_drafts_that_the_node_starts(tmp_path, monkeypatch):
    generated.write_folder(tmp_path, configs.model_config("rank"))
    seen = []
    monkeypatch.setattr(checks, "check_config", lambda config, **_: seen.append(config))
    checks.check_before_download(tmp_path, ["-tp", "1"], "B200")
    assert [config.args.draft_tokens for config in seen] == [7]


def test_a_pinned_checkpoint_is_fetched_once(hub, tmp_path):
    folder = weights.download(tmp_path, PRESETS["nvidia"], list)
    assert weights.download(tmp_path, PRESETS["nvidia"], list) == folder
    assert hub.revisions == [pinned_revision(PRESETS["nvidia"])] == [folder.name]


def test_an_unpinned_download_resumes_at_its_first_revision_and_must_pass_the_audit(hub, tmp_path):
    def cut_off(folder):
        raise OSError("connection reset")

    lorbus = PRESETS["lorbus"]
    for hub.after, message in [
        (cut_off, "a rerun resumes"),
        (lambda folder: next(folder.glob("*.safetensors")).write_bytes(b""), "not fit to serve"),
    ]:
        with pytest.raises(GlmpatchError, match=message):
            weights.download(tmp_path, lorbus, list)
        with pytest.raises(GlmpatchError, match="prepare"):
            weights.locate(tmp_path, lorbus)
        hub.sha = "cd" * 20
    hub.after = lambda folder: None
    assert weights.download(tmp_path, lorbus, list) == weights.locate(tmp_path, lorbus)
    assert hub.revisions == [SHA] * 3


def test_a_job_runs_on_the_node_and_its_report_comes_home(serve, hub, pids, capsys):
    Path("my prompts.txt").write_text("my own words", encoding="utf-16")
    serve.verify("--exact", "--prompts", "my prompts.txt", "--out", "home")
    assert serve.called == ["download", "check_job", "rehearse", "plan", "run_job"]
    assert json.loads(Path("home/verify.json").read_text())["passed"]
    assert "own prompt 1" in Path("home/reference.json").read_text()
    assert len(list(pids.iterdir())) == 2
    assert "at most 120 minutes on 8 GPUs" in capsys.readouterr().out


@pytest.mark.parametrize("words", [["--no-such-option"], ["--url", "x"], ["--prompts", "missing"]])
def test_bad_input_starts_no_gpu(serve, hub, words):
    with pytest.raises(SystemExit):
        serve.optimize(*words)
    assert not {"plan", "run_job"} & set(serve.called)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--kv-cache-memory-bytes=1M", "--max-model-len=9000"], "The largest that fits is"),
        (["-tp", "16"], "needs 16 GPUs and has 8"),
        (["--max-num-seqs", "many"], "takes a number"),
    ],
)
@pytest.mark.parametrize("downloaded", [False, True])
def test_a_server_that_could_not_start_gets_no_gpu(serve, hub, capfd, words, message, downloaded):
    if downloaded:
        serve.download.remote()
    serve.SETTINGS.vllm_args.extend(words)
    with pytest.raises(SystemExit) as refusal:
        serve.prepare()
    assert message in f"{refusal.value}{capfd.readouterr().err}"
    assert "plan" not in serve.called and len(hub.revisions) == downloaded


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "NVFP4"),
        ({"model_type": "llama"}, "model_type"),
        ({"n_routed_experts": 32}, "the index lacks"),
    ],
)
def test_no_weights_are_fetched_for_a_config_that_rules_them_out(hub, tmp_path, change, message):
    hub.config = change
    with pytest.raises(GlmpatchError, match=message):
        weights.download(tmp_path, "someone/model", list)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"code": 1}, "compiles for sm_100"), ({"findings": [Finding(True, "no cubins")]}, "cubins")],
)
def test_an_image_that_lacks_kernels_gets_no_gpu(serve, fault, message):
    vars(serve.rehearsal).update(fault)
    serve.download.remote = serve.check_job.remote = lambda *_: 0
    with pytest.raises(SystemExit, match=message):
        serve.prepare()
    assert serve.called == ["rehearse"]


def test_a_plan_is_demanded_only_where_an_op_can_run(tmp_path, monkeypatch):
    monkeypatch.setattr("glmpatch.serving.planning.plan_for_command", lambda *_: None)
    generated.write_folder(rank := tmp_path / "rank", configs.model_config("rank"))
    with pytest.raises(GlmpatchError, match="No plan"):
        make_plan(rank, ["-tp", "1"])
    make_plan(rank, ["-tp", "1", "--enable-lora"])
    monkeypatch.setenv("GLMPATCH_REQUIRE", "moe")
    with pytest.raises(GlmpatchError, match="enable-lora"):
        make_plan(rank, ["-tp", "1", "--enable-lora"])


def test_the_rehearsal_is_for_the_nodes_chip(serve):
    checks.check_image(ROOT, "H100!", 60)
    assert serve.rehearsal.argv[1:] == ["-m", "glmpatch", "rehearse", "--arch=90"]


def test_a_commit_that_fails_loses_neither_a_server_nor_results(tmp_path, monkeypatch, capsys):
    def busy():
        raise RuntimeError("there are open files preventing the operation")

    kernels, volume = load("bench/kernels.py"), SimpleNamespace(commit=busy)
    monkeypatch.setattr(modal, "is_local", lambda: False)
    monkeypatch.setattr(kernels.resources, "cache_volume", volume)
    monkeypatch.setattr(kernel_job, "run", lambda *_, **__: "results")
    assert kernels.measure.local([], False) == "results"
    for _ in range(3):
        commit = partial(kernels.resources.commit, volume)
        start_unless_it_keeps_failing(SimpleNamespace(start=list), tmp_path / "record", commit)
    assert "open files" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "starts"), [(OSError("disk"), 2), (SystemExit(), 2), (KeyboardInterrupt(), 4)]
)
def test_any_failed_start_counts_but_not_one_that_modal_stops(tmp_path, ending, starts):
    made = []

    def start():
        made.append(1)
        raise ending

    for _ in range(4):
        with pytest.raises((type(ending), GlmpatchError)):
            start_unless_it_keeps_failing(SimpleNamespace(start=start), tmp_path / "record", list)
    assert len(made) == starts


def test_a_preempted_function_gets_one_more_attempt(serve, tmp_path, monkeypatch):
    kernels, call = load("bench/kernels.py"), SimpleNamespace(id="")
    monkeypatch.setattr(serve.resources, "CACHE", str(tmp_path))
    monkeypatch.setattr(modal, "current_function_call_id", lambda: call.id)
    monkeypatch.setattr(kernel_job, "run", lambda *_, **__: None)
    monkeypatch.setattr(serve, "_run_job", lambda *_, **__: 0)
    monkeypatch.setattr(serve, "_model", Path)
    monkeypatch.setattr("glmpatch.cloud.node.make_plan", lambda *_: None)
    for call.id, function in [
        ("fc-1", serve.plan.remote),
        ("fc-2", partial(serve.run_job.remote, jobs.Job("", "", [], {}))),
        ("fc-3", partial(kernels.measure.local, [], False)),
    ]:
        function()
        function()
        with pytest.raises(GlmpatchError, match="preempted"):
            function()


@pytest.mark.parametrize("typed", ["-- --max-num-seqs 8", "--repeats 3 -- --port=1", "--sweep --"])
def test_arguments_for_vllm_are_noticed_behind_modals_command_line(serve, monkeypatch, typed):
    from modal.cli.run import _get_click_command_for_local_entrypoint

    command = _get_click_command_for_local_entrypoint(serve.app, serve.benchmark)
    words = command.make_context("benchmark", typed.split()).args
    assert "--" not in words
    monkeypatch.setattr(sys, "argv", ["modal", "run", "serve_modal.py::benchmark", *typed.split()])
    with pytest.raises(SystemExit, match=r"glmpatch: -- does not apply.*GLMPATCH_MODAL_ARGS"):
        serve.benchmark(*words)


@pytest.mark.parametrize(
    ("option", "name"), [("--baseline", "results.json"), ("--reference", "reference.json")]
)
def test_an_earlier_runs_folder_stands_for_its_file(tmp_path, option, name):
    words = [option, str(tmp_path), "--out", str(tmp_path / "new")]
    with pytest.raises(GlmpatchError, match=name):
        jobs.describe("run_dev_bench.py", words)
    (tmp_path / name).write_bytes(b"{}")
    job, _ = jobs.describe("run_dev_bench.py", words)
    assert job.inputs == {job.words[0].removeprefix(f"{option}="): b"{}"}


@pytest.mark.parametrize(
    ("budget", "words", "minutes"),
    [
        ([], ["--minutes=240"], 250),
        (["--dollars=50", "--price-per-hour=25"], ["--dollars=50", "--price-per-hour=25"], 130),
        (["--minutes", "300"], ["--minutes", "300"], 310),
        (["--dollars=50"], ["--dollars=50"], 70),
    ],
)
def test_the_budget_of_optimize_sets_the_functions_limit(tmp_path, budget, words, minutes):
    job, _ = jobs.describe("optimize.py", [*budget, "--out", str(tmp_path)])
    assert (job.words, job.limit_s) == (words, 60 * minutes)


def test_keeping_a_node_warm_prints_its_cost(serve, monkeypatch, capsys):
    asked, signature = [], inspect.signature(serve.Server.autoscaler.update)
    autoscaler = SimpleNamespace(
        update=lambda **new: asked.append(signature.bind(None, **new).kwargs)
    )
    deployed = {("glmpatch", "Server"): SimpleNamespace(autoscaler=autoscaler)}
    monkeypatch.setattr(modal.Server, "from_name", lambda *names: deployed[names])
    serve.warm()
    assert "$1,200.00" in capsys.readouterr().out
    serve.warm(on=False)
    assert asked == [{"min_containers": 1}, {"min_containers": 0}]


def test_the_same_out_names_the_same_folder_on_the_volume(tmp_path):
    first, again, other = (
        jobs.describe("s.py", ["--out", str(tmp_path / n)])[0].name for n in ("a/x", "a/x", "b/x")
    )
    assert first == again != other


def test_the_server_answers_and_stops(serve, hub, pids, monkeypatch):
    from glmpatch.evaluation.client import Client

    monkeypatch.setattr(serve, "PORT", free_port())
    serve.SETTINGS.vllm_args.append("--host=127.0.0.1")
    serve.prepare()
    container = serve.Server._get_user_cls()()
    container.start()
    try:
        assert Client(f"http://127.0.0.1:{serve.PORT}").model == "glm"
    finally:
        container.stop()


def node(model, end, **limits):
    limits = {"start_limit_s": 60, "lifetime_s": 60, "probe_every_s": 0.3} | limits
    return Node(model, free_port(), ["--tensor-parallel-size=1", "--host=127.0.0.1"], end, **limits)


@pytest.mark.parametrize(
    ("accident", "limits", "code", "reason"),
    [
        (signal.SIGKILL, {}, 1, "exit code 137"),
        (signal.SIGUSR1, {"stall_limit_s": 2}, 1, "no token was generated"),
        (signal.SIGCONT, {"lifetime_s": 1}, 0, "its time is up"),
    ],
    ids=["dies", "hangs with its port open", "outlives its limit"],
)
def test_the_container_ends_when_the_server(tiny, pids, capfd, accident, limits, code, reason):
    ended = queue.Queue()
    running = node(tiny, ended.put, **limits)
    running.start()
    try:
        psutil.Process(int(next(pids.iterdir()).name)).send_signal(accident)
        assert ended.get(timeout=60) == code
    finally:
        running.stop()
    assert reason in capfd.readouterr().err


def test_a_start_that_fails_ends_at_once_and_is_not_tried_for_ever(
    tiny, pids, tmp_path, monkeypatch
):
    monkeypatch.setenv("STAND_IN_EXIT", "3")
    for message in ("exit code 3", "exit code 3", "Not starting after 2 failed starts"):
        with pytest.raises(GlmpatchError, match=message):
            start_unless_it_keeps_failing(node(tiny, print), tmp_path / "a" / "record", list)
    assert len(list(pids.iterdir())) == 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_script_leaves_no_server_behind(tiny, pids, tmp_path, stop):
    words = ["--model", tiny, "--out", tmp_path / "out", "--", "--tensor-parallel-size=1"]
    with subprocess.Popen(
        [sys.executable, ROOT / "verify_serving.py", *words], stdout=subprocess.PIPE, text=True
    ) as script:
        assert any(line.startswith("Checking") for line in script.stdout)
        script.send_signal(stop)
        script.communicate(timeout=60)
    assert script.returncode == 128 + stop


def test_cases_choose_the_benchmarks_that_run():
    def parts(*cases):
        found = kernel_job.commands(cases, Path(), tests=False)
        return {name: [word for word in words if word in cases] for name, words in found.items()}

    assert parts() == {"layers": [], "step": [], "serve": [], "host": []}
    assert parts("moe/*") == {"layers": ["moe/*"]}
    assert parts("ranks/*") == {"ranks": ["ranks/*"]}
    assert parts("node/*") == {"node": ["node/*"]}
    assert parts("serve/c*", "host/decode") == {"serve": ["serve/c*"], "host": ["host/decode"]}
    assert parts("step/b1", "*") == {name: ["*"] for name in parts()} | {"step": ["step/b1", "*"]}


@pytest.mark.parametrize(("node", "gpu"), [(False, "H200"), (True, "H200:8")])
def test_kernel_results_come_home_even_if_another_part_fails(tmp_path, monkeypatch, node, gpu):
    project = tmp_path / "project"
    (project / "bench").mkdir(parents=True)
    (project / "bench/__init__.py").touch()
    (project / "bench/step.py").write_text("raise SystemExit(5)")
    (project / "bench/layers.py").write_text(
        "import sys\nprint('[{\"case\": \"moe/t1\"}]', file=open(sys.argv[-1] + '/b200.json', 'w'))"
    )
    kernels, asked = load("bench/kernels.py"), {}
    local = SimpleNamespace(remote=kernels.measure.local)
    options = SimpleNamespace(with_options=lambda **options: asked.update(options) or local)
    monkeypatch.setattr(kernels, "measure", options)
    monkeypatch.setattr(kernels.resources, "ROOT", project)
    with pytest.raises(SystemExit, match=r"failed: step \(exit code 5\)"):
        kernels.main(
            gpu="h200", cases="moe/*,step/*", tests=False, out=str(tmp_path / "home"), node=node
        )
    assert asked == {"gpu": gpu}
    assert json.loads((tmp_path / "home/b200.json").read_text()) == [
        {"case": "moe/t1", "commit": "unknown"}
    ]
