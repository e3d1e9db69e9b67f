"""Puts the token cache behind vLLM's renderer.

vLLM attaches a request's `cache_salt` only after tokenising it. So the salt travels there inside
the `TokenizeParams`, and a call that comes by any other way finds no cache.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm.renderers.hf import HfRenderer
from vllm.renderers.params import TokenizeParams

from glmpatch.patches.token_cache import TOKEN_CACHE
from glmpatch.patches.token_cache.cache import Salts, TokenCache
from glmpatch.patches.token_cache.splitting import MIN_PIECE, InexactSplitError
from glmpatch.patching import receipts
from glmpatch.patching.features import Features

_MIN_TEXT = 4 * MIN_PIECE
_PLAIN_OPTIONS = {"add_special_tokens", "truncation", "max_length"}

_caches: WeakKeyDictionary[Any, TokenCache | None] = WeakKeyDictionary()
_only_counting = ContextVar("only_counting", default=False)


@dataclass(frozen=True)
class _CachedParams(TokenizeParams):
    cache: TokenCache | None = None
    salt: str | None = None


def _unsupported_reason(renderer: Any) -> str | None:
    if not isinstance(renderer, HfRenderer):
        return f"{type(renderer).__name__} tokenises in its own way"
    return Features.from_vllm_config(renderer.config).refusal(TOKEN_CACHE.unsupported)


def _open_cache(renderer: Any) -> TokenCache | None:
    if (reason := _unsupported_reason(renderer)) is None:
        try:
            cache = TokenCache(renderer.tokenizer)
        except InexactSplitError as error:
            reason = str(error)
        else:
            receipts.note(TOKEN_CACHE.name, "counts", cache.counts)
            return cache
    receipts.declined(TOKEN_CACHE.name, reason)
    return None


def _with_cache(renderer: Any, params: Any, options: dict[str, Any]) -> Any:
    if renderer not in _caches:  # vLLM's warm-up comes here, before the server is ready.
        _caches[renderer] = _open_cache(renderer)
    # Routes that only count tokens take no salt, and must not publish a salted client's text.
    unsalted_route = options.get("skip_mm_cache") or _only_counting.get()
    if (cache := _caches[renderer]) is None or unsalted_route or type(params) is not TokenizeParams:
        return params
    values = {field.name: getattr(params, field.name) for field in fields(params)}
    salt = (options.get("prompt_extras") or {}).get("cache_salt")
    return _CachedParams(**values, cache=cache, salt=salt)


def render_chat(original: Callable[..., Any]) -> Callable[..., Any]:
    def render(
        renderer: Any, conversations: Any, chat_params: Any, tok_params: Any = None, **options: Any
    ) -> Any:
        params = _with_cache(renderer, tok_params or renderer.default_chat_tok_params, options)
        return original(renderer, conversations, chat_params, params, **options)

    return render


def render_cmpl(original: Callable[..., Any]) -> Callable[..., Any]:
    def render(renderer: Any, prompts: Any, tok_params: Any = None, **options: Any) -> Any:
        params = _with_cache(renderer, tok_params or renderer.default_cmpl_tok_params, options)
        return original(renderer, prompts, params, **options)

    return render


def count_tokens(original: Callable[..., Any]) -> Callable[..., Any]:
    async def count(*args: Any, **kwargs: Any) -> Any:
        before = _only_counting.set(True)
        try:
            return await original(*args, **kwargs)
        finally:
            _only_counting.reset(before)

    return count


def tokenize_prompt(original: Callable[..., Any]) -> Callable[..., Any]:
    def tokenize(tokenizer: Any, prompt: Any, params: Any, **options: Any) -> Any:
        if isinstance(params, _CachedParams) and params.cache:
            salts = params.salt, prompt.get("cache_salt")
            tokenizer = partial(_encode, tokenizer, params.cache, salts)
        return original(tokenizer, prompt, params, **options)

    return tokenize


def _encode(tokenizer: Any, cache: TokenCache, salts: Salts, text: str, **options: Any) -> Any:
    """What `tokenizer(text, **options)` gives, as far as vLLM reads it."""
    limit = options["max_length"] if options["truncation"] else None
    if (
        len(text) < _MIN_TEXT
        or not options.keys() <= _PLAIN_OPTIONS
        or (options["add_special_tokens"] and tokenizer.num_special_tokens_to_add())
    ):
        return tokenizer(text, **options)
    ids = cache.encode(text, salts)
    if limit is not None and len(ids) > limit:
        ids = ids[len(ids) - limit :] if tokenizer.truncation_side == "left" else ids[:limit]
    return {"input_ids": ids}
