"""glmpatch optimize on real servers, from the search to the served winner and the report.

Seven `mini-rank` servers of about 14 GiB start in turn. GLMPATCH_TEST_INSTALLED may name a folder
that `pip install --target` has filled; then that copy runs, and the checkout is off the path.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from glmpatch.evaluation.benchmark.results import HEADLINE, Results
from glmpatch.host.process_group import process_group
from glmpatch.serving.process import free_port
from support import gpu_serving
from support.gpu_serving import say
from support.launching import python_path

pytestmark = pytest.mark.gpu

GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 4, 8],
    "prefill_cudagraph_capture_token_sizes": [160, 640],
}
ARGS = [
    "--tensor-parallel-size=1",
    "--max-model-len=16384",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=4096",
    "--gpu-memory-utilization=0.1",
    "--kv-cache-memory-bytes=600000000",
    f"--compilation-config={json.dumps(GRAPHS)}",
    '--kernel-config={"enable_flashinfer_autotune": false}',
    '--speculative-config={"method": "mtp", "moe_backend": "triton", "num_speculative_tokens": 3}',
]


def test_from_the_search_to_a_served_winner(tmp_path_factory):
    model = gpu_serving.checkpoint(tmp_path_factory, "mini-rank")
    out = gpu_serving.output_folder(tmp_path_factory, "optimize").absolute()
    # The search starts without this patch, so that it has something to find.
    env = os.environ | {"GLMPATCH_DISABLE": "draft_graph"}
    program = [sys.executable, "-P", "-m", "glmpatch"]
    if installed := os.environ.get("GLMPATCH_TEST_INSTALLED"):
        program, env["PYTHONPATH"] = [f"{installed}/bin/glmpatch"], python_path(installed)

    def glmpatch(*words, **options):
        say(f"glmpatch {words[0]}")
        return subprocess.run([*program, *map(str, words)], cwd=out, env=env, **options)

    search = ["--search", "draft_graph=on,off", "--minutes", 30, "--out", "best"]
    load = ["--quick", "--repeats", 12, "--workloads", "single", "c4"]
    glmpatch("optimize", "--model", model, *search, *load, "--", *ARGS, check=True)
    results = Results.load(out / "best")
    (winner,) = results.comparisons()
    assert len(results.search) == 2
    assert results.sides[winner].patches.at_work
    ratio = results.comparisons()[winner].geometric_mean[HEADLINE]
    assert ratio.method == "bracketed"
    chosen = results.sides[winner if ratio.verdict == "better" else results.sides[winner].baseline]

    port = str(free_port())
    serve = [
        "serve",
        str(model),
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--settings",
        f"{out}/best",
    ]
    (out / "mine.jsonl").write_text('{"prompt": "Why is the sea salty?"}\n')
    with (
        (out / "served.log").open("wb") as log,
        process_group([*program, *serve], env, grace_s=60, output=log),
    ):
        glmpatch("ready", "--port", port, "--wait", 600, check=True)
        chats = ["--workloads", "agent", "--prompts", "mine.jsonl", "--quick", "--repeats", 1]
        bench = glmpatch("bench", "--no-server", "--port", port, *chats, "--out", "served")
        status = glmpatch("status", "--json", "--port", port, stdout=subprocess.PIPE)
        glmpatch("report", "best", "served", check=True)
    assert bench.returncode == 0
    served = json.loads(status.stdout)["servers"][0]["at_work"]["patches"]
    watched = {"draft_graph", *gpu_serving.KERNEL_PATCHES}
    assert watched.intersection(served) == watched.intersection(chosen.patches.at_work)
    assert "salty" not in Path(out, "glmpatch-report.json").read_text()
