"""A server without GLM's parsers reads its requests exactly as stock does."""

from collections.abc import Callable
from typing import Any

_Factory = Callable[[Callable[..., Any]], Callable[..., Any]]

# The API server settles this as it starts. Most of vLLM's converters are given no configuration.
has_glm_parser = True


def only_for_glm(factory: _Factory) -> _Factory:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        mended = factory(original)
        return lambda *args, **kwargs: (mended if has_glm_parser else original)(*args, **kwargs)

    return wrap
