"""All that a benchmark's metrics depend on, so that runs under other conditions are never mixed."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from glmpatch import __version__
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark.results import Results
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.prompt_layouts import Own, Prompt
from glmpatch.evaluation.target import Target, is_dry_run
from glmpatch.host import secrets
from glmpatch.host.gpus import describe_gpus
from glmpatch.patching.activation import submission_folder
from glmpatch.serving.flags import words_of
from glmpatch.serving.model import find_model

PACKAGES = ("vllm", "torch", "triton", "flashinfer-python")
_NOT_THE_SERVERS = ("GLMPATCH_MODAL_", "GLMPATCH_TEST_", "GLMPATCH_COMMIT")
_STACK = ("VLLM_", "NCCL_", "CUDA_", "FLASHINFER_", "TRITON_", "TORCH_", "PYTORCH_")


def our_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The GLMPATCH settings in the environment that bear on a server."""
    found = _variables(environ, ("GLMPATCH",))
    return {name: value for name, value in found.items() if not name.startswith(_NOT_THE_SERVERS)}


def of_launches(target: Target) -> dict[str, Any]:
    """The settings of the servers that `target` launches, with no key among them."""
    args = target.args
    values = [value for each in args.user_flags for value in each.values]
    named = [Path(value) for value in values if os.path.isfile(value)]
    return {
        "server": secrets.hide(target.model or ""),
        "checkpoint": _checkpoint(target.model, args.revision),
        "arguments": shlex.join(secrets.hide_in_results(words_of(args.user_flags))),
        "patches": our_variables(args.env.variables),
        "variables": _variables(os.environ, _STACK),
        "files": digest(path.read_bytes() for path in named) if named else None,
    }


def of_running(clients: Sequence[Client]) -> dict[str, float | None]:
    """When each server started. Nothing else shows that one still has the settings that it had."""
    return {client.url: None if is_dry_run() else _start_time(client) for client in clients}


def environment(*, launching: bool) -> dict[str, str]:
    """This machine's versions and GPUs say nothing about a server that runs elsewhere."""
    found = {"date": time.strftime("%Y-%m-%d")}
    if launching:
        found |= {"GPUs": describe_gpus(), **installed_versions(), "source": _source()}
    return found


def installed_versions(packages: Sequence[str] = PACKAGES) -> dict[str, str]:
    found = {"glmpatch": __version__}
    for package in packages:
        versions = [each.version for each in importlib.metadata.distributions(name=package)]
        found[package] = versions[0] if versions else "not installed"
    return found


def can_resume(earlier: Results, new: Results, path: Path) -> bool:
    """Whether `earlier`, from `path`, has runs to keep. Raises if their conditions were others."""
    if not any(side.runs for side in earlier.sides.values()):
        return False
    now, then = ({**each.settings, **each.environment, "date": ""} for each in (new, earlier))
    unknown = [url for url, started in new.settings["running"].items() if started is None]
    if earlier.format != new.format:
        problem = "by a release that did not record all settings, so it can only be a --baseline"
    elif changed := [key for key in now | then if now.get(key) != then.get(key)]:
        problem = f"with other settings ({', '.join(changed)})"
    elif unknown:
        problem = f"on {unknown[0]}, which does not say whether it has been restarted since"
    else:
        print(f"Resuming: the runs in {path} are kept.")
        return True
    raise GlmpatchError(f"{path} was measured {problem}. Give another --out.")


def prompts(own: Own) -> str | None:
    """Bare texts have the digest that they have in results of the first format."""
    found = hashlib.sha256(b"[")
    for number, turn in enumerate(turn for each in own for turn in each.turns):
        body, rest = turn.body(), replace(turn, where="", packed=b"", earlier=())
        is_text = rest == Prompt("", b"", is_bare=True) and body.get("temperature") == 0
        value = body["messages"][0]["content"] if is_text and len(body) == 2 else [body, repr(rest)]
        found.update(b", " * bool(number) + json.dumps(value).encode())
    found.update(b"]")
    return found.hexdigest() if own else None


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _start_time(client: Client) -> float | None:
    return {each.name: each.value for each in client.samples()}.get("process_start_time_seconds")


def _variables(environ: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    return {
        name: secrets.hide(value)
        for name, value in sorted(environ.items())
        if name.startswith(prefixes) and not secrets.is_secret(name)
    }


def _checkpoint(name: str | None, revision: str | None) -> str | None:
    """Changes with the configs, the chat template and the weights' sizes."""
    with contextlib.suppress(GlmpatchError):  # The start will say what is wrong with it.
        files = sorted(filter(Path.is_file, find_model(name, revision).require_folder().iterdir()))
        sizes = repr([(path.name, path.stat().st_size) for path in files]).encode()
        small = [path for path in files if path.name.endswith(("config.json", ".jinja"))]
        return digest([sizes, *map(Path.read_bytes, small)])
    return None


def _source() -> str:
    """Changes with our code and the launcher's defaults, which a version number does not."""
    specs = filter(None, map(importlib.util.find_spec, ("glmpatch", "glmpatch_kernels")))
    roots = [Path(root) for spec in specs for root in spec.submodule_search_locations or ()]
    paths = [path for root in roots for path in sorted(root.rglob("*.py"))]
    return digest(map(Path.read_bytes, [*paths, Path(submission_folder(), "serve.yaml")]))
