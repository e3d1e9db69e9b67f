import hashlib
import json
import tracemalloc

import pytest

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import prompt_file
from glmpatch.evaluation.benchmark import conditions
from glmpatch.evaluation.prompt_file import MAX_BYTES, read_requests
from glmpatch.evaluation.request_bodies import as_chat, history, texts_in
from support import agent_log

PROMPTS = ["Café, “quoted”", "渡船 \u2028 goes on", "  indented {x}"]
FORMS = {
    "p.txt": "\n\n".join(PROMPTS),
    "p.jsonl": "\n".join(json.dumps({"prompt": p}, ensure_ascii=False) for p in PROMPTS),
    "p.jsonl.txt": "\n".join(json.dumps({"Text": p, "id": 1}) for p in PROMPTS) + "\n\n",
    "p.json": json.dumps(PROMPTS, indent=2),
    "array.txt": json.dumps(PROMPTS, indent=2),
    "p.csv": "id;Prompt\n" + "".join(f'{n};"{p}"\n;\n' for n, p in enumerate(PROMPTS)),
}


def text_of(prompt):
    return "\n\n".join(text for turn in prompt.turns for text in texts_in(history(turn.body())))


def read_prompts(path):
    return [text_of(prompt) for prompt in read_requests(path)]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, name, newline, encoding):
    path = tmp_path / name
    path.write_bytes(FORMS[name].replace("\n", newline).encode(encoding))
    assert read_prompts(path) == PROMPTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"ask": "b", "id": 2}', "line 2: .* keys here are: ask, id"),
        (b'[{"prompt": "a"}, {"prompt": 3}]', "line 1, item 2: expected a string"),
        (b'{"messages": [{"role": "critic", "content": "a"}]}', "unknown role critic"),
        (b'{"messages": ["a"]}', "malformed"),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "only text"),
        (b'{"turns": [{"role": "system", "text": "a"}]}', "must be the user's"),
        (b'{"text": "a", "image": "a.png"}', "only text"),
        (b'{"model": "m", "input": "a", "previous_response_id": "r"}', "history is not in the log"),
        (b'{"input_length": 521, "hash_ids": [1, 2, 3]}', "512 tokens each"),
        (b'{"system": "Be brief.", "prompts": ["a"]}', "keys here are: system, prompts"),
        (b'{"prompt": "a", "Prompt": "b"}', "one would be lost"),
        (b'{"prompt": "a", "temperature": "0,7"}', "write temperature in digits"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b"PK\x03\x04\0\0\0\0", "no text file"),
        (b'"one prompt"\n"and a\0 next"', "line 2 holds a NUL"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    path = tmp_path / "p.jsonl"
    path.write_bytes(content)
    with pytest.raises(GlmpatchError, match=message):
        read_prompts(path)


CHINESE = "请介绍一下北京。"


def written(tmp_path, content, name="p.txt"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("other", [b"caf\xe9\n", CHINESE.encode()[:-1], CHINESE.encode("gbk")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_what_is_not_utf_8_is_refused_with_its_line(tmp_path, encoding, other):
    with pytest.raises(GlmpatchError, match="line 6: this is not UTF-8"):
        read_prompts(written(tmp_path, (f"{CHINESE}\n" * 5).encode(encoding) + other))


@pytest.mark.parametrize(
    "line",
    [
        "Hi",
        '<meta charset="gb18030"> 你好 é',
        "é",
        "½ Größe?",
        "Explain ∑∫√∞≠≤",
        "🍐🚢 → ✓✓ ±½ °°",
        "x = {a: [1, 2]} || ~$#@! \x1b[0m ñ",
        "混ぜたText и ещё ΑΒΓ עברית",
        '["b", "a"] is to be sorted',
    ],
)
def test_odd_but_sound_utf_8_stays_as_it_is(tmp_path, line):
    assert read_prompts(written(tmp_path, line + "\n")) == [line]


def test_a_table_keeps_a_prompt_of_several_lines_whole(tmp_path):
    assert read_prompts(written(tmp_path, 'prompt\n"a,\nb"\nc; d\n', "p.csv")) == ["a,\nb", "c; d"]
    with pytest.raises(GlmpatchError, match="line 2 has more cells"):
        read_prompts(written(tmp_path, "prompt\nHello, world\n", "p.csv"))
    with pytest.raises(GlmpatchError, match=r'no column is named "prompt" in .* No header'):
        read_prompts(written(tmp_path, "No header\nhere\n", "p.csv"))


def test_a_spreadsheets_total_is_no_request(tmp_path):
    with pytest.raises(GlmpatchError, match="line 3 adds up"):
        read_prompts(written(tmp_path, "prompt,output_length\nHello,9\nTotal,9\n", "p.csv"))
    assert read_prompts(written(tmp_path, "prompt\nTotal\n", "p.csv")) == ["Total"]


@pytest.mark.parametrize("role", ["user", "USER", " User "])
def test_a_roles_spelling_does_not_change_the_route(tmp_path, role):
    body = {"model": "m", "system": "Be brief.", "messages": [{"role": role, "content": "Hi"}]}
    (found,) = read_requests(written(tmp_path, json.dumps(body), "p.jsonl"))
    assert (found.route, found.body()["messages"][0]["role"]) == ("/v1/messages", "user")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "p.txt").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(GlmpatchError, match="over 2 GB"):
        read_prompts(path)


FUNCTION = {"name": "ls", "description": "List.", "parameters": {"type": "object"}}
CALL = {"name": "ls", "arguments": '{"path": "."}'}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "List it."},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call_2_0", "type": "function", "function": CALL}],
        },
        {"role": "tool", "content": "a.py", "tool_call_id": "call_2_0"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
CHATS = {
    "fine-tuning": CHAT | {"messages": [*CHAT["messages"], {"role": "assistant", "content": "1"}]},
    "batch": {"custom_id": "1", "url": "/v1/chat/completions", "body": CHAT},
    "log": {"time": 0, "request": json.dumps(CHAT), "response": {}},
    "sharegpt": {
        "system": "Be brief.",
        "conversations": [
            {"from": "human", "value": "List it."},
            {"from": "function_call", "value": '{"name": "ls", "arguments": {"path": "."}}'},
            {"from": "observation", "value": "a.py"},
            {"from": "gpt", "value": "One file."},
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "List it."}]},
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "call_2_0", **CALL},
            {"type": "function_call_output", "call_id": "call_2_0", "output": "a.py"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "List it."},
            {
                "role": "assistant",
                "content": [
                    {"type": "tool_use", "id": "call_2_0", "name": "ls", "input": {"path": "."}}
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "call_2_0", "content": "a.py"}],
            },
        ],
        "tools": [{"name": "ls", "description": "List.", "input_schema": FUNCTION["parameters"]}],
    },
}


@pytest.mark.parametrize("layout", CHATS)
def test_a_chat_keeps_its_roles_and_tools(tmp_path, layout):
    record = CHATS[layout]
    for content in (f"{json.dumps(record)}\n" * 2, json.dumps([record] * 2, indent=1)):
        chats = [as_chat(e.route, e.body(), "") for e in read_requests(written(tmp_path, content))]
        assert [{key: chat[key] for key in CHAT} for chat in chats] == [CHAT] * 2


@pytest.mark.parametrize(
    ("record", "text", "max_tokens"),
    [
        ({"prompt": "a", "output_tokens": 7}, "a", 7),
        ({"body": {"prompt": "a", "max_tokens": 7}}, "a", 7),
        ({"question_id": 1, "turns": ["a", "b"]}, "a\n\nb", None),
        ({"question": "a", "choices": ["b", "c"], "answer": 0}, "a\n\nb\nc", None),
        ({"instruction": "a", "input": "b", "output": "c"}, "a\n\nb", None),
        ({"question": [[{"role": "user", "content": "a"}]], "function": [FUNCTION]}, "a", None),
        ([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], "a", None),
        (
            {"query": "a", "context": [{"h": "b", "text": "c"}]},
            'a\n\n{"h": "b", "text": "c"}',
            None,
        ),
        ({"question": "a", "choices": {"text": ["b"], "label": ["A"]}}, "a\n\nb", None),
        ({"prompt": "a", "context": "b"}, "a\n\nb", None),
        ({"prompt": "b, so a", "context": "b", "options": {"seed": 1}}, "b, so a", None),
        ({"instruction": "c", "input": "", "history": [["a", "b"]]}, "a\n\nb\n\nc", None),
        ({"texts": [{"name": "x", "contents": ["a", "b"]}], "output_length": 7}, "a\nb", 7),
        ({"data": [{"session_id": "s", "payloads": [{"prompt": "a"}] * 2}]}, "a\n\na", None),
        ({"prompt": "a", "max_tokens": 9, "response": '{"usage": {"output_tokens": 7}}'}, "a", 7),
        ({"prompt": "a", "method": "GET", "path": "/", "status": 404}, "a", None),
        ({"prompt": "a", "model": "m", "status": "failure"}, "a", None),
        ({"data": [{"problem": "a"}]}, "a", None),
    ],
)
def test_the_layouts_of_evaluation_sets(tmp_path, record, text, max_tokens):
    (prompt,) = read_requests(written(tmp_path, json.dumps(record)))
    assert (text_of(prompt), prompt.output_tokens) == (text, max_tokens)


def test_chats_with_no_user_are_counted_and_left_out(tmp_path, capsys):
    chats = [[], [{"from": "gpt", "value": "a"}], [{"from": "human", "value": "b"}]]
    content = json.dumps([{"conversations": chat} for chat in chats])
    assert read_prompts(written(tmp_path, content)) == ["b"]
    assert "item 1 and 1 more: left out a chat" in capsys.readouterr().err


def test_text_that_is_not_sent_is_named(tmp_path, capsys):
    record = {"id": "q1", "question": "Why?", "passages": ["The tide turned."], "answer": "It did."}
    path = written(tmp_path, json.dumps(record))
    assert read_prompts(path) == ["Why?"]
    assert capsys.readouterr().err == f'{path}, line 1: left out the text under "passages".\n'


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"question": "Which?", "A": "red", "B": "blue"}, "b"),
        ({"prompt": "Why?", "passage": CHINESE}, "passage"),
        ({"prompt": "Why?", "question": "And how?"}, "question"),
        ({"system": "Be brief.", "instructions": "Be kind.", "prompt": "Why?"}, "instructions"),
        ({"messages": [{"role": "user", "content": "Why?", "quote": "It turned."}]}, "quote"),
        ({"note": "See above.", "body": {"prompt": "Why?"}}, "note"),
        ({"turns": [{"text": "Why?", "rules": "Be brief."}]}, "rules"),
    ],
)
def test_text_is_named_wherever_it_is_left_out(tmp_path, capsys, record, key):
    read_requests(written(tmp_path, json.dumps(record)))
    assert f'left out the text under "{key}"' in capsys.readouterr().err


@pytest.mark.parametrize("order", [1, -1])
def test_requests_that_extend_each_other_are_one_conversation(tmp_path, order):
    found = read_requests(agent_log.write(tmp_path / "a.jsonl", agent_log.records()[::order]))
    assert [[turn.route for turn in each.turns] for each in found] == [
        [route] * 3 for route in agent_log.ROUTES
    ]
    assert [turn.output_tokens for each in found for turn in each.turns] == [40, 48, 56] * 3


def test_turns_within_one_tick_of_the_clock_keep_their_order(tmp_path):
    records = [each | {"timestamp": 1777852800} for each in agent_log.records()[::-1]]
    found = read_requests(agent_log.write(tmp_path / "a.jsonl", records))
    assert [turn.output_tokens for each in found for turn in each.turns] == [40, 48, 56] * 3


def test_requests_of_one_session_that_overlapped_do_not_wait_for_each_other(tmp_path):
    records = [
        {"session_id": "s", "prompt": text, "start_time": 2e9 + start, "end_time": 2e9 + end}
        for text, start, end in (("a", 0, 5), ("b", 1, 2), ("c", 6, 7))
    ]
    assert read_prompts(agent_log.write(tmp_path / "a.jsonl", records)) == ["a\n\nc", "b"]


HEADERS = {"authorization": "Bearer SECRET"}
STREAMS = (
    [{"usage": None}, {"usage": {"completion_tokens": 7}}],
    [{"message": {"usage": {"output_tokens": 1}}}, {"usage": {"output_tokens": 7}}, {}],
    [{"response": {"usage": None}}, {"response": {"usage": {"output_tokens": 7}}}],
)


def streamed(events):
    return "".join(f"event: e\r\ndata: {json.dumps(each)}\r\n\r\n" for each in events)


def claude_trace(url, body, status, events):
    request = {"timestamp": 2e9, "method": "POST", "url": url, "headers": HEADERS, "body": body}
    response = {"timestamp": 2e9 + 1, "status_code": status, "body_raw": streamed(events)}
    return {"request": request, "response": response, "logged_at": "2033-05-18T03:33:25Z"}


def mitmproxy(url, body, status, events):
    request = {"method": "POST", "path": url, "headers": HEADERS, "text": json.dumps(body)}
    response = {"status_code": status, "text": streamed(events)}
    return {"request": request | {"timestamp_start": 2e9}, "response": response}


def aiperf(url, body, status, events):
    responses = [{"packets": [{"name": "data", "value": json.dumps(each)}]} for each in events]
    record = {"metadata": {"request_start_ns": 2e18}, "payload": body, "responses": responses}
    return record | {"request_headers": HEADERS, "status": status}


def litellm(url, body, status, events):
    kinds = ("acompletion", "anthropic_messages", "aresponses")
    return {
        "call_type": kinds[agent_log.ROUTES.index(url)],
        "status": "success" if status == 200 else "failure",
        "model": "m",
        "startTime": 2e9,
        "completion_tokens": 7,
        "messages": history(body),
        "model_parameters": {k: v for k, v in body.items() if k not in ("messages", "input")},
    }


@pytest.mark.parametrize("proxy", [claude_trace, mitmproxy, aiperf, litellm])
@pytest.mark.parametrize("api", range(3))
def test_a_proxys_log_gives_the_requests_that_were_answered(tmp_path, capsys, proxy, api):
    body = agent_log.records()[3 + api]["request"]
    (plain,) = read_requests(written(tmp_path, json.dumps(body)))
    expected = capsys.readouterr().err.count("\n") + 1
    records = [proxy(plain.route, body, *answer) for answer in ((529, []), (200, STREAMS[api]))]
    (found,) = read_requests(agent_log.write(tmp_path / "a.jsonl", records))
    assert (found.route, found.body(), found.earlier) == (plain.route, plain.body(), ())
    assert (found.output_tokens, found.exact, found.start_s) == (7, True, 2e9)
    said = capsys.readouterr().err
    assert "line 1: left out a request that failed" in said and said.count("\n") == expected


def test_calls_that_ask_for_no_answer_are_not_sent(tmp_path, capsys):
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    calls = [
        ("/v1/messages/count_tokens?beta=true", chat),
        ("/v1/embeddings", {"model": "m", "input": ["a", "b"]}),
        ("/v1/oauth/token", "refresh_token=SECRET"),
        ("/api/event_logging/batch", {"events": []}),
        ("/v1/messages?beta=true", chat),
    ]
    records = [claude_trace(url, body, 200, []) for url, body in calls]
    records.append({"request": {"method": "GET", "url": "/v1/models", "body": None}})
    assert read_prompts(agent_log.write(tmp_path / "a.jsonl", records)) == ["Hi"]
    assert "line 1 and 4 more: left out a call" in capsys.readouterr().err


@pytest.mark.parametrize(
    "time",
    [1777852800.5, "1777852800500", 1777852800500 * 10**6, "2026-05-04 02:00:00.5+02:00"],
)
def test_a_time_is_read_in_any_unit(tmp_path, time):
    (prompt,) = read_requests(written(tmp_path, json.dumps({"prompt": "a", "timestamp": time})))
    assert prompt.start_s == pytest.approx(1777852800.5, abs=1e-3)


@pytest.mark.parametrize("cell", ["01/02/2026 10:00", "46146.4167"])
def test_a_time_that_is_not_clear_is_named(tmp_path, capsys, cell):
    path = written(tmp_path, f"prompt,timestamp\na,{cell}", "a.csv")
    assert read_requests(path)[0].start_s is None
    assert 'line 2: left out "timestamp"' in capsys.readouterr().err


@pytest.mark.parametrize(
    "layout",
    [
        lambda records: "\n".join(map(json.dumps, records)),
        json.dumps,
        lambda records: json.dumps({"version": 1, "data": records, "more": {}}, indent=1),
    ],
)
def test_a_long_file_is_read_whole_and_never_held_whole(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(prompt_file, "_WINDOW", 2**15)
    texts = [f"{number} 🍐 " + "pear " * 4000 for number in range(200)]
    path = written(tmp_path, content := layout([{"prompt": text} for text in texts]), "a.json")
    tracemalloc.start()
    found = read_requests(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert list(map(text_of, found)) == texts
    assert peak < len(content) / 2
    with pytest.raises(GlmpatchError, match="not valid JSON"):
        read_requests(written(tmp_path, content[:-1], "a.json"))


def test_plain_prompts_keep_the_digest_that_stored_results_have(tmp_path):
    found = conditions.prompts(read_requests(written(tmp_path, FORMS["p.txt"])))
    assert found == hashlib.sha256(json.dumps(PROMPTS).encode()).hexdigest()


def table_with_length(tmp_path, cell):
    return written(tmp_path, f"\ufeffPrompt;Max Tokens\nWhy is the sky blue?;{cell}\n", "p.csv")


@pytest.mark.parametrize(
    ("cell", "max_tokens"),
    [("1280", 1280), ("1280.0", 1280), ("1.28E+03", 1280), ("", None), ("0", None), ("-1", None)],
)
def test_a_length_is_read(tmp_path, cell, max_tokens):
    assert read_requests(table_with_length(tmp_path, cell))[0].output_tokens == max_tokens


@pytest.mark.parametrize("cell", ["n/a", "NaN", "12.5", "64.000", "1,280", "1 280"])
def test_a_length_that_is_not_plain_is_refused(tmp_path, cell):
    with pytest.raises(GlmpatchError, match="line 2: write a length in digits"):
        read_requests(table_with_length(tmp_path, cell))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,Prompt\none,two", "two columns have one name"),
        ("a.jsonl", '{"prompt": "a", "tools": [{"function": "ls"}]}', "tool is malformed"),
        ("a.jsonl", '{"prompt": "a", "tools": [{"function": null}]}', "tool is malformed"),
    ],
)
def test_what_would_be_lost_or_fail_after_a_start_is_refused(tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(GlmpatchError, match=message):
        read_requests(path)
