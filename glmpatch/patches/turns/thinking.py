"""Gives the chat template the switch and the effort that it understands."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import safe_apply_chat_template

from glmpatch.patches.turns.scope import only_for_glm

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


def with_known_effort(renderer: Any, chat_params: Any) -> dict[str, Any]:
    """The template's options. GLM-5.3 cannot stop thinking, so "off" implies its least effort."""
    options = with_one_switch(chat_params.chat_template_kwargs)
    implied = "none" if options.get("enable_thinking") is False else "max"
    effort = str(options.get("reasoning_effort") or implied).lower()
    if effort in _LESSER_EFFORTS:
        options["reasoning_effort"] = _known_effort(renderer, chat_params.chat_template, effort)
    return options


@only_for_glm
def build_chat_params(original: Callable[..., Any]) -> Callable[..., Any]:
    """Remove when vLLM reads the fields in which GLM's other hosts take a wish for less thought."""

    def build(request: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(request, "functions", None) and not request.tools:  # Until vLLM refuses them.
            raise VLLMValidationError("Offer these functions as tools.", parameter="functions")
        params = original(request, *args, **kwargs)
        wishes: dict[str, Any] = {}
        match request.model_extra:
            case (
                {"thinking": {"type": "disabled"} | False}
                | {"enable_thinking": False}
                | {"reasoning": {"enabled": False} | {"effort": "none"}}
            ):
                wishes = {"enable_thinking": False}
            case {"reasoning": {"effort": str(effort)}} if request.reasoning_effort is None:
                wishes = {"reasoning_effort": effort}
        return replace(params, chat_template_kwargs=params.chat_template_kwargs | wishes)

    return build
