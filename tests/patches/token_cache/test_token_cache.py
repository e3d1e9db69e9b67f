"""The cache behind vLLM's real renderer, against the same renderer unpatched."""

import asyncio
import gc
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.renderers.params import TokenizeParams

import glmpatch
from bench.frontend import front_end
from glmpatch.patches.token_cache import TOKEN_CACHE, adapter, splitting
from glmpatch.patches.token_cache.cache import TokenCache
from glmpatch.patching import activation, builtin, receipts
from glmpatch.serving.at_work import at_work
from glmpatch.serving.status import receipt_lines
from support.launcher_channel import launcher_node

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")
CONTEXT = 20_000
MODELS = [
    "GLM's format",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",  # Unigram, a normaliser, and an end token of its own
    "MODEL_PATH",
]
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module", autouse=True)
def only_this_patch():
    activation.activate([TOKEN_CACHE], [builtin.RECEIPTS])
    yield
    glmpatch.activate()


@pytest.fixture(scope="module")
def synthetic(model_folder):
    return front_end(model_folder("synthetic"), CONTEXT, renderer_num_workers=4)


@pytest.fixture
def server(synthetic):
    adapter._caches.pop(synthetic.renderer, None)
    return synthetic


def counts(server):
    return dict(adapter._caches[server.renderer].counts)


def chat(server, messages, *, skip_mm_cache=False, **fields):
    request = ChatCompletionRequest(messages=json.loads(json.dumps(messages)), **fields)
    return server.render_chat(request, skip_mm_cache=skip_mm_cache)


def outcome(call):
    """All that the engine would get, or the client's error."""
    try:
        result = asyncio.run(call())
    except VLLMValidationError as error:
        return str(error)
    (prompt,) = result[1] if isinstance(result, tuple) else result
    return prompt | {"arrival_time": None}


def assert_as_stock(server, call):
    ours = outcome(call)
    with pytest.MonkeyPatch.context() as stock:
        # With no cache, vLLM's code gets its own arguments and its own tokenizer.
        stock.setitem(adapter._caches, server.renderer, None)
        assert ours == outcome(call)
    return ours


def conversation(turns, seed=0):
    pick = random.Random(seed)
    return [
        {"role": role, "content": "".join(pick.choices("abcde \n", k=1500))}
        for _ in range(turns)
        for role in ("user", "assistant")
    ]


def texts(tokenizer):
    added = sorted(token.content for token in tokenizer.added_tokens_decoder.values())[:40]
    typed = st.sampled_from(added)
    halves = st.builds(lambda text, n: text[:n] if n > 0 else text[n:], typed, st.integers(-6, 6))
    awkward = [
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "'s",
        "1234",
        "e\u0301",
        "\u0301",
        "你好",
        "👩‍👩‍👧",
        "\0",
    ]
    words = st.text(max_size=8) | typed | halves | st.sampled_from([*awkward, "مرحبا", "def f(x):"])
    return st.lists(words, max_size=8).map("".join)


def messages_of(text):
    call = st.builds(
        lambda value: {
            "id": "1",
            "type": "function",
            "function": {"name": "read", "arguments": json.dumps({"path": value})},
        },
        text,
    )
    return st.one_of(
        st.fixed_dictionaries({"role": st.sampled_from(["user", "system"]), "content": text}),
        st.fixed_dictionaries(
            {"role": st.just("assistant"), "content": text},
            optional={"reasoning": text, "tool_calls": st.lists(call, min_size=1, max_size=2)},
        ),
        st.fixed_dictionaries(
            {"role": st.just("tool"), "tool_call_id": st.just("1"), "content": text}
        ),
    )


LIMITS = {
    "add_special_tokens": st.booleans(),
    "truncate_prompt_tokens": st.just(-1) | st.integers(1, 300),
    "truncation_side": st.sampled_from(["left", "right"]),
}
OPTIONS = LIMITS | {
    "cache_salt": st.sampled_from(["a", "b"]),
    "tools": st.just([TOOL]),
    "echo": st.booleans(),
    "add_generation_prompt": st.booleans(),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_ids_are_exactly_stocks(model, model_folder, monkeypatch):
    server = front_end(model_folder(model), CONTEXT)
    text = texts(server.renderer.tokenizer)
    message = messages_of(text)
    # Short pieces bring many cuts into a short conversation.
    monkeypatch.setattr(splitting, "MIN_PIECE", 5)
    monkeypatch.setattr(adapter, "_MIN_TEXT", 1)

    @settings(max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def converse(data):
        history = [{"role": "user", "content": data.draw(text)}]
        for _ in range(4):
            # Mostly a new turn; else an edit, or a deletion, anywhere.
            start = data.draw(st.just(len(history)) | st.integers(1, len(history)))
            history[start : start + 1] = data.draw(st.lists(message, max_size=3))
            fields = data.draw(st.fixed_dictionaries({}, optional=OPTIONS))
            assert_as_stock(server, lambda f=fields: chat(server, history, tool_choice="none", **f))
        prompt = {"prompt": "".join(each["content"] for each in history)}
        params = TokenizeParams(CONTEXT, **data.draw(st.fixed_dictionaries({}, optional=LIMITS)))
        assert_as_stock(server, lambda: server.renderer.render_cmpl_async([prompt], params))

    converse()
    assert min(counts(server).values()) > 0


def test_only_the_new_turn_is_tokenised(server):
    history = conversation(6)
    assert_as_stock(server, lambda: chat(server, history[:-1]))
    before = counts(server)
    ids = assert_as_stock(server, lambda: chat(server, history))["prompt_token_ids"]
    reused, new = (counts(server)[name] - before[name] for name in ("reused_tokens", "new_tokens"))
    assert reused + new == len(ids)
    assert new < 1.2 * len(ids) / len(history)


def test_too_long_a_prompt_is_refused_as_in_stock(server):
    history = conversation(30)
    assert "maximum context length" in assert_as_stock(server, lambda: chat(server, history))


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_takes_the_tokenizers_own_side(server, side):
    tokenizer = AutoTokenizer.from_pretrained(server.model_config.model, truncation_side=side)
    text, cache = (
        tokenizer.apply_chat_template(conversation(2), tokenize=False),
        TokenCache(tokenizer),
    )
    for limit in (0, 1, 2000):
        options = {"truncation": True, "max_length": limit, "add_special_tokens": False}
        ids = adapter._encode(tokenizer, cache, (), text, **options)["input_ids"]
        assert ids == tokenizer(text, **options)["input_ids"]
        assert len(ids) == limit < cache.counts["new_tokens"]


def test_the_offline_api_and_offsets_are_served_too(server):
    prompt, renderer = (
        {"prompt": "<|user|>".join(word * 1000 for word in ("a ", "b ", "c "))},
        server.renderer,
    )
    (first,), (second,) = (renderer.render_cmpl([prompt]) for _ in range(2))
    assert first["prompt_token_ids"] == renderer.tokenizer.encode(prompt["prompt"])
    assert first["prompt_token_ids"] == second["prompt_token_ids"]
    assert counts(server)["reused_tokens"] == len(second["prompt_token_ids"])
    params = TokenizeParams(CONTEXT, return_token_offsets=True)
    found = assert_as_stock(server, lambda: renderer.render_cmpl_async([prompt], params))
    assert len(found["prompt_token_offsets"]) == len(found["prompt_token_ids"])


def test_salts_share_nothing(server):
    history = conversation(2)
    for salt in ("a", "b", None):
        asyncio.run(chat(server, history, cache_salt=salt))
    text = outcome(lambda: chat(server, history, cache_salt="c"))["prompt"]
    server.renderer.render_cmpl([{"prompt": text, "cache_salt": "d"}])
    assert counts(server)["reused_tokens"] == 0
    asyncio.run(chat(server, history, cache_salt="b"))
    assert counts(server)["reused_tokens"] > 0


def test_routes_that_take_no_salt_leave_nothing_behind(server):
    history = conversation(2)
    asyncio.run(chat(server, history, skip_mm_cache=True))  # as /tokenize does
    counted = adapter.count_tokens(chat)
    asyncio.run(counted(server, history))
    assert counts(server) == {"reused_tokens": 0, "new_tokens": 0, "bytes": 0}


def test_concurrent_requests_get_their_own_ids_from_a_cache_that_thrashes(server):
    tokenizer = server.renderer.tokenizer
    cache = TokenCache(tokenizer, max_bytes=40_000)
    chats = [conversation(turns, seed) for seed in range(4) for turns in (1, 2, 3)] * 4
    prompts = [tokenizer.apply_chat_template(each, tokenize=False) for each in chats]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda text: cache.encode(text, (None,)), prompts))
    assert found == [tokenizer.encode(text) for text in prompts]
    assert cache.counts["reused_tokens"] + cache.counts["new_tokens"] == sum(map(len, found))


@pytest.mark.parametrize("letter", ["a", "😀"])
def test_memory_stays_within_the_bound(server, letter):
    cache = TokenCache(server.renderer.tokenizer, max_bytes=50_000)
    cache.encode("warm", ())
    tracemalloc.start()
    for number in range(60):
        cache.encode(f"<|user|>{number}{letter * 100}", (f"salt {number}" * 20,))
    assert len(cache.encode("\n" * 11_000, ())) == 11_000  # larger than the whole cache
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 25_000 < held < 55_000


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda renderer: (renderer, "unchanged", True), "token_cache: at work"),
        (
            lambda renderer: (renderer.tokenizer, "split_special_tokens", True),
            "token_cache: idle: the tokenizer reads special tokens as plain text",
        ),
        (
            lambda renderer: (renderer.config.cache_config, "enable_prefix_caching", False),
            "token_cache: idle: --no-enable-prefix-caching is not supported",
        ),
        (
            lambda renderer: (renderer.model_config, "enable_prompt_embeds", True),
            "token_cache: idle: --enable-prompt-embeds is not supported",
        ),
    ],
)
def test_the_api_server_leaves_a_receipt_by_its_warm_up(server, change, line, monkeypatch):
    receipts.clear()
    monkeypatch.setattr(*change(server.renderer), raising=False)
    with launcher_node() as node:
        server.warmup()
    left = node.receipts()
    assert at_work(left).lines() == [line]
    assert receipt_lines(left)[0].startswith("token_cache [API server 0]: applied")
