"""vLLM's real app, on its three chat routes, over an engine that writes what a test dictates."""

import asyncio
import itertools
import json
import random
from collections import defaultdict
from typing import NamedTuple

from fastapi.testclient import TestClient
from vllm.config import DeviceConfig, ModelConfig, StructuredOutputsConfig, VllmConfig
from vllm.entrypoints.common.cli_args import FrontendArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RequestOutputKind
from vllm.utils.argparse_utils import FlexibleArgumentParser

ROUTES = ("chat/completions", "messages", "responses")
FILE = {"type": "object", "properties": {"body": {"type": "string"}, "mode": {"type": "integer"}}}


class Turn(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()


def written(arguments, name="save"):
    pairs = (
        f"<arg_key>{key}</arg_key><arg_value>{v if type(v) is str else json.dumps(v)}</arg_value>"
        for key, v in arguments.items()
    )
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


class Dictated:
    """`text` is what it writes before `stop`, or a function of the prompt that gives both."""

    stop = "<|user|>"
    errored = False
    input_processor = None

    def __init__(self, config):
        self.vllm_config, self.model_config = config, config.model_config
        self.renderer = renderer_from_config(config)
        self.random = random.Random(0)

    async def check_health(self):
        pass

    def check_admission(self, *args, **kwargs):
        pass

    async def generate(self, prompt, sampling, request_id, *args, **kwargs):
        """A stream's steps have one to eight tokens. The stop token has an id but no text."""
        tokenizer, asked = self.renderer.tokenizer, prompt["prompt_token_ids"]
        self.prompt = tokenizer.decode(asked)
        text = self.text(self.prompt) if callable(self.text) else self.text + self.stop
        text = text if self.prompt.endswith("<think>") else text.split("</think>", 1)[1]
        whole = tokenizer.encode(text)
        left, stops = whole[: sampling.max_tokens], self.stop and len(whole) <= sampling.max_tokens
        while left:
            is_stream = sampling.output_kind is RequestOutputKind.DELTA
            size = self.random.choice((1, 1, 2, 3, 4, 8)) if is_stream else len(left)
            ids, left = left[:size], left[size:]
            reason = None if left else "stop" if stops else "length"
            piece = tokenizer.decode(ids[:-1] if reason == "stop" else ids)
            output = CompletionOutput(0, piece, ids, None, None, finish_reason=reason)
            yield RequestOutput(request_id, None, asked, None, [output], finished=not left)


class App:
    def __init__(self, folder, *flags, parsers=True):
        reasoning_parser = "glm45" if parsers else ""
        flags += ("--enable-auto-tool-choice", "--tool-call-parser=glm47") if parsers else ()
        config = VllmConfig(
            ModelConfig(folder, max_model_len=4096, served_model_name="glm"),
            device_config=DeviceConfig("cpu"),
            structured_outputs_config=StructuredOutputsConfig(reasoning_parser=reasoning_parser),
        )
        parser = FrontendArgs.add_cli_args(FlexibleArgumentParser())
        args = parser.parse_args(list(flags))
        vars(args).update(
            model=folder,
            served_model_name=["glm"],
            reasoning_parser=reasoning_parser,
            structured_outputs_config=config.structured_outputs_config,
            enable_log_requests=False,
            disable_log_stats=True,
        )
        self.engine = Dictated(config)
        app = build_app(args, ("generate",), config.model_config)
        asyncio.run(init_app_state(self.engine, app.state, args, ("generate",)))
        self.client = TestClient(app)

    def ask(self, route, text, *, stream=False, schema=None, stop="<|user|>", **body):
        self.engine.text, self.engine.stop = text, stop
        chat = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2000}
        body |= {"model": "glm", "stream": stream}
        body |= {"input": "Hello."} if route == "responses" else chat
        if schema:
            function = {"name": "save", "parameters": schema}
            tools = (
                {"type": "function", "function": function},
                {"name": "save", "input_schema": schema},
                {"type": "function", **function},
            )
            body["tools"] = [tools[ROUTES.index(route)]]
        answer = self.client.post(f"/v1/{route}", json=body)
        assert answer.status_code == 200, answer.text
        lines = [line[6:] for line in answer.text.split("\n") if line.startswith("data: {")]
        events = [json.loads(line) for line in (lines if stream else [answer.text])]
        fields = defaultdict(str)
        for key, piece in (of_chat, of_messages, of_responses)[ROUTES.index(route)](events):
            fields[key] += piece or ""
        reasoning, content = fields.pop("reasoning", ""), fields.pop("content", "")
        return Turn(reasoning, content, tuple(map(json.loads, fields.values())))

    def turns(self, text, **options):
        """What all routes give, streamed or not, if they agree. Otherwise what each gives."""
        ways = itertools.product(ROUTES, (False, True))
        found = {(r, stream): self.ask(r, text, stream=stream, **options) for r, stream in ways}
        return found if len(set(map(repr, found.values()))) > 1 else found.popitem()[1]


def of_chat(events):
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("delta", choice.get("message"))
        yield from ((name, message.get(name)) for name in ("reasoning", "content"))
        for place, call in enumerate(message.get("tool_calls") or ()):
            yield call.get("index", place), call["function"].get("arguments")


def of_messages(events):
    for event in events:
        for place, block in enumerate(event.get("content") or [event.get("delta", {})]):
            yield from (("reasoning", block.get("thinking")), ("content", block.get("text")))
            if "input" in block:
                yield place, json.dumps(block["input"])
            elif "partial_json" in block:
                yield event["index"], block["partial_json"]


def of_responses(events):
    for place, item in enumerate(events[-1].get("response", events[-1])["output"]):
        if item["type"] == "function_call":
            yield place, item["arguments"]
        else:
            name = "content" if item["type"] == "message" else "reasoning"
            yield from ((name, part["text"]) for part in item["content"])
