"""GLM-5.2 NVFP4 on one Modal node. See docs/deploy.md.

modal run serve_modal.py::prepare                 # download and rehearse on a CPU, tune on one GPU
modal deploy --strategy recreate serve_modal.py   # the authenticated endpoint
modal run serve_modal.py::optimize                # or ::verify, or ::benchmark
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import modal

from glmpatch.cloud import jobs, resources, weights
from glmpatch.cloud.attempts import ATTEMPTS
from glmpatch.cloud.resources import CACHE, RUNS, WEIGHTS, commit
from glmpatch.cloud.settings import Settings, cost_notice
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import NODE_GPUS


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except GlmpatchError as error:
        raise SystemExit(f"glmpatch: {error}") from None


with _plain_errors():
    SETTINGS = Settings.read(os.environ)
if SETTINGS.left_home and modal.is_local():
    print(f"glmpatch: not passed on to Modal: {', '.join(SETTINGS.left_home)}", file=sys.stderr)
for note in SETTINGS.notes:
    print(f"glmpatch: {note}", file=sys.stderr)

APP = "glmpatch"
PORT = 8000
MINUTE = 60
PLAN_LIMIT_S = 15 * MINUTE
START_LIMIT_S = 40 * MINUTE
REHEARSAL_LIMIT_S = 30 * MINUTE
SERVER_SCALING: dict[str, Any] = {"max_containers": 1, "scaledown_window": 10 * MINUTE}

# A container reads the volumes as they were at its start, so none is used twice.
_ONCE: dict[str, Any] = {"max_containers": 1, "single_use_containers": True}
_NODE: dict[str, Any] = {"gpu": f"{SETTINGS.gpu}:{NODE_GPUS}", "cpu": 32, "memory": 256 * 1024}
# Modal stores `env` as a Secret.
_OFFLINE: dict[str, Any] = {
    "env": SETTINGS.environment | resources.GPU_ENVIRONMENT,
    "volumes": {
        WEIGHTS: resources.weights_volume.with_mount_options(read_only=True),
        CACHE: resources.cache_volume,
        RUNS: resources.runs_volume,
    },
}

app = modal.App(APP, image=resources.image())


def _model() -> Path:
    return weights.locate(Path(WEIGHTS), SETTINGS.hub_id)


def _run_job(job: jobs.Job, *, dry: bool) -> int:
    try:
        return jobs.run(
            job,
            project=resources.ROOT,
            runs=Path(RUNS),
            model=_model(),
            vllm_args=SETTINGS.vllm_args,
            limit_s=job.limit_s - 3 * MINUTE,  # Time to stop the server and keep the results.
            dry_for=SETTINGS.gpu if dry else None,
        )
    finally:
        commit(resources.runs_volume)
        commit(resources.cache_volume)


@app.function(
    volumes={WEIGHTS: resources.weights_volume},
    env={**SETTINGS.environment, "HF_XET_HIGH_PERFORMANCE": "1", "HF_TOKEN": os.getenv("HF_TOKEN")},
    cpu=8,
    memory=64 * 1024,
    timeout=360 * MINUTE,
    **_ONCE,
)
def download() -> None:
    """Fetch and audit the checkpoint, with no GPU. One that cannot be served is not fetched."""
    from glmpatch.cloud.checks import check_before_download

    weights.download(
        Path(WEIGHTS),
        SETTINGS.hub_id,
        partial(commit, resources.weights_volume),
        lambda folder: check_before_download(folder, SETTINGS.vllm_args, SETTINGS.gpu),
    )


@app.function(cpu=2, memory=8 * 1024, timeout=10 * MINUTE, **_OFFLINE, **_ONCE)
def check_job(job: jobs.Job) -> int:
    """Put the job's files on the volume, and find on a CPU whatever is wrong with its input."""
    return _run_job(jobs.stage(job, Path(RUNS)), dry=True)


@app.function(cpu=16, memory=64 * 1024, timeout=REHEARSAL_LIMIT_S, **_OFFLINE, **_ONCE)
def rehearse() -> None:
    """Compile on a CPU what the plan will try, with this image's toolchain."""
    from glmpatch.cloud.checks import check_image

    try:
        check_image(resources.ROOT, SETTINGS.gpu, REHEARSAL_LIMIT_S - 3 * MINUTE)
    finally:
        commit(resources.cache_volume)


@app.function(
    gpu=SETTINGS.gpu,
    cpu=8,
    memory=64 * 1024,
    timeout=PLAN_LIMIT_S,
    block_network=True,
    **_OFFLINE,
    **_ONCE,
)
def plan() -> None:
    """Make the kernel plan on one GPU, so that eight do not wait for it."""
    from glmpatch.cloud.node import make_plan

    resources.count_attempt()
    print(_PLAN_COST, flush=True)
    try:
        make_plan(_model(), SETTINGS.vllm_args)
    finally:
        commit(resources.cache_volume)


@app.function(timeout=jobs.LIMIT_S, block_network=True, **_NODE, **_OFFLINE, **_ONCE)
def run_job(job: jobs.Job) -> int:
    """Run a script on the node, against servers on its own loopback."""
    resources.count_attempt()
    print(_job_cost(job), flush=True)
    return _run_job(job, dry=False)


# Not `@modal.web_server`, which cuts requests off at 150 s.
@app.server(
    port=PORT,
    startup_timeout=START_LIMIT_S + 2 * MINUTE,
    exit_grace_period=2 * MINUTE,
    **SERVER_SCALING,
    **_NODE,
    **_OFFLINE,
)
class Server:
    """The OpenAI-compatible endpoint. Modal checks the caller's token before it wakes the node."""

    @modal.enter()
    def start(self) -> None:
        from glmpatch.cloud.node import Node, start_unless_it_keeps_failing

        print(_SERVER_COST, flush=True)
        self.node = Node(
            _model(), PORT, SETTINGS.vllm_args, os._exit, START_LIMIT_S, SETTINGS.lifetime_s
        )
        record = Path(CACHE, "failed-starts.v1", SETTINGS.deployment)
        start_unless_it_keeps_failing(self.node, record, partial(commit, resources.cache_volume))

    @modal.exit()
    def stop(self) -> None:
        self.node.stop()


def _job_cost(job: jobs.Job) -> str:
    return cost_notice("The job", NODE_GPUS, job.limit_s, ATTEMPTS)


_PLAN_COST = cost_notice("The plan", 1, PLAN_LIMIT_S, ATTEMPTS)
_SERVER_COST = cost_notice("Each server start", NODE_GPUS, max(SETTINGS.lifetime_s, START_LIMIT_S))


@app.local_entrypoint()
def prepare() -> None:
    """Download and audit the checkpoint, check the settings and the image, and make the plan."""
    print(_PLAN_COST)
    with _plain_errors():
        _prepare(jobs.Job("verify_serving.py", "prepare", [], {}))
    print(f"Ready for: modal deploy --strategy recreate serve_modal.py\n{_SERVER_COST}")


@app.local_entrypoint()
def warm(on: bool = True) -> None:
    """Keep the deployed node up, with or without requests. --no-on lets it sleep again."""
    # Not a setting of the Server: that would also wake a node for every `modal run` of this file.
    if on:
        print(cost_notice("Each day of a warm node", NODE_GPUS, 24 * 3600))
        print("It has no end. To end it: modal run serve_modal.py::warm --no-on")
    try:
        modal.Server.from_name(APP, "Server").autoscaler.update(min_containers=int(on))
    except modal.exception.NotFoundError:
        raise SystemExit(
            "glmpatch: first: modal deploy --strategy recreate serve_modal.py"
        ) from None


@app.local_entrypoint()
def verify(*words: str) -> None:
    """Run verify_serving.py on the node."""
    _on_the_node("verify_serving.py", words)


@app.local_entrypoint()
def benchmark(*words: str) -> None:
    """Run run_dev_bench.py on the node."""
    _on_the_node("run_dev_bench.py", words)


@app.local_entrypoint()
def optimize(*words: str) -> None:
    """Run optimize.py on the node."""
    _on_the_node("optimize.py", words)


def _prepare(job: jobs.Job) -> None:
    download.remote()
    if check_job.remote(job):
        raise GlmpatchError("the check failed, so no GPU was started.")
    rehearse.remote()
    plan.remote()


@_plain_errors()
def _on_the_node(script: str, words: Sequence[str]) -> None:
    job, home = jobs.describe(script, jobs.as_typed(words, sys.argv))
    print(_PLAN_COST, _job_cost(job), sep="\n")
    _prepare(job)
    print(f"If this is cut off, or files are missing: modal volume get glmpatch-runs {job.name}")
    try:
        code = run_job.with_options(timeout=job.limit_s).remote(replace(job, inputs={}))
    finally:
        paths = [entry.path for entry in resources.runs_volume.listdir(job.name)]
        jobs.save_files(home, ((path, resources.runs_volume.read_file(path)) for path in paths))
    if code:
        raise SystemExit(code)
