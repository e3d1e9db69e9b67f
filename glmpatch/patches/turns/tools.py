"""Shows the model the tools of /v1/responses that vLLM drops or refuses.

Remove when vLLM serves custom tools in a namespace or with a grammar, and reports hosted tools.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from openai.types.responses import CustomTool, NamespaceTool
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.tool_parsers.utils import flat_namespace_tool_name, is_client_tool_search

from glmpatch.patches.turns.prompts import with_one_part
from glmpatch.patches.turns.scope import only_for_glm

_SHOWN = ("function", "custom", "namespace", "tool_search")
# The client runs these, and waits for items that only OpenAI's models were taught to write.
_BUILT_IN = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")
_logger = init_logger(f"vllm.{__name__}")


def _with_grammar_told(tool: Any) -> Any:
    """The model reads a custom tool's grammar in its description. Nothing enforces it."""
    match tool:
        case {"type": "custom", "format": {"type": "grammar", "syntax": kind, "definition": rules}}:
            told = f"The input must match this {kind} grammar:\n{rules}"
            return tool | {"description": _joined(tool.get("description"), told), "format": None}
    return tool


def _joined(*texts: str | None) -> str:
    return "\n\n".join(f"{text}" for text in texts if text)


def _with_flat_name(item: Any) -> Any:
    match item:
        case {"type": "custom_tool_call", "namespace": str(namespace), "name": name} if namespace:
            return item | {"name": flat_namespace_tool_name(namespace, name), "namespace": None}
    return item


@only_for_glm
def read_request(original: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM calls this on the raw body, twice, before it validates anything."""

    def read(data: dict[str, Any]) -> Any:
        data = original(data)
        for key, mend in (
            ("tools", _with_grammar_told),
            ("input", _with_flat_name),
            ("input", with_one_part),
        ):
            if isinstance(data.get(key), list):
                data[key] = [mend(each) for each in data[key]]
        return data

    return read


def _flattened(tools: Any) -> Iterator[Any]:
    for tool in tools or ():
        if not isinstance(tool, NamespaceTool):
            yield tool
            continue
        for place, member in enumerate(tool.tools):
            # The namespace's own description, such as an MCP server's advice, is told once.
            if place == 0 and tool.description:
                told = _joined(f"About {tool.name}: {tool.description}", member.description)
                member = member.model_copy(update={"description": told})
            if member.type == "custom":
                name = flat_namespace_tool_name(tool.name, member.name)
                yield CustomTool(**_with_grammar_told(member.model_dump() | {"name": name}))
            else:
                yield tool.model_copy(update={"tools": [member]})


@only_for_glm
def on_flat_tools(original: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM serves a custom tool only outside a namespace."""
    return lambda tools: original(list(_flattened(tools)))


def _namespaced(request: Any) -> dict[str, tuple[str, str]]:
    return {
        flat_namespace_tool_name(tool.name, member.name): (tool.name, member.name)
        for tool in request.tools
        if tool.type == "namespace"
        for member in tool.tools
        if member.type == "custom"
    }


def _restore_name(item: Any, names: dict[str, tuple[str, str]]) -> Any:
    if item is not None and item.type == "custom_tool_call" and item.name in names:
        item.namespace, item.name = names[item.name]
    return item


def output_items(original: Callable[..., Any]) -> Callable[..., Any]:
    def items(serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        names = _namespaced(request)
        return [_restore_name(item, names) for item in original(serving, request, *args, **kwargs)]

    return items


def stream_events(original: Callable[..., Any]) -> Callable[..., Any]:
    async def restored(events: Any, names: dict[str, tuple[str, str]]) -> AsyncIterator[Any]:
        async for event in events:
            _restore_name(vars(event).get("item"), names)  # The final response has the same item.
            yield event

    def stream(serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        events, names = original(serving, request, *args, **kwargs), _namespaced(request)
        return restored(events, names) if names else events

    return stream


def _names(tool: Any) -> set[str]:
    return {getattr(each, "name", each.type) for each in (tool, *getattr(tool, "tools", ()))}


def _settle_tools(request: Any) -> None:
    """Codex offers web search unasked, so a hosted tool must not fail the request."""
    if getattr(choice := request.tool_choice, "type", None) == "allowed_tools":
        # With this choice, vLLM neither limits the calls nor reads them in a whole answer.
        allowed = {str(each.get("name") or each.get("type")) for each in choice.tools}
        request.tools = [tool for tool in request.tools if allowed & _names(tool)]
        request.tool_choice = choice.mode
    unserved = sorted({tool.type for tool in request.tools} - set(_SHOWN))
    forced = getattr(request.tool_choice, "type", "function")
    refused = [kind for kind in unserved if kind in _BUILT_IN]
    refused += [forced] if forced not in ("function", "custom") else []
    if refused:
        problem = f"This server has no {refused[0]!r} tool. Offer it as a function instead."
        raise VLLMValidationError(problem, parameter="tools")
    if unserved:
        kinds = ", ".join(unserved)
        _logger.warning_once("This server cannot run these tools, and tells the model: %s", kinds)
        note = f"These tools are not available here: {kinds}. Say so if the task needs one."
        request.instructions = _joined(request.instructions, note)
    if not any(map(is_client_tool_search, request.tools)):  # Nothing could load a deferred tool.
        for tool in request.tools:
            for member in getattr(tool, "tools", [tool]):
                if getattr(member, "defer_loading", None):
                    member.defer_loading = None


@only_for_glm
def render_responses(original: Callable[..., Any]) -> Callable[..., Any]:
    def render(online: Any, request: Any, **options: Any) -> Any:
        _settle_tools(request)
        return original(online, request, **options)

    return render
