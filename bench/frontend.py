"""Times vLLM's front end on a CPU, from a chat request's JSON to the token ids for the engine.

    python -m bench.frontend [--model FOLDER_OR_HUB_NAME]

The conversation is a coding agent's: turns that each bring about 1,000 tokens of vLLM's source.
"""

import asyncio
import itertools
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vllm
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers import renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer

from bench import recording
from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import exit_code_of
from glmpatch.patches.token_cache import TOKEN_CACHE
from glmpatch.patching import activation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 262_144
_HISTORY_TOKENS = 100_000
_QUESTION_CHARS, _ANSWER_CHARS = 3600, 400
_ROUNDS = 20  # even, since the variants take turns to go first
_VARIANTS = {"stock": (), "glmpatch": (TOKEN_CACHE,)}
_CASES = {
    "frontend/turn_100k": "the next turn of a 100K-token conversation",
    "frontend/first_100k": "such a conversation, never seen before",
    "frontend/first_100k_one_message": "as much text in one message, never seen before",
    "frontend/first_2k": "two turns, never seen before",
    "frontend/first_short": "one line",
}

Messages = list[dict[str, str]]


def front_end(model: str, context: int = CONTEXT, **options: Any) -> Any:
    """What an API server renders chats with. Only the model's config and tokenizer are read."""
    config = ModelConfig(
        model, max_model_len=context, hf_overrides={"max_position_embeddings": context}, **options
    )
    renderer = renderer_from_config(VllmConfig(config, device_config=DeviceConfig("cpu")))
    return OnlineRenderer(
        config,
        renderer,
        request_logger=None,
        chat_template=None,
        chat_template_content_format="auto",
    )


async def token_ids(server: Any, body: str) -> list[int]:
    _, (prompt,) = await server.render_chat(ChatCompletionRequest.model_validate(json.loads(body)))
    return prompt["prompt_token_ids"]


def _turns() -> Iterator[Messages]:
    files = sorted((Path(vllm.__file__).parent / "v1").rglob("*.py"))
    source = "".join(path.read_text() for path in files)
    for start in range(0, len(source), _QUESTION_CHARS + _ANSWER_CHARS):
        answer, question = start + _ANSWER_CHARS, start + _ANSWER_CHARS + _QUESTION_CHARS
        yield [
            {"role": "assistant", "content": source[start:answer]},
            {"role": "user", "content": source[answer:question]},
        ]


def _bodies(case: str, tokenizer: Any) -> Iterator[str]:
    """A new salt makes a text unseen for our cache, and leaves the tokenizer's own warm."""
    turns, tokens = _turns(), 0
    history: Messages = [{"role": "user", "content": "Review the files that I send you."}]
    while tokens < _HISTORY_TOKENS:
        history += (turn := next(turns))
        tokens += sum(len(tokenizer.encode(message["content"])) for message in turn)
    whole = [{"role": "user", "content": "".join(message["content"] for message in history)}]
    unseen = {
        "frontend/first_100k": history,
        "frontend/first_100k_one_message": whole,
        "frontend/first_2k": history[:5],
        "frontend/first_short": history[:1],
    }
    for number in itertools.count():
        if case in unseen:
            yield json.dumps({"messages": unseen[case], "cache_salt": f"{case[9:]}{number}"})
        else:
            yield json.dumps({"messages": history + (next(turns) if number else [])})


async def _measure(case: str, servers: dict[str, Any]) -> recording.Row:
    wall: dict[str, list[float]] = {variant: [] for variant in _VARIANTS}
    cpu: dict[str, list[float]] = {variant: [] for variant in _VARIANTS}
    bodies = _bodies(case, servers["stock"].renderer.tokenizer)
    for number, body in enumerate(itertools.islice(bodies, 2 + _ROUNDS)):
        ids = {}
        for variant in sorted(_VARIANTS, reverse=number % 2 == 1):
            activation.activate(_VARIANTS[variant])
            await token_ids(servers[variant], '{"messages": [{"role": "user", "content": "Hi"}]}')
            started = time.perf_counter(), time.process_time()
            ids[variant] = await token_ids(servers[variant], body)
            if number >= 2:  # The first two warm up.
                wall[variant].append((time.perf_counter() - started[0]) * 1e6)
                cpu[variant].append((time.process_time() - started[1]) * 1e6)
        if ids["stock"] != ids["glmpatch"]:
            raise GlmpatchError(f"In {case}, the token ids differ from stock's.")
    row = recording.comparison(case, wall["stock"], wall["glmpatch"])
    row |= {f"{variant}_cpu_us": round(statistics.median(cpu[variant]), 2) for variant in _VARIANTS}
    return row | {"what": _CASES[case], "last_tokens": len(ids["stock"])}


def main() -> int:
    parser = recording.parser(__doc__)
    parser.add_argument("--model", default=MODEL, help="gives the tokenizer and chat template")
    args = parser.parse_args()
    servers = {variant: front_end(args.model) for variant in _VARIANTS}
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"cpu": name and name[1], "cores": len(os.sched_getaffinity(0))}
    for case in recording.matching(_CASES, args.cases):
        row = asyncio.run(_measure(case, servers)) | machine | {"model": Path(args.model).name}
        recording.record(args.out, "frontend", "cpu", row)
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
