"""Gives the chat template the switch and the effort that it understands."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer, safe_apply_chat_template

_PARSERS = ("glm45", "glm47")
_SWITCHES = ("enable_thinking", "thinking")
# In rising order. "xhigh" is the most that OpenAI's clients can ask for, so it stays the most.
_LESSER_EFFORTS = ("none", "minimal", "low", "medium", "high")


def with_one_switch(options: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's parser reads two switches, and GLM's template only the first.

    Remove when the parser takes its state from the prompt alone.
    """
    given = [options[name] for name in _SWITCHES if options.get(name) is not None]
    return {**options, **(dict.fromkeys(_SWITCHES, bool(given[0])) if given else {})}


@lru_cache(maxsize=32)
def _known_effort(renderer: Any, template: str | None, effort: str) -> str:
    """The least effort, from this one up, that the template does not take for the most.

    Remove when GLM's templates know every effort. vLLM's `--reasoning-effort-map` is written for
    one template, and does not reach an effort in `chat_template_kwargs`.
    """

    def prompt(level: str) -> Any:
        return safe_apply_chat_template(
            renderer.model_config,
            renderer.tokenizer,
            [{"role": "user", "content": "Hello."}],
            chat_template=template,
            tokenize=False,
            add_generation_prompt=True,
            reasoning_effort=level,
        )

    levels = _LESSER_EFFORTS[_LESSER_EFFORTS.index(effort) :]
    try:
        most = prompt("max")
        return next((level for level in levels if prompt(level) != most), effort)
    except (VLLMValidationError, ValueError):  # The template itself refuses what it does not know.
        return effort


def render_chat(original: Callable[..., Any]) -> Callable[..., Any]:
    def render(renderer: Any, conversations: Any, chat_params: Any, *args: Any, **rest: Any) -> Any:
        if (
            isinstance(renderer, HfRenderer)
            and renderer.config.structured_outputs_config.reasoning_parser in _PARSERS
        ):
            options = with_one_switch(chat_params.chat_template_kwargs)
            if (effort := options.get("reasoning_effort")) in _LESSER_EFFORTS:
                template = chat_params.chat_template
                options["reasoning_effort"] = _known_effort(renderer, template, effort)
            chat_params = replace(chat_params, chat_template_kwargs=options)
        return original(renderer, conversations, chat_params, *args, **rest)

    return render
