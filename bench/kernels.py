"""The GPU tests and the benchmarks on Modal. See docs/deploy.md.

    modal run bench/kernels.py [--gpu H200] [--cases 'moe/*,serve/*'] [--no-tests] [--out DIR]
    modal run bench/kernels.py --node --cases 'node/*' --no-tests

Modal loads this file as the module `kernels`, a name that transformers takes for Hugging Face's
package. So it never imports vLLM or transformers, and all work is done in child processes.
"""

import sys
import time
from pathlib import Path

import modal

sys.path.append(str(Path(__file__).resolve().parents[1]))  # Modal adds only this file's folder.

from glmpatch.cloud import kernel_job, resources
from glmpatch.cloud.attempts import ATTEMPTS
from glmpatch.cloud.settings import cost_notice, gpu_name
from glmpatch.errors import GlmpatchError
from glmpatch.host.files import make_writable
from glmpatch.host.gpus import NODE_GPUS

LIMIT_S = 90 * 60

app = modal.App("glmpatch-kernels", image=resources.image())


def _cost(gpus: int) -> str:
    return cost_notice("Tests and benchmarks", gpus, LIMIT_S, ATTEMPTS)


@app.function(
    gpu="B200",
    cpu=16,
    memory=128 * 1024,
    timeout=LIMIT_S,
    max_containers=1,
    env={**resources.GPU_ENVIRONMENT},
    volumes={resources.CACHE: resources.cache_volume},
)
def measure(
    cases: list[str], tests: bool, gpus: int = 1
) -> tuple[dict[str, int], dict[str, bytes]]:
    resources.count_attempt()
    print(_cost(gpus), flush=True)
    try:
        # Ends early enough to stop the last child and return what there is.
        return kernel_job.run(resources.ROOT, cases, tests=tests, limit_s=LIMIT_S - 180)
    finally:
        resources.commit(resources.cache_volume)


@app.local_entrypoint()
def main(
    gpu: str = "B200", cases: str = "", tests: bool = True, out: str = "", node: bool = False
) -> None:
    """`cases` is a list of globs, separated by commas. `node` takes eight GPUs."""
    try:
        gpu = gpu_name(gpu)
        home = make_writable(Path(out or f"runs/kernels-{time.strftime('%Y%m%d-%H%M%S')}"))
    except GlmpatchError as error:
        raise SystemExit(f"glmpatch: {error}") from None
    gpus, kind = (NODE_GPUS, f"{gpu}:{NODE_GPUS}") if node else (1, gpu)
    print(_cost(gpus))
    commit, globs = kernel_job.commit_of(resources.ROOT), cases.replace(",", " ").split()
    try:
        codes, files = measure.with_options(gpu=kind).remote(globs, tests, gpus)
    except GlmpatchError as error:
        raise SystemExit(f"glmpatch: {error}") from None
    kernel_job.save(files, home, commit)
    if failed := [f"{name} (exit code {code})" for name, code in codes.items() if code]:
        raise SystemExit(f"glmpatch: these parts failed: {', '.join(failed)}")
