"""`glmpatch doctor HUB_ID`, against a stub of the hub on loopback."""

import hashlib
import http.server
import json
import sys
import threading

import pytest

from glmpatch.checkpoint.files import CONFIG, INDEX
from glmpatch.checkpoint.presets import pinned_revision
from glmpatch.checkpoint.synth import write_checkpoint
from support.checkpoints import EXPERT
from support.launching import run

HUB_ID = "nvidia/GLM-5.2-NVFP4"
COMMIT = pinned_revision(HUB_ID)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        repository, _, name = self.path.partition(f"/resolve/{COMMIT}/")
        body = self.server.files.get(name) if repository == f"/{HUB_ID}" else None
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if name else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("published"), "tiny")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = dict(files), []
        server.doctor = lambda name=HUB_ID, offline=None: run(
            [sys.executable, "-m", "glmpatch", "doctor", "--assume=b200", "--no-compile", name],
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=tmp_path,
            HF_HUB_CACHE=tmp_path / "hub",
            HF_HUB_OFFLINE=offline,
            HF_TOKEN=None,
            no_proxy="127.0.0.1",
        )
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_the_config_and_the_index_are_enough(hub, tmp_path):
    result = hub.doctor()
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{HUB_ID} at {COMMIT}" in result.stdout
    assert "memory: " in result.stdout
    fetched = {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}
    assert fetched == {CONFIG, INDEX, "hf_quant_config.json"}
    assert not list(tmp_path.rglob(CONFIG))


def test_a_tensor_that_the_index_lacks_is_named(hub):
    index = json.loads(hub.files[INDEX])
    del index["weight_map"][name := f"{EXPERT}.up_proj.weight_scale"]
    hub.files[INDEX] = json.dumps(index).encode()
    result = hub.doctor()
    assert result.returncode == 1
    assert (
        f"error: The config calls for tensors that the index lacks (1):\n    {name}\n"
        in result.stdout
    )


def test_what_cannot_be_fetched_is_named(hub):
    assert "unset HF_HUB_OFFLINE" in hub.doctor(offline=1).stderr
    assert not hub.asked
    result = hub.doctor("nobody/nothing")
    assert result.returncode == 1
    assert result.stderr.startswith("glmpatch: nobody/nothing is no folder, and its config.json")
