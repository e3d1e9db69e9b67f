"""The key's guard, on vLLM's own middleware in a process that runs with GLMPATCH=off."""

import json
import os
import subprocess
import sys

KEY = "harbour-4f9a"
BEARER, ANTHROPIC = {"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}
ACTING = ("/invocations", "/tokenize", "/detokenize", "/scale_elastic_ep", "/v1/messages")
CASES = [
    *((path, headers, 200) for path in ACTING for headers in (BEARER, ANTHROPIC)),
    *((path, {}, 401) for path in (*ACTING, "/healthy", "/load_weights", "/proxy/tokenize")),
    ("/v1/messages", {"x-api-key": "another"}, 401),
    ("/v1/messages", {"x-api-key": ""}, 401),
    *((path, {}, 200) for path in ("/health", "/ping", "/metrics", "/metrics/", "/proxy/health")),
]
SERVER = """
import json, sys
import glmpatch
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount
from starlette.testclient import TestClient
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

app = Starlette(routes=[Mount("", Response())])
app.add_middleware(AuthenticationMiddleware, tokens=[sys.argv[1]])
client = TestClient(app, root_path="/proxy")
cases = json.loads(sys.argv[2])
print(json.dumps([client.post(path, headers=headers).status_code for path, headers, _ in cases]))
"""


def test_all_but_the_probes_need_the_key_even_in_a_stock_server():
    argv = [sys.executable, "-c", SERVER, KEY, json.dumps(CASES)]
    printed = subprocess.check_output(argv, env=os.environ | {"GLMPATCH": "off"}, text=True)
    found = json.loads(printed.splitlines()[-1])
    assert [(*case[:2], code) for case, code in zip(CASES, found, strict=True)] == CASES
