"""A log is replayed as it happened: on vLLM's real app, and on a server that has only chat."""

import json
import re
import socket
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest
import uvicorn
from vllm.outputs import CompletionOutput, RequestOutput

import glmpatch
from glmpatch.checkpoint import configs, generated
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import command, streams, workloads
from glmpatch.evaluation.benchmark.results import Results
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import prompts
from glmpatch.evaluation.prompt_file import read_requests
from glmpatch.patches.turns import TURNS, thinking
from glmpatch.patching import activation
from support import agent_log
from support.dictated import App, written
from support.openai_server import serving

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")
SAYS = f"I will look.</think>One moment.{written({'path': 'a.py'}, 'read')}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The engine writes three tokens a step, and stops after SAYS unless it is told not to."""
    activation.activate([TURNS])
    generated.write_folder(
        folder := tmp_path_factory.mktemp("replay"), configs.model_config("tiny")
    )
    app, state = App(str(folder)), SimpleNamespace(seen=[], routes=[], says=SAYS, ends=None)
    tokenizer = state.tokenizer = app.engine.renderer.tokenizer

    async def generate(prompt, sampling, request_id, *args, **kwargs):
        asked = prompt["prompt_token_ids"]
        state.seen.append(SimpleNamespace(ids=asked, salt=prompt.get("cache_salt"), how=sampling))
        goes_on = sampling.ignore_eos or sampling.min_tokens
        left = tokenizer.encode(state.says + " and on" * 300 * bool(goes_on))[: sampling.max_tokens]
        left = left[: 9 if state.ends else None]
        reason = state.ends or ("length" if len(left) == sampling.max_tokens else "stop")
        while left:
            ids, left = left[:3], left[3:]
            end = None if left else reason
            output = CompletionOutput(0, tokenizer.decode(ids), ids, None, None, finish_reason=end)
            yield RequestOutput(request_id, None, asked, None, [output], finished=not left)

    async def noting_routes(scope, receive, send):
        state.routes += [scope["path"]] * (scope["path"] in agent_log.ROUTES)
        await app.client.app(scope, receive, send)

    app.engine.generate = generate
    config = uvicorn.Config(noting_routes, lifespan="off", log_level="error", interface="asgi3")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        state.url, state.decode = f"http://127.0.0.1:{listener.getsockname()[1]}", tokenizer.decode
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield state
        server.should_exit = True
        thread.join()
    glmpatch.activate()


@pytest.fixture
def vllm(served):
    vars(served).update(seen=[], routes=[], says=SAYS, ends=None)
    return served


@pytest.fixture
def own(tmp_path):
    return lambda records: read_requests(agent_log.write(tmp_path / "log.jsonl", records))


def planned(conversations, seed=1, **options):
    (workload,) = workloads.select(["own"], conversations, **{"quick": False} | options)
    return workload, workload.requests(seed, 1.0)


def replayed(server, conversations, **options):
    workload, requests = planned(conversations, **options)
    return streams.send(Client(server.url), requests, workload.users)


def chats(server):
    return [body for route, body in server.requests if route == "/v1/chat/completions"]


def test_each_body_goes_to_its_own_route_with_its_settings_and_its_length(vllm, own):
    answers = replayed(vllm, own(agent_log.records()))
    assert sorted(vllm.routes) == sorted(agent_log.ROUTES * 3)
    assert [each.output_tokens for each in answers] == [40, 48, 56] * 3
    assert sorted(each.input_tokens for each in answers) == sorted(len(s.ids) for s in vllm.seen)
    assert {(each.how.temperature, each.how.top_p) for each in vllm.seen} == {(0.6, 0.95)}
    for number in range(0, 9, 3):
        first, second, third = answers[number : number + 3]
        assert first.chunks[-1] <= second.sent >= first.sent + 0.099
        assert second.chunks[-1] <= third.sent
        assert first.sent >= 0.039 * number / 3
    for text in (vllm.decode(each.ids) for each in vllm.seen):
        assert "Read a file." in text and agent_log.RULES in text and "billing" not in text
    assert sum("<tool_call>amend" in vllm.decode(each.ids) for each in vllm.seen) == 2


def test_every_route_has_a_chunk_for_each_step(vllm, own):
    vllm.says = ""
    answers = replayed(vllm, own(agent_log.records()))
    assert [len(each.chunks) for each in answers] == [14, 16, 19] * 3


def test_with_no_logged_length_an_answer_ends_by_itself(vllm, own):
    bodies = [each["request"] | {"max_tokens": 2000} for each in agent_log.records()[:3]]
    bodies[0].pop("max_completion_tokens")
    answers = replayed(vllm, own(bodies))
    assert sorted(vllm.routes) == sorted(agent_log.ROUTES)
    assert len({each.output_tokens for each in answers}) == 1 and answers[0].output_tokens < 100


@pytest.mark.parametrize("ends", ["abort", "error"])
@pytest.mark.parametrize("route", range(3))
def test_a_broken_answer_fails_the_run_on_every_route(vllm, own, route, ends):
    vllm.ends = ends
    with pytest.raises(GlmpatchError, match=r"1 of 1 requests failed: .* broke off.*your line 1"):
        replayed(vllm, own([agent_log.records()[route]]))


def test_a_run_shares_what_the_log_did_and_nothing_with_another_run(vllm, tmp_path, few_plots):
    log = agent_log.write(tmp_path / "log.jsonl", agent_log.records())
    words = ["--url", vllm.url, "--prompts", log, "--workloads", "own", "--repeats", 2]
    assert command.main([*map(str, words), "--out", str(tmp_path)]) == 0
    runs = defaultdict(list)
    for each in filter(lambda each: each.how.top_p == 0.95, vllm.seen):
        runs[each.salt].append(each.ids)
    assert None not in runs and len(runs) == 3
    _, first, second = map(sorted, runs.values())
    assert first == second and len(first) == 9
    (side,) = Results.load(tmp_path).sides.values()
    assert side.values("own", "output_tokens") == [3 * (40 + 48 + 56)] * 2


def test_the_gate_and_a_server_with_only_chat_get_the_prompt_of_the_own_route(vllm, own):
    conversations, client = own(agent_log.records()), Client(vllm.url)
    replayed(vllm, conversations)
    native = [vllm.decode(each.ids) for each in vllm.seen]
    built = prompts.build(client, conversations)
    gated = [vllm.decode(ids) for name, ids in built.texts.items() if name.startswith("own")]
    assert len(gated) == 3
    # Routes spell a tool's definition in their own ways.
    ends = {text.partition(agent_log.RULES)[2] for text in native}
    assert all(text.count("<tool_response>") == 2 and "Read a file." in text for text in gated)
    assert {text.partition(agent_log.RULES)[2] for text in gated} < ends

    client.is_our_vllm, vllm.seen, vllm.routes = False, [], []
    streams.send(client, planned(conversations)[1])
    assert set(vllm.routes) == {"/v1/chat/completions"}
    assert {vllm.decode(each.ids).partition(agent_log.RULES)[2] for each in vllm.seen} == ends
    assert {(each.how.temperature, each.how.top_p) for each in vllm.seen} == {(0.6, 0.95)}


def test_a_conversation_that_outgrew_the_context_is_gated_as_far_as_it_fits(own):
    log = own([turn("a", 0), turn("a" + " z" * 9000, 1000)])
    with serving(context=4096) as server:
        built = prompts.build(Client(server.url), log)
    assert built.context_needed == 4096 and "not covered (line 2)" in built.notes[-1]


# GLM-5.2 knows one lesser effort. GLM-5.3 knows two, and always thinks.
EFFORTS = {
    "5.2": "{{ 'off' if enable_thinking is false else 'high' if reasoning_effort == 'high' }}",
    "5.3": "{{ reasoning_effort if reasoning_effort in ('low', 'high') }}",
}
SHOWS_ALL = """:{{ tools | tojson }}{% for turn in messages %}<|user|>{{ turn.role }}:
{{ turn.reasoning_content }}{{ turn.content or '' }}{{ turn.tool_calls }}{% endfor %}<think>"""
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
SHOT = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
HELLO = [{"role": "user", "content": "Hello."}]


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def awkward_bodies():
    """What Codex, Claude Code and others send, and stock refuses or cuts. KEPT marks its text."""
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: KEPT0"}
    custom = {"type": "custom", "name": "exec", "description": "Runs.", "format": grammar}
    late = {"type": "function", "name": "late", "parameters": {}, "defer_loading": True}
    space = {"type": "namespace", "name": "mcp", "description": "KEPT1", "tools": [custom, late]}
    hosted = [{"type": kind} for kind in ("web_search", "local_shell", "tool_search")]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [space]},
        {"role": "user", "content": [*parts("input_text", "Look."), SHOT]},
        {"type": "reasoning", "summary": parts("summary_text", "So.", "KEPT2"), "content": None},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "message", "role": "assistant", "content": parts("output_text", "A.", "KEPT3")},
        {
            "type": "custom_tool_call",
            "call_id": "1",
            "namespace": "mcp",
            "name": "exec",
            "input": "a",
        },
        {
            "type": "custom_tool_call_output",
            "call_id": "1",
            "output": [SHOT, *parts("input_text", "KEPT4")],
        },
        {
            "type": "function_call",
            "call_id": "2",
            "namespace": "mcp",
            "name": "late",
            "arguments": "{}",
        },
        {"type": "function_call_output", "call_id": "2", "output": [SHOT]},
        {"type": "compaction", "encrypted_content": "c2VhbGVk"},
    ]
    yield {"input": items, "tools": [custom, *hosted], "reasoning": {"effort": "medium"}}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [late]}
    yield {"input": HELLO, "tools": [custom, late], "tool_choice": allowed}
    yield {
        "input": HELLO,
        "tools": hosted,
        "tool_choice": hosted[0],
        "reasoning": {"effort": "none"},
    }
    loaded = [
        {"type": "tool_search_call", "call_id": "3", "execution": "client", "arguments": {}},
        {"type": "tool_search_output", "call_id": "3", "execution": "client", "tools": [space]},
    ]
    yield {"input": HELLO + loaded, "tools": [{"type": "tool_search", "execution": "client"}]}

    found = {"type": "search_result", "title": "KEPT5", "content": parts("text", "KEPT6")}
    paper = {"type": "document", "source": {"type": "text", "data": "KEPT7"}}
    uses = [
        {"type": "server_tool_use", "id": "0", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "0", "content": []},
        {"type": "tool_use", "id": "1", "name": "read", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE, found, paper]}
    result["content"].append({"type": "tool_reference", "tool_name": "read"})
    yield agent_log.claude("Look.", []) | {
        "messages": [
            {"role": "user", "content": [IMAGE, IMAGE | {"type": "document"}, paper]},
            {"role": "assistant", "content": uses},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"name": "read", "input_schema": {}}, {"type": "bash_20250124", "name": "bash"}],
        "tool_choice": {"type": "tool", "name": "bash"},
        "output_config": {"effort": "low"},
        "system": parts("text", "x-anthropic-billing-header: cch=1;\nKEPT8"),
    }
    yield {"messages": HELLO, "system": "Be brief.", "thinking": {"type": "disabled"}}
    yield agent_log.chat(
        "Look.", [[{"type": "image_url", "image_url": {"url": SHOT["image_url"]}}]]
    )
    for wish in (
        {"reasoning_effort": "minimal"},
        {"reasoning": {"effort": "high"}},
        {"thinking": {"type": "disabled"}},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"thinking": False}},
    ):
        yield {"messages": HELLO} | wish


@pytest.mark.parametrize("model", EFFORTS)
def test_stock_and_we_make_the_same_prompts_of_a_log(vllm, own, monkeypatch, capsys, model):
    monkeypatch.setattr(vllm.tokenizer, "chat_template", EFFORTS[model] + SHOWS_ALL)
    thinking._known_effort.cache_clear()
    log = own([{"model": "m", "max_tokens": 9} | body for body in awkward_bodies()])
    said, asked = capsys.readouterr().err, []
    for kind in ("input_image", "web_search_call", "compaction", "local_shell", "bash_2", "effort"):
        assert kind in said
    for off in ([], [TURNS.name]):
        with activation.bypassed(off):
            vllm.seen = []
            replayed(vllm, log, users=1)
            asked.append([vllm.decode(each.ids) for each in vllm.seen])
            gated = prompts.build(Client(vllm.url), log).texts
        for texts in (asked[-1], [vllm.decode(gated[n]) for n in gated if n.startswith("own")]):
            assert re.findall(r"KEPT(\d)", texts[0]) == list("010234")
            assert re.findall(r"KEPT(\d)", "".join(texts[1:]))[-5:] == list("87567")
            assert texts[0].count("mcp__exec") == texts[0].count("mcp__late") == 2
    assert asked[0] == asked[1]
    off = "off" if model == "5.2" else "high"
    assert [text.partition(":")[0] for text in asked[0][-5:]] == ["high"] * 2 + [off] * 3


def test_on_other_servers_a_label_keeps_runs_apart(own):
    conversations = own(agent_log.records())
    with serving() as server:
        for seed in (1, 2):
            replayed(server, conversations, seed=seed)
    first, second = chats(server)[:9], chats(server)[9:]
    for opening in (
        lambda chat: chat["messages"][0]["content"],
        lambda chat: chat["tools"][0]["function"]["description"],
    ):
        ((one,), (other,)) = ({opening(chat) for chat in run} for run in (first, second))
        assert one[:14] != other[:14]
    assert not any("cache_salt" in chat for chat in first)


def turn(text, start, **more):
    return {"text": text, "session_id": text[0], "timestamp": start * 1000} | more


def waits(requests):
    return [(round(each.delay, 3), round(each.gap, 3), each.after) for each in requests]


def test_times_and_pauses_are_kept_or_replaced_as_asked(own):
    log = own([turn("b1", 12), turn("a1", 10), turn("a2", 15), turn("a3", 500), turn("c1", 400)])
    workload, requests = planned(log)
    assert (workload.users, waits(requests)) == (None, [(0, 0, None), (0, 5, 0), (2, 0, None)])
    assert "The other 2 lie beyond --duration" in str(workload)
    assert len(planned(log, duration_s=490)[1]) == 5
    workload, requests = planned(log, users=2)
    assert workload.users == 2
    assert waits(requests) == [(0, 0, None), (0, 5, 0), (0, 0, None), (0, 0, None)]

    workload, requests = planned(own(["a"] * 2000), rate=20)
    assert workload.users is None and requests[-1].delay == pytest.approx(100, rel=0.1)
    with pytest.raises(GlmpatchError, match="line 2: it has no time"):
        planned(own([turn("a", 1), {"text": "b"}]))


def test_a_pause_counts_from_the_end_of_the_answer(own):
    def exported(start, end):
        times = {"request_start_ns": 1.8e18 + start * 1e9, "request_end_ns": 1.8e18 + end * 1e9}
        payload = {"messages": [{"role": "user", "content": "Hi"}]}
        return {"metadata": times | {"x_correlation_id": "x"}, "payload": payload}

    assert waits(planned(own([exported(0, 4), exported(7, 9)]))[1]) == [(0, 0, None), (3, 0, 0)]


@pytest.mark.parametrize(
    "records",
    [
        [{"turns": [{"text": "One?", "output_length": 9}, {"texts": ["Two?"], "delay": 20}]}],
        [
            {"session_id": 0, "text_input": "One?", "output_length": 9},
            {"session_id": 0, "text_input": "Two?", "delay": 20},
        ],
    ],
)
def test_aiperfs_turns_add_to_their_conversation(own, records):
    with serving() as server:
        first, second = replayed(server, own(records))
    one, two = chats(server)
    assert [each["role"] for each in two["messages"]] == ["user", "assistant", "user"]
    assert two["messages"][0] == one["messages"][0] and two["messages"][2]["content"] == "Two?"
    assert len(two["messages"][1]["content"]) == first.output_tokens == 9
    assert second.sent >= first.chunks[-1] + 0.02


def test_a_mooncake_trace_shares_the_blocks_that_it_names(own):
    trace = [
        {"input_length": 1100, "output_length": 5000, "hash_ids": [0, 1, 2]},
        {"input_length": 700, "output_length": 3, "hash_ids": [0, 3]},
        {"input_length": 30, "output_length": 3, "extra": {"temperature": 1}},
    ]
    with serving() as server:
        replayed(server, own(trace), users=1)
    texts = [chat["messages"][0]["content"].partition("\n")[2] for chat in chats(server)]
    assert list(map(len, texts)) == [1100, 700, 30]
    assert texts[0][:512] == texts[1][:512] and texts[0][512:550] != texts[1][512:550]
    asked = [
        (chat["max_tokens"], chat["ignore_eos"], chat["temperature"]) for chat in chats(server)
    ]
    assert asked == [(5000, True, 0), (3, True, 0), (3, True, 1)]


def test_what_is_not_the_request_stays_at_home(own):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "api_key": "SECRET"}
    with serving() as server:
        replayed(server, own([{"headers": {"x-api-key": "SECRET"}, "body": body}]))
    (chat,) = chats(server)
    assert "SECRET" not in json.dumps(chat) and "temperature" not in chat


def test_the_long_agents_reach_128k_and_overflow_a_nodes_cache():
    (workload,) = workloads.select(["agent-128k"], [], quick=False)
    last = workload.requests(1, 1.0)[workload.turns - 1 :: workload.turns]
    lengths = [sum(len(each["content"]) for each in request.messages) for request in last]
    assert set(lengths) == {128 * 1024} and len(lengths) == workload.concurrency
    assert sum(length - workload.shared_tokens for length in lengths) > 2_900_000
