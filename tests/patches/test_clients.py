"""The real SDKs and `verify`, with a key, against vLLM's app on loopback.

The requests have the shapes that Claude Code 2.1 and Codex 0.177 send.
"""

import json
import re
import socket
import threading

import anthropic
import openai
import pytest
import uvicorn

import glmpatch
from glmpatch.checkpoint import configs, generated
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import sanity
from glmpatch.patches.api_key import API_KEY
from glmpatch.patches.turns import TURNS, scope
from glmpatch.patching import activation
from support.dictated import FILE, App, written

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
KEY = "sesame"
# Like GLM's, it hides deferred tools, and keeps only the thinking since the user's last turn.
TEMPLATE = """\
{%- for tool in tools or [] if not tool.function.defer_loading -%}
  <|system|>{{ tool.function.name }}: {{ tool.function.description }}
{%- endfor -%}
{%- for turn in messages -%}
  <|{{ 'observation' if turn.role == 'tool' else turn.role }}|>
  {%- if turn.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') -%}
    <think>{{ turn.reasoning_content }}</think>
  {%- endif -%}
  {{ turn.content or '' }}
  {%- for call in turn.tool_calls or [] -%}
    <tool_call>{{ call.function.name }}
    {%- for key, given in call.function.arguments.items() -%}
      <arg_key>{{ key }}</arg_key><arg_value>{{ given }}</arg_value>
    {%- endfor -%}
    </tool_call>
  {%- endfor -%}
{%- endfor -%}
<|assistant|><think>"""
CALLS = [{"body": 'a "b"\n</arg_value>', "mode": 6}, {"body": "7"}]
FIRST_TURN = "So.</think>Saving." + "".join(map(written, CALLS))
RESULTS = ["One.", "Two."]
HISTORY = f"<|user|>Save.<|assistant|><think>{FIRST_TURN}<|observation|>One.<|observation|>Two.<|a"
ASKED = {"role": "user", "content": "Save."}
IMAGE = "data:image/png;base64,AAAA"
LEFT_OUT = "[An image or file was left out: this model reads only text.]"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    activation.activate([API_KEY, TURNS])
    folder = tmp_path_factory.mktemp("clients") / "model"
    generated.write_folder(folder, configs.model_config("tiny"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    app = App(str(folder), f"--api-key={KEY}")
    http = uvicorn.Server(uvicorn.Config(app.client.app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
        thread.start()
        yield app
        http.should_exit = True
        thread.join()
    glmpatch.activate()


def dictate(server, turn=FIRST_TURN):
    """The model writes `turn`, and an answer once it has a result."""
    server.engine.text = lambda prompt: (
        "Good.</think>Done.<|user|>" if "<|observation|>" in prompt else f"{turn}<|observation|>"
    )


def openai_client(server, key=KEY):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http)


def anthropic_client(server, **key):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, max_retries=0, http_client=http, **key)


def respond(server, stream, **body):
    body |= {"model": "glm", "store": False, "include": ["reasoning.encrypted_content"]}
    with openai_client(server) as client:
        if not stream:
            return client.responses.create(**body)
        with client.responses.stream(**body) as events:
            done = [event.item for event in events if event.type == "response.output_item.done"]
            response = events.get_final_response()
    names = {"type", "name", "namespace", "call_id", "arguments", "input"}
    assert [each.model_dump(include=names) for each in done] == [
        each.model_dump(include=names) for each in response.output
    ]
    return response


@both_ways
def test_a_tool_loop_in_chat_completions(server, stream):
    dictate(server)
    tools = [{"type": "function", "function": {"name": "save", "parameters": FILE}}]
    turns = [ASKED]

    def ask():
        body = {"model": "glm", "messages": turns, "tools": tools}
        with openai_client(server) as client:
            if not stream:
                return client.chat.completions.create(**body).choices[0]
            with client.chat.completions.stream(**body) as events:
                return events.get_final_completion().choices[0]

    choice = ask()
    assert choice.finish_reason == "tool_calls"
    turns.append(choice.message)
    for call, result in zip(choice.message.tool_calls, RESULTS, strict=True):
        turns.append({"role": "tool", "tool_call_id": call.id, "content": result})
    choice = ask()
    assert (choice.message.content, choice.finish_reason) == ("Done.", "stop")
    assert HISTORY in server.engine.prompt


@both_ways
def test_a_tool_loop_in_responses(server, stream):
    dictate(server)
    tools = [{"type": "function", "name": "save", "parameters": FILE, "strict": False}]
    turns = [{"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}, ASKED]
    turns += respond(server, stream, input=turns, tools=tools).output
    for call, result in zip(turns[-2:], RESULTS, strict=True):
        turns.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    response = respond(server, stream, input=turns, tools=tools)
    assert (response.output_text, response.status) == ("Done.", "completed")
    assert f"<|system|>Be brief.{HISTORY}" in server.engine.prompt


@both_ways
@pytest.mark.parametrize("header", ["api_key", "auth_token"])
def test_a_tool_loop_in_messages(server, stream, header):
    dictate(server)
    cached = {"cache_control": {"type": "ephemeral"}}
    turns = [ASKED]
    body = {
        "model": "glm",
        "messages": turns,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1"},
            {"type": "text", "text": "Be brief.", **cached},
        ],
        "tools": [{"name": "save", "input_schema": FILE, **cached}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }

    def ask():
        if not stream:
            return messages.create(**body, max_tokens=500)
        with messages.stream(**body, max_tokens=500) as events:
            return events.get_final_message()

    with anthropic_client(server, **{header: KEY}) as client:
        messages = client.beta.messages
        answer = ask()
        assert answer.stop_reason == "tool_use"
        assert [use.input for use in answer.content[2:]] == CALLS
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": result, **cached}
            for use, result in zip(answer.content[2:], RESULTS, strict=True)
        ]
        turns.append({"role": "assistant", "content": answer.content})
        turns.append({"role": "user", "content": results})
        answer = ask()
        assert messages.count_tokens(**body).input_tokens == answer.usage.input_tokens
    assert (answer.content[-1].text, answer.stop_reason) == ("Done.", "end_turn")
    assert f"<|system|>Be brief.{HISTORY}" in server.engine.prompt


def test_a_wrong_key_or_model_gets_the_sdks_own_error(server):
    body = {"messages": [ASKED], "max_tokens": 9}
    with openai_client(server, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.responses.create(model="glm", input="Save.")
    with anthropic_client(server, api_key=KEY) as client:
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.create(model="glm", **body)
        with pytest.raises(anthropic.NotFoundError, match="Valid aliases: glm"):
            client.messages.create(model="haiku", **body)


@both_ways
@pytest.mark.parametrize("namespace", [None, "functions"])
def test_a_custom_tool_with_a_grammar_goes_there_and_back(server, stream, namespace):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tool = {"type": "custom", "name": "exec", "description": "Runs.", "format": grammar}
    if namespace:
        tool = {"type": "namespace", "name": namespace, "description": "Tools.", "tools": [tool]}
    name = f"{namespace}__exec" if namespace else "exec"
    dictate(server, turn := "So.</think>" + written({"input": '["a"]'}, name))
    turns = [{"type": "additional_tools", "role": "developer", "tools": [tool]}, ASKED]
    turns += respond(server, stream, input=turns).output
    call = turns[-1]
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", namespace, "exec")
    assert call.input == '["a"]'
    turns.append({"type": "custom_tool_call_output", "call_id": call.call_id, "output": "One."})
    assert respond(server, stream, input=turns).output_text == "Done."
    told = f"{name}: " + "About functions: Tools.\n\n" * bool(namespace) + "Runs.\n\n"
    assert server.engine.prompt == (
        f"<|system|>{told}The input must match this lark grammar:\nstart: /.+/<|user|>Save."
        f"<|assistant|><think>{turn}<|observation|>One.<|assistant|><think>"
    )


def test_the_model_is_told_of_hosted_tools_and_shown_what_only_they_could_load(server):
    dictate(server)
    deferred = {"type": "function", "name": "save", "parameters": FILE, "defer_loading": True}
    tools = [{"type": "web_search"}, {"type": "tool_search"}, deferred]
    response = respond(server, False, input="Save.", instructions="Be brief.", tools=tools)
    assert response.instructions.startswith("Be brief.\n\nThese tools are not available here: web")
    assert response.instructions in server.engine.prompt
    assert "<|system|>save: " in server.engine.prompt
    tools[1]["execution"] = "client"
    respond(server, False, input="Save.", tools=tools)
    assert "<|system|>save: " not in server.engine.prompt


@pytest.mark.parametrize(
    ("kind", "forced"), [("shell", False), ("apply_patch", False), ("web_search_preview", True)]
)
def test_a_tool_that_the_client_counts_on_is_refused_by_name(server, kind, forced):
    choice = {"type": kind} if forced else "auto"
    with pytest.raises(openai.BadRequestError, match=f"no '{kind}' tool"):
        respond(server, False, input="Save.", tools=[{"type": kind}], tool_choice=choice)


@both_ways
def test_only_the_allowed_tools_are_shown_and_their_calls_are_read(server, stream):
    dictate(server)
    tools = [{"type": "function", "name": name, "parameters": FILE} for name in ("save", "erase")]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": tools[:1]}
    response = respond(server, stream, input="Save.", tools=tools, tool_choice=choice)
    assert [item.type for item in response.output[2:]] == ["function_call"] * 2
    assert "erase" not in server.engine.prompt


def test_an_image_or_a_document_from_a_tool_does_not_end_the_session(server):
    dictate(server)
    image = {"type": "input_image", "image_url": IMAGE}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": [image]}
    respond(server, False, input=[ASKED, call, output])
    assert f"<|observation|>{LEFT_OUT}<|assistant|>" in server.engine.prompt

    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    thought = {"type": "thinking", "thinking": "So.", "signature": ""}
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    cases = [
        ({"type": "image", "source": source}, LEFT_OUT),
        ({"type": "document", "source": source | {"media_type": "application/pdf"}}, LEFT_OUT),
        ({"type": "document", "source": {"type": "text", "data": "One."}}, "One."),
        ({"type": "search_result", "content": [{"type": "text", "text": "Two."}]}, "Two."),
    ]
    with anthropic_client(server, api_key=KEY) as client:
        for part, shown in cases:
            result = {"type": "tool_result", "tool_use_id": "1", "content": [part]}
            turns = [
                {"role": "assistant", "content": [thought, use]},
                ASKED | {"content": [result]},
            ]
            client.messages.create(model="glm", messages=[ASKED, *turns], max_tokens=99)
            assert server.engine.prompt.endswith(
                f"So.</think>{written({}, 'look')}<|observation|>{shown}<|assistant|><think>"
            )


def test_an_image_in_a_plain_chat_is_still_refused(server):
    turn = ASKED | {"content": [{"type": "input_image", "image_url": IMAGE}]}
    with pytest.raises(openai.BadRequestError, match="not a multimodal model"):
        respond(server, False, input=[turn])


def texts(kind, *words):
    return [{"type": kind, "text": word} for word in words]


def answer(*parts):
    return {"role": "assistant", "content": list(parts)}


def result(*parts):
    return ASKED | {"content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]}


BILLED = "x-anthropic-billing-header: cch=1\n"
FOUND = {"type": "search_result", "title": "W1", "source": "W2", "content": texts("text", "W3")}
PAPER = {"type": "document", "context": "W4", "source": {"type": "content", "content": "W5"}}
REFUSAL = {"type": "refusal", "refusal": "W3"}
HISTORIES = [
    ("responses", {"input": [ASKED, answer(*texts("output_text", "W1", "W2"), REFUSAL), ASKED]}),
    ("responses", {"input": [ASKED, answer(*texts("input_text", "W4", "W5"))]}),
    *(
        ("responses", {"input": [ASKED, {"type": "reasoning", field: texts(kind, "W1", "W2")}]})
        for field, kind in (("content", "reasoning_text"), ("summary", "summary_text"))
    ),
    ("chat/completions", {"messages": [ASKED, answer() | {"content": "W1", "refusal": "W2"}]}),
    ("messages", {"system": texts("text", f"{BILLED}W1", "W2"), "messages": [ASKED]}),
    ("messages", {"messages": [{"role": "system", "content": f"{BILLED}W1"}, ASKED]}),
    ("messages", {"messages": [ASKED, result(FOUND, PAPER)]}),
]
UNREADABLE = {
    "'function'": {"messages": [ASKED, {"role": "function", "name": "save", "content": "One."}]},
    "'function_call'": {
        "messages": [ASKED, answer() | {"function_call": {"name": "save", "arguments": "{}"}}]
    },
    "functions": {"messages": [ASKED], "functions": [{"name": "save"}]},
}


def prompted(server, route, body):
    """The prompt, or the error."""
    dictate(server)
    body = body | {"model": "glm", "max_tokens": 9}
    sent = server.client.post(f"/v1/{route}", json=body, headers={"Authorization": f"Bearer {KEY}"})
    return server.engine.prompt if sent.is_success else f"{sent.status_code} {sent.text}"


@pytest.mark.parametrize(("route", "body"), HISTORIES)
def test_every_text_of_a_history_reaches_the_prompt(server, route, body):
    prompt = prompted(server, route, body)
    assert re.findall(r"W\d", prompt) == re.findall(r"W\d", json.dumps(body))
    assert prompt.endswith("<think>")
    assert "billing" not in prompt


def test_a_tools_text_stands_apart_from_the_tools_that_it_found(server):
    found = result(*texts("text", "One."), {"type": "tool_reference", "tool_name": "save"})
    prompt = prompted(server, "messages", {"messages": [ASKED, found]})
    assert "<|observation|>save<|observation|>One.<|assistant|>" in prompt


@pytest.mark.parametrize("cause", UNREADABLE)
def test_what_the_template_would_skip_is_refused_by_name(server, cause):
    assert re.match(f"400 .*{cause}", prompted(server, "chat/completions", UNREADABLE[cause]))


def test_a_server_without_parsers_prompts_and_refuses_as_stock_does(server, monkeypatch):
    monkeypatch.setattr(scope, "has_glm_parser", True)  # Puts it back afterwards.
    bare = App(server.engine.model_config.model, parsers=False)
    tokenizer = bare.engine.renderer.tokenizer
    shown = "{{ enable_thinking }}{{ reasoning_effort }}"
    monkeypatch.setattr(tokenizer, "chat_template", shown + TEMPLATE)
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [{"type": "custom", "name": "exec", "format": grammar}]
    wishes = {"thinking": {"type": "disabled"}}, {"reasoning": {"effort": "low"}}
    requests = [
        *HISTORIES,
        *(("chat/completions", body) for body in UNREADABLE.values()),
        *(("chat/completions", {"messages": [ASKED], **wish}) for wish in wishes),
        ("responses", {"input": "Save.", "tools": tools}),
    ]
    ours = [prompted(bare, *each) for each in requests]
    with activation.bypassed([TURNS.name]):
        assert ours == [prompted(bare, *each) for each in requests]


def outcomes(server, *, synthetic):
    checks = sanity.run_checks(Client(server.url, KEY), synthetic=synthetic)
    return [each.outcome for each in checks if each.name.endswith(("messages", "responses"))]


@pytest.mark.parametrize("off", [[], [TURNS.name]], ids=["patched", "stock"])
def test_verify_passes_sense_and_noise_from_synthetic_weights(server, off):
    call = f"So.</think>{written({'city': 'Lisbon'}, 'get_weather')}<|observation|>"
    with activation.bypassed(off):
        server.engine.text = lambda prompt: "So.</think>23<|user|>" if "23" in prompt else call
        assert outcomes(server, synthetic=False) == ["passed"] * 4
        for noise in (
            "qz xv" * 9,
            "</think>\ufffd zq" * 9,
            "q<tool_call>z<arg_key>" * 9,
            "q<|user|>",
        ):
            server.engine.text = lambda _, noise=noise: noise
            assert outcomes(server, synthetic=True) == ["passed"] * 2 + ["not applicable"] * 2


@pytest.mark.parametrize(("city", "result"), [("Oslo", "23"), ("Lisbon", "9")])
def test_verify_fails_a_wrong_call_or_an_unread_result(server, city, result):
    call = f"So.</think>{written({'city': city}, 'get_weather')}<|observation|>"
    server.engine.text = lambda prompt: f"So.</think>{result}<|user|>" if "23" in prompt else call
    assert outcomes(server, synthetic=False) == ["passed"] * 2 + ["failed"] * 2
