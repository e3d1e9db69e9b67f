"""The GPU tests and the benchmarks on one Modal GPU. See docs/deploy.md.

    modal run bench/kernels.py [--gpu H200] [--cases 'moe/*,serve/*'] [--no-tests] [--out DIR]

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

LIMIT_S = 90 * 60
_COST = cost_notice("Tests and benchmarks", 1, LIMIT_S, ATTEMPTS)

app = modal.App("glmpatch-kernels", image=resources.image())


@app.function(
    gpu="B200",
    cpu=16,
    memory=128 * 1024,
    timeout=LIMIT_S,
    max_containers=1,
    env={**resources.GPU_ENVIRONMENT},
    volumes={resources.CACHE: resources.cache_volume},
)
def measure(cases: list[str], tests: bool) -> tuple[dict[str, int], dict[str, bytes]]:
    resources.count_attempt()
    print(_COST, flush=True)
    try:
        # Ends early enough to stop the last child and return what there is.
        return kernel_job.run(resources.ROOT, cases, tests=tests, limit_s=LIMIT_S - 180)
    finally:
        resources.commit(resources.cache_volume)


@app.local_entrypoint()
def main(gpu: str = "B200", cases: str = "", tests: bool = True, out: str = "") -> None:
    """`cases` is a list of globs, separated by commas."""
    try:
        gpu = gpu_name(gpu)
        home = make_writable(Path(out or f"runs/kernels-{time.strftime('%Y%m%d-%H%M%S')}"))
    except GlmpatchError as error:
        raise SystemExit(f"glmpatch: {error}") from None
    print(_COST)
    commit = kernel_job.commit_of(resources.ROOT)
    try:
        codes, files = measure.with_options(gpu=gpu).remote(cases.replace(",", " ").split(), tests)
    except GlmpatchError as error:
        raise SystemExit(f"glmpatch: {error}") from None
    kernel_job.save(files, home, commit)
    if failed := [f"{name} (exit code {code})" for name, code in codes.items() if code]:
        raise SystemExit(f"glmpatch: these parts failed: {', '.join(failed)}")
