"""What the model writes arrives whole, and it thinks as much as was asked."""

import itertools

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

import glmpatch
from glmpatch.checkpoint import configs, generated
from glmpatch.patches.turns import TURNS, scope
from glmpatch.patching import activation
from glmpatch.serving.at_work import at_work
from support.dictated import FILE, ROUTES, App, Turn, written
from support.launcher_channel import launcher_node

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")
# As in GLM-5.2, which knows one lesser effort, and in GLM-5.3, which knows two and always thinks.
SWITCHED = """[gMASK]<sop>{% if enable_thinking is false %}<|assistant|><think></think>{% else -%}
Reasoning Effort: {{ 'high' if reasoning_effort == 'high' else 'max' }}<|assistant|><think>
{%- endif %}"""
ALWAYS = """[gMASK]<sop>{# <tool_call><arg_key><arg_value> #}Reasoning Effort: {{
reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }}<|assistant|><think>"""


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
        "bounded": ({"minimum": 1}, 3),
        "open_object": ({"additionalProperties": {"type": "string"}}, {"a": "1"}),
        "listed_text": ({"anyOf": [{"const": "1"}, {"const": 2}]}, "1"),
        "listed_number": ({"enum": ["1", 2]}, 2),
        "type_over_list": ({"type": "integer", "enum": ["1"]}, 1),
        "narrowed": ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "1"),
        "pattern_or_null": ({"anyOf": [{"pattern": "^1"}, {"type": "null"}]}, "12"),
        "by_id": ({"$ref": "urn:a/b#/$defs/size"}, 5),
        "edges": ({"type": ["string", "null"]}, ' {"a": 1}\n'),
        "circular": ({"$ref": "#/properties/circular"}, "3"),
        "dangling": ({"$ref": "#/$defs/size/type/none"}, "4"),
    }
    schema = {
        "type": "object",
        "properties": {key: declared for key, (declared, _) in cases.items()},
        "allOf": [{"properties": {"inherited": {"type": "number"}}}],
        "additionalProperties": {"type": "boolean"},
        "patternProperties": {"^t_": {"type": "string"}, "^n_": {"type": "integer"}, "(": {}},
        "dependentSchemas": {"ref": {"properties": {"dependent": {"type": "integer"}}}},
        "$id": "urn:a/b",
        "$defs": {
            "size": {"type": "integer"},
            "a/b": {"type": "string"},
            "tree": {"type": "object", "properties": {"kids": {"items": {"$ref": "#/$defs/tree"}}}},
            "named": {"$anchor": "flag", "type": "boolean"},
        },
    }
    given = {key: value for key, (_, value) in cases.items()} | {"inherited": 0.5, "extra": False}
    given |= {"t_a": "1", "n_a": 1, "dependent": 1}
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


@pytest.mark.parametrize("quoted", ["`</think>`", '("</think>")', "`<think>a</think>`"])
def test_reasoning_may_quote_its_own_end(app, quoted):
    for reasoning in (f"See {quoted} here.", quoted):
        assert app.turns(f"{reasoning}</think>Yes.") == Turn(reasoning, "Yes.")


def test_quotes_beside_the_real_end_of_reasoning_do_not_hide_it(app):
    for turn in (
        ("Run `a`", "`a`"),
        ("```\na\n```", "```\na"),
        ('It\'s "a"', '"a"'),
        ("Cut `a", "b`"),
    ):
        assert app.turns("</think>".join(turn)) == Turn(*turn)


@pytest.mark.parametrize("form", ["Write `{}`.", "So:\n```\n{}\n```", 'As "{}".', "Write {} here."])
def test_a_call_that_an_answer_quotes_is_not_made(app, form):
    answer = form.format(written({"body": "a"}))
    assert app.turns(f"So.</think>{answer}", schema=FILE) == Turn("So.", answer)
    found = app.turns(f"So.</think>{answer}{written({})}", schema=FILE, stop="<|observation|>")
    assert found == Turn("So.", answer, ({},))


def test_a_call_that_seems_quoted_is_made_if_the_model_waits_for_it(app):
    calls = {"body": "`"}, {"mode": 1}
    text = "So.</think>A stray `." + "".join(map(written, calls))
    assert app.turns(text, schema=FILE, stop="<|observation|>") == Turn("So.", "A stray `.", calls)


def test_a_call_may_end_the_reasoning_and_stand_between_texts(app):
    calls = {"body": "a"}, {}, {"mode": 1}
    first, second, third = map(written, calls)
    for _ in range(4):  # with other steps each time
        found = app.turns(f"So.{first}One.{second}{third}Two.", schema=FILE)
        assert found == Turn("So.", "One.Two.", calls)


def test_a_call_that_the_reasoning_drafts_is_not_made(app):
    call = written({"body": "</think>"})
    for draft in (f"Perhaps {call}? No.", call, "It starts <tool_call>save<arg_key>body"):
        draft = draft.replace("</think>", "it")
        assert app.turns(f"{draft}</think>No.", schema=FILE) == Turn(draft, "No.")
    for end in ("", "</think>"):
        found = app.turns(f"So.{call}{end}", schema=FILE, stop="<|observation|>")
        assert found == Turn("So.", "", ({"body": "</think>"},))


@pytest.mark.parametrize("start", ["So.", "So.</think>"])
def test_a_call_to_a_tool_that_was_not_offered_arrives_if_the_model_waits_for_it(app, start):
    calls = written({"a": "</tool_call> b"}, "other"), written({"mode": 1}), written({}, "sav")
    found = app.turns(start + "".join(calls), schema=FILE, stop="<|observation|>")
    assert found == Turn("So.", "", ({"a": "</tool_call> b"}, {"mode": 1}, {}))


def test_any_other_call_that_cannot_be_made_is_text(app):
    other, waits = written({"a": 1}, "other"), {"stop": "<|observation|>"}
    assert app.turns(f"So.</think>As in {other}", schema=FILE) == Turn("So.", f"As in {other}")
    assert app.turns(f"So.</think>{other}", **waits) == Turn("So.", other)
    found = app.turns(f"So.</think>Not {other}.{written({})}", schema=FILE, **waits)
    assert found == Turn("So.", f"Not {other}.", ({},))
    for route, stream in itertools.product(ROUTES, (False, True)):
        none = {"tool_choice": {"type": "none"} if route == "messages" else "none"}
        found = app.ask(route, f"So.</think>As {written({})}.", stream=stream, schema=FILE, **none)
        assert found == Turn("So.", f"As {written({})}.")


def test_a_repeated_key_and_a_value_with_no_end_still_give_json(app):
    call = written({"body": "a", "mode": 1, "again": "b"}).replace("again", "body")
    for text in (call, call.replace("</arg_value></tool_call>", "</tool_call>")):
        found = app.turns(f"So.</think>{text}", schema=FILE, stop="<|observation|>")
        assert found == Turn("So.", "", ({"body": "b", "mode": 1},))


def test_short_texts_between_calls_keep_their_order(app):
    text = "So.</think>" + "".join(f"{written({'mode': n})}{n}, " for n in range(12)) + "."
    for route in ROUTES:
        found = app.ask(route, text, stream=True, schema=FILE)
        assert found.content == "".join(f"{n}, " for n in range(12)) + "."


def test_a_name_that_was_cut_short_calls_nothing(app):
    found = app.turns("So.</think><tool_call>sa", schema=FILE, stop="")
    assert found == Turn("So.", "<tool_call>sa")
    assert app.turns("So.</think><tool_call>save", schema=FILE) == Turn("So.", "<tool_call>save")


def test_thinking_does_not_begin_again(app):
    answer = "<think> opens it."
    for text in (answer, "<tool_call></think> is wrong.", *["a</think><think>"] * 9):
        assert app.turns(f"So.</think>{text}") == Turn("So.", text)
    assert app.turns(f"So.</think>{written({})}{answer}", schema=FILE) == Turn("So.", answer, ({},))


def test_a_property_may_have_the_schema_true(app):
    found = app.turns("So.</think>" + written({"any": "a"}), schema={"properties": {"any": True}})
    assert found == Turn("So.", "", ({"any": "a"},))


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
def test_a_template_with_no_switch_thinks_least_and_leaks_nothing(always_thinking, switches):
    found = always_thinking.turns("So.</think>Yes.", chat_template_kwargs=switches)
    assert found == Turn("So.", "Yes.")
    for route in ROUTES:
        always_thinking.ask(route, "So.</think>Yes.", chat_template_kwargs=switches)
        assert "Effort: low" in always_thinking.engine.prompt


@pytest.mark.parametrize(
    ("route", "body", "served"),
    [
        (ROUTES[0], {"thinking": {"type": "disabled"}}, "low"),
        (ROUTES[0], {"enable_thinking": False}, "low"),
        (ROUTES[0], {"reasoning": {"enabled": False}}, "low"),
        (ROUTES[0], {"reasoning": {"effort": "medium"}}, "high"),
        (ROUTES[0], {"chat_template_kwargs": {"reasoning_effort": "Low"}}, "low"),
        (ROUTES[1], {"thinking": {"type": "disabled"}}, "low"),
        (ROUTES[0], {"thinking": {"type": "enabled"}, "reasoning": "low"}, "max"),
        (ROUTES[0], {"enable_thinking": False, "reasoning_effort": "max"}, "max"),
    ],
)
def test_other_ways_to_ask_for_less_thought(always_thinking, route, body, served):
    assert always_thinking.ask(route, "So.</think>Yes.", **body) == Turn("So.", "Yes.")
    assert f"Effort: {served}" in always_thinking.engine.prompt


def test_the_switch_of_glms_own_api_stops_the_thinking(app):
    for stream in (False, True):
        found = app.ask(ROUTES[0], "So.</think>Yes.", stream=stream, thinking={"type": "disabled"})
        assert found == Turn("", "Yes.")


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
    monkeypatch.setattr(scope, "has_glm_parser", True)  # Puts it back afterwards.
    for tools, reasoning in (("hermes", "glm45"), ("glm47", "qwen3"), ("ling3", "ling3")):
        parser = ParserManager.get_parser(tools, reasoning, enable_auto_tools=True)
        assert parser.__module__.startswith("vllm.")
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
