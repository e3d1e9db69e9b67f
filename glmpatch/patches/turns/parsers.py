"""Subclasses of vLLM's parsers for GLM, for the API server.

The engine's own parser, which decides where a grammar starts, stays stock.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.parser.abstract_parser import DelegatingParser
from vllm.parser.engine.events import EventType, SemanticEvent
from vllm.parser.engine.parser_engine_config import ParserState
from vllm.parser.engine.registered_adapters import Glm47MoeParserReasoningAdapter
from vllm.parser.glm47_moe import ARG_VALUE_END, Glm47MoeParser
from vllm.tool_parsers import utils
from vllm.tool_parsers.glm47_moe_tool_parser import Glm47MoeModelToolParser

from glmpatch.patches.turns import TURNS, scope
from glmpatch.patches.turns.schemas import Arguments
from glmpatch.patches.turns.tags import KEY_MARK, MENTIONED_END, TagReader
from glmpatch.patches.turns.thinking import with_one_switch
from glmpatch.patching import receipts

# The third stop token, <|observation|>, asks for a tool's result and ends no answer.
_ANSWER_ENDS = ("<|user|>", "<|endoftext|>")
_KEY_MARKS = re.compile(rf"{KEY_MARK}\d+\.")


class _Pass(Glm47MoeParser):
    """vLLM reads a turn in two passes, one for the reasoning and one for the calls."""

    _streaming_engine_cls = TagReader
    _deferred_content: str

    def __init__(self, *args: Any, schemas: dict[str, Any], **options: Any) -> None:
        super().__init__(*args, **options)
        self._schemas = schemas
        self._known: dict[str, Arguments] = {}
        self._engine.tool_names = schemas.keys()
        convert, extender = self._arg_converter, self._arg_value_extender  # type: ignore[has-type]

        def extend_value(raw: str) -> Callable[[str], str | None] | None:
            extend = extender(raw)
            return (lambda text: _restored(extend(text))) if extend else None

        self._arg_converter = lambda raw, partial: _restored(convert(raw, partial))
        self._arg_value_extender = extend_value

    def extract_content_ids(self, input_ids: list[int]) -> Any:
        # The next pass must find the tags in the text. This step's ids need not match that text,
        # which may have been held since an earlier step, or mention `</think>`.
        return []

    def _events_to_delta(self, events: Any, finished: bool = False) -> Any:
        """vLLM defers text that follows a call. It must not break into the next, or be lost."""
        waiting = ""
        if self._deferred_content and events and events[0].type is EventType.TEXT_CHUNK:
            events = [SemanticEvent(EventType.TEXT_CHUNK, self._deferred_content), *events]
            self._deferred_content = ""  # Later text would overtake it.
        if self._engine.state is ParserState.TOOL_ARGS:
            waiting, self._deferred_content = self._deferred_content, ""
        delta = super()._events_to_delta(events, finished)
        self._deferred_content = waiting + self._deferred_content
        if finished and delta and self._deferred_content.strip():
            delta.content = (delta.content or "") + self._deferred_content
            self._deferred_content = ""
        return delta

    def finish_streaming(self) -> Any:
        # This also puts back the white space that was deferred before a held tag.
        return self._strip_trailing_reasoning(super().finish_streaming())

    def _is_valid_tool_name(self, name: str) -> bool:
        return True  # The reader has decided. An agent tells the model of a wrong name.

    def _arguments(self, name: str) -> Arguments:
        if name not in self._known:
            self._known[name] = Arguments(self._schemas.get(name))
        return self._known[name]

    def _emit_name_delta(self, idx: int, deltas: Any, name: str | None) -> None:
        super()._emit_name_delta(idx, deltas, name)
        slot = self._tool_slots[idx]
        slot.string_keys = self._arguments(slot.name)

    def _fix_arg_types(self, args_json: str, func_name: str) -> str:
        arguments, pairs = self._arguments(func_name), []
        for marked, text in json.loads(args_json).items():
            key = _KEY_MARKS.sub("", marked).strip()
            pairs.append(json.dumps({key: arguments.typed(key, text)}, ensure_ascii=False)[1:-1])
        return f"{{{', '.join(pairs)}}}"


def _restored(text: str | None) -> str | None:
    return text and text.replace(MENTIONED_END, ARG_VALUE_END)


class _ReasoningParser(Glm47MoeParserReasoningAdapter):
    _parser_engine_cls = _Pass


class _ToolParser(Glm47MoeModelToolParser):
    _parser_engine_cls = _Pass


class _TurnParser(DelegatingParser):
    """Tells both passes which tools were offered, and how the turn ended."""

    def __init__(self, tokenizer: Any, tools: Any = None, **options: Any) -> None:
        shown = utils.get_function_tools(tools or [])
        functions = [getattr(each, "function", each) for each in shown]
        schemas = {each.name: each.parameters for each in reversed(functions)}
        options["chat_template_kwargs"] = with_one_switch(options.get("chat_template_kwargs") or {})
        super().__init__(tokenizer, tools, schemas=schemas, **options)
        parsers = (self.reasoning_parser, self.tool_parser)
        self._passes = [each._parser_engine for each in parsers if each is not None]
        self._readers = [each._engine for each in self._passes]
        self._has_started = False

    def _describe(self, request: Any, ids: Sequence[int], *, finished: bool) -> None:
        """With `ignore_eos`, stop tokens end nothing and are no part of the text."""
        stops = not getattr(request, "ignore_eos", False)
        ends = [self._passes[0].vocab.get(token) for token in _ANSWER_ENDS]
        for reader in self._readers:
            if request.tool_choice == "none":
                reader.tool_names = ()
            reader.keeps_control_tokens, reader.is_last_step = stops, finished
            reader.ended_turn = finished and stops and len(ids) > 0 and ids[-1] in ends
        self._has_started = True

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> Any:
        self._describe(request, model_output_token_ids, finished=True)
        reasoning, *rest = super().parse(
            model_output, request, enable_auto_tools, model_output_token_ids
        )
        return None if self._readers[0].answered_in_reasoning else reasoning, *rest

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> Any:
        if finished or not self._has_started:
            self._describe(request, delta_token_ids, finished=finished)
        delta = super().parse_delta(
            delta_text, delta_token_ids, request, prompt_token_ids, finished=finished
        )
        if delta is None or not delta.tool_calls:
            return delta
        if finished:  # What was held back comes as a second entry for the same call.
            delta.tool_calls = _Pass._coalesce_tool_call_deltas(delta.tool_calls)
        if delta.content and delta.tool_calls[0].id is None:
            return _CallThenText.model_construct(delta.model_fields_set, **dict(delta))
        return delta


class _CallThenText(DeltaMessage):
    """A step that ends an open call, and has text that came after it."""


def split_delta(original: Callable[..., Any]) -> Callable[..., Any]:
    """/v1/responses sends a step's text first, which would close the call before its end."""

    def split(delta: Any) -> Any:
        parts = original(delta)
        if isinstance(delta, _CallThenText):
            parts.sort(key=lambda part: not (part.tool_calls and part.tool_calls[0].id is None))
        return parts

    return split


def compose_parser(original: Callable[..., Any]) -> Callable[..., Any]:
    def compose(*args: Any, **kwargs: Any) -> Any:
        stock = original(*args, **kwargs)
        scope.has_glm_parser = (
            stock is not None
            and stock.__bases__ == (DelegatingParser,)
            and stock.reasoning_parser_cls in (Glm47MoeParserReasoningAdapter, None)
            and stock.tool_parser_cls in (Glm47MoeModelToolParser, None)
        )
        if not scope.has_glm_parser:
            return stock

        class Parser(_TurnParser):
            reasoning_parser_cls = stock.reasoning_parser_cls and _ReasoningParser
            tool_parser_cls = stock.tool_parser_cls and _ToolParser
            tool_strict_level = stock.tool_strict_level

        receipts.note(TURNS.name, "parsers", "mended")
        return Parser

    return compose
