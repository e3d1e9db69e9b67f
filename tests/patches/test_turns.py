"""vLLM's real app, on its three chat routes, over an engine that writes what a test dictates."""

import asyncio
import itertools
import json
import random
from collections import defaultdict
from typing import NamedTuple

import pytest
from fastapi.testclient import TestClient
from vllm.config import DeviceConfig, ModelConfig, StructuredOutputsConfig, VllmConfig
from vllm.entrypoints.common.cli_args import FrontendArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.parser import ParserManager
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RequestOutputKind
from vllm.utils.argparse_utils import FlexibleArgumentParser

import glmpatch
from glmpatch.checkpoint import configs, generated
from glmpatch.patches.turns import TURNS
from glmpatch.patching import activation
from glmpatch.serving.at_work import at_work
from support.launcher_channel import launcher_node

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")
ROUTES = ("chat/completions", "messages", "responses")
# As in GLM-5.2, which knows one lesser effort, and in GLM-5.3, which knows two and always thinks.
SWITCHED = """[gMASK]<sop>{% if enable_thinking is false %}<|assistant|><think></think>{% else -%}
Reasoning Effort: {{ 'high' if reasoning_effort == 'high' else 'max' }}<|assistant|><think>
{%- endif %}"""
ALWAYS = """[gMASK]<sop>{# <tool_call><arg_key><arg_value> #}Reasoning Effort: {{
reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }}<|assistant|><think>"""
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
    errored = False
    input_processor = None

    def __init__(self, config):
        self.vllm_config, self.model_config = config, config.model_config
        self.renderer = renderer_from_config(config)
        self.random = random.Random(0)

    def check_admission(self, *args, **kwargs):
        pass

    async def generate(self, prompt, sampling, request_id, *args, **kwargs):
        """A stream's steps have one to eight tokens. The stop token has an id but no text."""
        tokenizer, asked = self.renderer.tokenizer, prompt["prompt_token_ids"]
        self.prompt = tokenizer.decode(asked)
        text = self.text if self.prompt.endswith("<think>") else self.text.split("</think>", 1)[1]
        left = tokenizer.encode(text + self.stop)
        while left:
            is_stream = sampling.output_kind is RequestOutputKind.DELTA
            size = self.random.choice((1, 1, 2, 3, 4, 8)) if is_stream else len(left)
            ids, left = left[:size], left[size:]
            reason = None if left else "stop" if self.stop else "length"
            piece = tokenizer.decode(ids[:-1] if reason == "stop" else ids)
            output = CompletionOutput(0, piece, ids, None, None, finish_reason=reason)
            yield RequestOutput(request_id, None, asked, None, [output], finished=not left)


class App:
    def __init__(self, folder):
        config = VllmConfig(
            ModelConfig(folder, max_model_len=4096, served_model_name="glm"),
            device_config=DeviceConfig("cpu"),
            structured_outputs_config=StructuredOutputsConfig(reasoning_parser="glm45"),
        )
        parser = FrontendArgs.add_cli_args(FlexibleArgumentParser())
        args = parser.parse_args(["--enable-auto-tool-choice", "--tool-call-parser", "glm47"])
        vars(args).update(
            model=folder,
            served_model_name=["glm"],
            reasoning_parser="glm45",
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


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    activation.activate([TURNS])
    folder = tmp_path_factory.mktemp("turns") / "model"
    generated.write_folder(folder, configs.model_config("tiny"))
    (folder / "chat_template.jinja").write_text(SWITCHED)
    yield App(str(folder))
    glmpatch.activate()


@pytest.fixture
def always_thinking(app, monkeypatch):
    from glmpatch.patches.turns.thinking import _known_effort

    monkeypatch.setattr(app.engine.renderer.tokenizer, "chat_template", ALWAYS)
    _known_effort.cache_clear()
    yield app
    _known_effort.cache_clear()


def test_an_argument_has_its_type_however_the_schema_says_it(app):
    cases = {
        "ref": ({"$ref": "#/$defs/size"}, 7),
        "text_by_ref": ({"$ref": "#/$defs/a~1b"}, "7"),
        "optional": ({"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}, {"kids": []}),
        "described": ({"allOf": [{"$ref": "#/$defs/size"}, {"description": "Bytes."}]}, 8),
        "sibling": ({"$ref": "#/properties/described/allOf/0"}, 9),
        "anchor": ({"$ref": "#flag"}, True),
        "const": ({"const": 2}, 2),
        "implied": ({"items": {}}, [1]),
        "nullable": ({"type": "string", "nullable": True}, None),
        "list_or_text": ({"type": ["array", "string"]}, "12"),
        "number_or_text": ({"type": ["integer", "string"]}, "007"),
        "flag_or_text": ({"type": ["boolean", "string"]}, "1"),
        "circular": ({"$ref": "#/properties/circular"}, "3"),
        "dangling": ({"$ref": "#/$defs/size/type/none"}, "4"),
    }
    schema = {
        "type": "object",
        "properties": {key: declared for key, (declared, _) in cases.items()},
        "allOf": [{"properties": {"inherited": {"type": "number"}}}],
        "additionalProperties": {"type": "boolean"},
        "$defs": {
            "size": {"type": "integer"},
            "a/b": {"type": "string"},
            "tree": {"type": "object", "properties": {"kids": {"items": {"$ref": "#/$defs/tree"}}}},
            "named": {"$anchor": "flag", "type": "boolean"},
        },
    }
    given = {key: value for key, (_, value) in cases.items()} | {"inherited": 0.5, "extra": False}
    found = app.turns("So.</think>" + written(given), schema=schema)
    assert repr(found) == repr(Turn("So.", "", (given,)))


TAGS = [f"<{s}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for s in ("", "/")]
MENTIONS = [
    *(f"See {tag} here." for tag in (*TAGS, "<|endoftext|>")),
    "Close with </arg_value></tool_call> and stop.",
    "Open with <tool_call>, then </arg_key><arg_value> and so on.",
    f"Such as {written({'a': 1, 'b': 2}, 'other')} or so.",
]


@pytest.mark.parametrize(
    "body", [*MENTIONS, "</arg_value>", written({"body": written({"mode": 1})}), "".join(TAGS)]
)
def test_an_argument_may_mention_tags(app, body):
    calls = {"body": body, "mode": 6}, {"mode": 7, "body": body}
    text = "So.</think>Saving." + "".join(map(written, calls))
    assert app.turns(text, schema=FILE, stop="<|observation|>") == Turn("So.", "Saving.", calls)


@pytest.mark.parametrize("schema", [None, FILE], ids=["no tools", "a tool"])
@pytest.mark.parametrize("mention", [*MENTIONS, "It starts with <tool_call>"])
def test_reasoning_and_answers_may_mention_tags(app, mention, schema):
    reasoning = mention.replace("</think>", "it")
    assert app.turns(f"{reasoning}</think>{mention}", schema=schema) == Turn(reasoning, mention)


def test_a_call_may_end_the_reasoning_and_stand_between_texts(app):
    calls = {"body": "a"}, {}, {"mode": 1}
    first, second, third = map(written, calls)
    for _ in range(4):  # with other steps each time
        found = app.turns(f"So.{first}One.{second}{third}Two.", schema=FILE)
        assert found == Turn("So.", "One.Two.", calls)


def test_stray_text_between_arguments_and_a_repeated_end_of_thinking_are_still_dropped(app):
    call = written({"body": "a", "mode": 1}).replace("</arg_value>", "</arg_value>,\n")
    found = app.turns(f"<think>So.</think></think>{call}", schema=FILE)
    assert found == Turn("So.", "", ({"body": "a", "mode": 1},))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stop", ["<|user|>", "<|endoftext|>"])
def test_a_finished_answer_is_content_though_thinking_never_ended(app, route, stop):
    assert app.ask(route, "It is 1 <", stop=stop) == Turn("", "It is 1 <")
    assert app.ask(route, "It is 1 <", stop=stop, stream=True) == Turn("It is 1 <", "It is 1 <")


def test_unfinished_reasoning_is_no_answer(app):
    assert app.turns("It is", stop="") == Turn("It is")
    assert app.turns("It is", stop="<|observation|>") == Turn("It is")
    for stream in (False, True):  # as the gate asks
        text = "It<|endoftext|> is<|endoftext|>"
        assert app.ask(ROUTES[0], text, stop="", stream=stream, ignore_eos=True) == Turn("It is")


@pytest.mark.parametrize(
    ("switches", "thinks"),
    [
        ({}, True),
        ({"thinking": False}, False),
        ({"enable_thinking": 0}, False),
        ({"thinking": False, "enable_thinking": True}, True),
        ({"thinking": True, "enable_thinking": False}, False),
    ],
)
def test_the_template_and_the_parser_agree_on_thinking(app, switches, thinks):
    found = app.turns("So.</think>Yes.", chat_template_kwargs=switches)
    assert found == Turn("So." * thinks, "Yes.")


@pytest.mark.parametrize("switches", [{"thinking": False}, {"enable_thinking": 0}])
def test_a_template_with_no_switch_keeps_its_prompt_and_leaks_nothing(always_thinking, switches):
    found = always_thinking.turns("So.</think>Yes.", chat_template_kwargs=switches)
    assert found == Turn("So.", "Yes.")
    assert "Effort: max" in always_thinking.engine.prompt


def efforts_served(app, effort):
    asked = [
        (ROUTES[0], {"reasoning_effort": effort}),
        (ROUTES[0], {"chat_template_kwargs": {"reasoning_effort": effort}}),
        (ROUTES[2], {"reasoning": {"effort": effort}}),
    ]
    if effort not in ("none", "minimal"):
        asked.append((ROUTES[1], {"output_config": {"effort": effort}}))
    served = set()
    for route, body in asked:
        app.ask(route, "So.</think>Yes.", **body)
        served.add(app.engine.prompt.partition("Effort: ")[2].partition("<")[0])
    return served


def test_less_effort_is_never_the_most(app):
    for effort in ("minimal", "low", "medium", "high"):
        assert efforts_served(app, effort) == {"high"}
    assert efforts_served(app, "max") == efforts_served(app, "xhigh") == {"max"}
    assert app.ask(ROUTES[0], "So.</think>Yes.", reasoning_effort="none") == Turn("", "Yes.")


def test_a_template_keeps_the_efforts_that_it_knows(always_thinking):
    wanted = {"none": "low", "minimal": "low", "low": "low", "medium": "high", "max": "max"}
    for effort, served in wanted.items():
        assert efforts_served(always_thinking, effort) == {served}


def test_a_server_with_other_parsers_is_untouched(app, monkeypatch):
    for tools, reasoning in (("hermes", "glm45"), ("glm47", "qwen3"), ("ling3", "ling3")):
        parser = ParserManager.get_parser(tools, reasoning, enable_auto_tools=True)
        assert parser.__module__.startswith("vllm.")
    monkeypatch.setattr(app.engine.vllm_config.structured_outputs_config, "reasoning_parser", "")
    assert efforts_served(app, "low") == {"max"}


def test_the_grammar_and_where_it_starts_are_as_in_stock(app):
    def constraints():
        tokenizer = app.engine.renderer.tokenizer
        tools = [{"type": "function", "function": {"name": "save", "parameters": FILE}}]
        request = ChatCompletionRequest(messages=[{"role": "user", "content": ""}], tools=tools)
        parser = ParserManager.get_parser("glm47", "glm45", True)(tokenizer, request.tools)
        ends = [parser.is_reasoning_end(tokenizer.encode(tag)) for tag in TAGS]
        return type(parser).__module__, parser.adjust_request(request).structured_outputs, ends

    ours = constraints()
    with activation.bypassed([TURNS.name]):
        stock = constraints()
    assert ours[0] != stock[0]
    assert ours[1:] == stock[1:]


def test_the_api_server_reports_this_patch_with_no_other_on(app):
    try:
        with launcher_node() as node:
            activation.activate([TURNS])
            App(app.engine.model_config.model)
        assert at_work(node.receipts()).patches == ["turns"]
    finally:
        activation.activate([TURNS])
