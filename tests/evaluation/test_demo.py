import re
import sys
from types import SimpleNamespace

from glmpatch.checkpoint.synth import write_checkpoint
from glmpatch.evaluation import demo
from glmpatch.evaluation.client import Client
from support.launching import run
from support.openai_server import serving


def test_with_no_gpu_it_says_so_and_runs_what_it_can():
    result = run(
        [sys.executable, "-m", "glmpatch", "demo", "--", "--seed", "7"], CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("No GPU was found")
    assert re.search(r"^vllm serve \S+/tiny --port 8000 .* --seed 7$", result.stdout, re.MULTILINE)
    assert result.stdout.partition("against their FP32 references")[2].strip()


def test_agreement_tells_equal_servers_from_unequal_ones():
    with (
        serving(context=4096) as stock,
        serving(context=4096, error=lambda *_: 1.0) as noisy,
    ):
        same, other = (
            demo.agreement(Client(stock.url), Client(s.url), 200) for s in (stock, noisy)
        )
    assert "4 of 4 answers are identical. Over the 64 tokens" in same
    assert "0.0000 at most" in same
    assert "0 of 4 answers" in other
    assert "0.0000 at most" not in other


def test_the_tour_sends_both_servers_the_same_requests(tmp_path, monkeypatch, capsys):
    write_checkpoint(tmp_path, "rank")
    monkeypatch.setattr(demo, "plan_for_command", lambda *_: None)
    with serving(context=4096) as stock, serving(context=4096) as patched:
        servers = {
            side: SimpleNamespace(url=server.url, receipts=list)
            for side, server in (("stock", stock), ("patched", patched))
        }
        monkeypatch.setattr(demo, "_start_both", lambda *_: servers)
        assert demo._on_gpu(tmp_path, [], tmp_path) == 0
    rows = re.findall(r"^ +(\d) +\S+ +\S+ +\S+x$", printed := capsys.readouterr().out, re.MULTILINE)
    assert "stock vLLM with itself" in printed
    assert rows == ["1", "4"]
    assert stock.requests == patched.requests
