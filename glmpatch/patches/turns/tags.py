"""Tells GLM's tags from text that mentions them, by what follows.

Remove when vLLM's state machine for GLM looks ahead, and ends an unclosed `<think>` as an answer.
"""

import re
from collections import deque
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, NamedTuple
from uuid import uuid4

from vllm.parser.engine.events import EventType, SemanticEvent
from vllm.parser.engine.parser_engine_config import ParserState
from vllm.parser.engine.streaming_parser_engine import StreamingParserEngine
from vllm.parser.engine.token_id_scanner import DROP_TERMINAL
from vllm.parser.glm47_moe import ARG_VALUE_END

# Stands for a mentioned `</arg_value>` while vLLM's converter, which would end there, reads it.
MENTIONED_END = uuid4().hex
# Ends each key, with a number. Else a repeated key would replace a value that was streamed.
KEY_MARK = uuid4().hex

_TEXT = "TEXT"
_CALL, _CALL_END = "TOOL_START", "TOOL_END"
_KEY, _KEY_END = "ARG_KEY_START", "ARG_KEY_END"
_VALUE, _VALUE_END = "ARG_VALUE_START", "ARG_VALUE_END"
_SEQUELS = ([_KEY, _TEXT, _KEY_END, _VALUE], [_CALL_END, _CALL])
_SEQUEL_PIECES = 64  # A sequel is looked for in this many, as a key may come in several.
_NAME = re.compile(r"[\w.:/-]{0,128}")
_NAME_PIECES = 256
_OPEN_QUOTE = re.compile(r"""(?<![^\s(\[=])([`'"])[^`'"\n]*\Z""")
_IN_SENTENCE = re.compile(r"\w \Z")


class _Piece(NamedTuple):
    kind: str
    text: str
    tokens: int


class TagReader(StreamingParserEngine):
    """Holds a doubtful tag back, with all that follows it, until its meaning is known."""

    tool_names: Collection[str] = ()
    ended_turn = False  # The model stopped of its own accord.
    is_last_step = True  # vLLM also calls `finish` where the reasoning ends.
    keeps_control_tokens = True

    def reset(self, initial_state: ParserState | None = None) -> None:
        super().reset(initial_state)
        self.answered_in_reasoning = False
        self._held: deque[_Piece] = deque()
        self._releasing = False
        self._reasoning: list[str] = []
        self._begun: ParserState | None = None  # The last state with more than white space.
        self._last = _TEXT
        self._before, self._backticks = "", 0  # Of the text since a tag: its end, and a count.
        self._keys = 0
        self._open_values = 0  # Over 1 inside a value that quotes an argument.
        self._search = (1, 0, _TEXT)  # Where a search goes on: place, open values, last kind.

    def feed(self, delta_text: str, delta_token_ids: Sequence[int]) -> Any:
        events = super().feed(delta_text, delta_token_ids)
        # A call that `finish` released would come too late for the pass that reads calls.
        return [*events, *self._release_all()] if self.is_last_step and self._held else events

    def _release_all(self) -> list[SemanticEvent]:
        events: list[SemanticEvent] = self._process_scanner_items(self._scanner.flush_pending())
        events += self._process_lex_tokens(self._lexer.flush()) + self._release(finished=True)
        self._record_reasoning_tokens(events)
        return events

    def finish(self) -> list[SemanticEvent]:
        events = self._release_all()
        if self.ended_turn and self.state is ParserState.REASONING is self._begun:
            self.answered_in_reasoning = True
            events.append(SemanticEvent(EventType.TEXT_CHUNK, "".join(self._reasoning)))
        return [*events, *super().finish()]

    def _on_terminal(self, terminal: str, value: str, token_count: int = 0) -> Any:
        self._held.append(_Piece(terminal, value, token_count))
        return self._release(finished=False)

    def _emit_for_state(self, text: str, token_count: int = 0) -> Any:
        if self._held and not self._releasing:
            return self._on_terminal(_TEXT, text, token_count)
        if text.strip():
            self._begun, self._last = self.state, _TEXT
        self._before = (self._before + text)[-80:]
        self._backticks += text.count("`")
        if self.state is ParserState.REASONING:
            self._reasoning.append(text)
        return super()._emit_for_state(text, token_count)

    def _release(self, *, finished: bool) -> list[SemanticEvent]:
        events: list[SemanticEvent] = []
        self._releasing = True
        while self._held and (mentions := self._mentions(finished)) is not None:
            for _ in range(mentions or 1):
                events += self._pass(self._held.popleft(), as_text=mentions > 0)
            self._search = (1, 0, _TEXT)
        self._releasing = False
        return events

    def _pass(self, piece: _Piece, *, as_text: bool) -> Any:
        kind, text, tokens = piece
        if kind == _TEXT:
            return self._emit_for_state(text, tokens)
        events: list[SemanticEvent] = []
        if self.state is ParserState.TOOL_ARGS:
            if kind == _VALUE and self._last == _KEY_END:
                self._open_values += 1
            elif kind == _KEY_END and not as_text:
                self._keys += 1
                text = f"{KEY_MARK}{self._keys}.{text}"
            elif kind in (_VALUE_END, _CALL_END) and not as_text:
                is_last = all(p.kind == DROP_TERMINAL or not p.text.strip() for p in self._held)
                if kind == _CALL_END and self._open_values and is_last:  # A value's end is missing.
                    events = super()._on_terminal(_VALUE_END, ARG_VALUE_END, 0)
                self._open_values = 0
            elif kind == _VALUE_END:
                self._open_values, text = max(1, self._open_values - 1), MENTIONED_END
        elif kind == _CALL and self.state is ParserState.CONTENT:
            self._begun = self.state
        if as_text:
            events += self._emit_for_state(text, tokens)
        else:
            events += super()._on_terminal(kind, text, tokens)
            self._before, self._backticks = "", 0
        self._last = kind
        return events

    def _mentions(self, finished: bool) -> int | None:
        """How many of the held pieces are text: 0 if the first is a tag, None if it is too soon."""
        kind = self._held[0].kind
        has_begun = self._begun is self.state
        if kind == DROP_TERMINAL:  # Such as <|user|>. The last of all is the stop token.
            if not (has_begun and self.keeps_control_tokens):
                return 0
            goes_on = any(each.text for each in islice(self._held, 1, None))
            return 1 if goes_on or (finished and not self.is_last_step) else _wait(finished)
        if self._open_values:
            return self._mentions_in_value(finished) if kind in (_VALUE_END, _CALL_END) else 1
        if kind == "THINK_START" or (kind == "THINK_END" and self.state is ParserState.CONTENT):
            return int(has_begun or (kind == "THINK_START" and self.state is ParserState.CONTENT))
        if kind == "THINK_END" and (quote := _OPEN_QUOTE.search(self._before)):
            after = next((each.text for each in islice(self._held, 1, None) if each.text), None)
            return _wait(finished) if after is None else int(after[0] == quote[1])
        # After the reasoning, the pass that skips tools hands all to the pass that reads them.
        reads_calls = self.state is ParserState.CONTENT and not self.skip_tool_parsing
        if kind == _CALL and (reads_calls or self.state is ParserState.REASONING):
            return self._mentions_call(finished)
        return int(kind == _TEXT)

    def _mentions_call(self, finished: bool) -> int | None:
        """A call has a name, and goes on with an argument or its end."""
        name, goes_on = "", False
        for kind, text, _ in islice(self._held, 1, _NAME_PIECES):
            if goes_on := kind in (_KEY, _CALL_END):
                break
            if kind == _TEXT:
                name += text
            elif kind != DROP_TERMINAL:
                return 1
        name = name.strip()
        is_offered = name in self.tool_names and not self._seems_quoted()
        if not any(_NAME.fullmatch(name) or each.startswith(name) for each in self.tool_names):
            return 1
        if goes_on and is_offered and self.state is ParserState.CONTENT:
            return 0
        if goes_on:
            return self._quotes_call(is_offered, finished) if name else 1
        if not finished:
            return 1 if len(self._held) > _NAME_PIECES else None
        was_cut_short = is_offered and self.state is ParserState.CONTENT and not self.ended_turn
        return int(not was_cut_short)

    def _seems_quoted(self) -> bool:
        """In an answer's code, quotes or sentence, a call is as doubtful as one to another tool."""
        is_inside = _OPEN_QUOTE.search(self._before) or _IN_SENTENCE.search(self._before)
        return self.state is ParserState.CONTENT and bool(is_inside or self._backticks % 2)

    def _quotes_call(self, is_offered: bool, finished: bool) -> int | None:
        """A call is a draft if the reasoning ends after it, and an answer follows.

        A call to a tool that was not offered is real only if the model then waits for a result.
        """
        start, opened, last = self._search
        for place in range(start, len(self._held)):
            kind, text, _ = self._held[place]
            if not text.strip() or kind == DROP_TERMINAL:
                continue
            ends_reasoning = last == "THINK_END" and self.state is ParserState.REASONING
            text_follows = last == _CALL_END and kind != _CALL
            if not opened and ends_reasoning:  # All at once, or each later draft would search too.
                return next(i for i in range(place - 1, 0, -1) if self._held[i].kind == last)
            if not opened and text_follows and not is_offered:
                return 1
            opened = max(0, opened + (kind == _VALUE and last == _KEY_END) - (kind == _VALUE_END))
            last = kind
        self._search = (len(self._held), opened, last)
        if not finished:
            return None
        if is_offered:
            return int(self.ended_turn and (opened > 0 or last == "THINK_END"))
        return int(self.ended_turn or last != _CALL_END)

    def _mentions_in_value(self, finished: bool) -> int | None:
        """An end is real if the format goes on from it, or if no later one can end the value."""
        if self._held[0].kind == _VALUE_END and self._open_values == 1:
            sequel: list[str] = []
            for kind, text, _ in islice(self._held, 1, _SEQUEL_PIECES):
                if text.strip() and not (kind == _TEXT and sequel[-1:] == [_TEXT]):
                    sequel.append(kind)
                    if sequel in _SEQUELS:
                        return 0
                    if len(sequel) == len(_SEQUELS[0]):
                        break
        return self._spare_end() or _wait(finished)

    def _spare_end(self) -> int | None:
        """The place of the first later `</arg_value>` that closes no later argument."""
        start, opened, last = self._search
        for place in range(start, len(self._held)):
            kind, text, _ = self._held[place]
            opened += (kind == _VALUE and last == _KEY_END) - (kind == _VALUE_END)
            if opened < 0:
                return place
            last = kind if text.strip() else last
        self._search = (len(self._held), opened, last)
        return None


def _wait(finished: bool) -> int | None:
    """For a tag that is real unless more text shows otherwise."""
    return 0 if finished else None
