"""Has the server's API key guard all routes. vLLM leaves /invocations and /tokenize open."""

from __future__ import annotations

from collections.abc import Callable

from glmpatch.patching.record import Patch, Target

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Probes and scrapers send no key, and neither does a browser that opens the API's description.
_OPEN = (
    *("health", "health_generate", "ping", "load", "version", "metrics"),
    *("docs", "redoc", "openapi.json", "static"),
)
_MODULE = "vllm.entrypoints.serve.middleware.authenticate"

API_KEY = Patch(
    name="api_key",
    reason="Asks for the server's key on every route but the probes, and takes it in x-api-key.",
    targets=(
        Target(
            _MODULE,
            "AuthenticationMiddleware.__call__",
            ("self", "scope", "receive", "send"),
            f"{__name__}:guard_routes",
        ),
        Target(_MODULE, "AuthenticationMiddleware.verify_token", ("self", "headers")),
    ),
    remove_when="vLLM's key guards every route that acts, and may come in x-api-key.",
)


def guard_routes(original: Callable[..., Any]) -> Callable[..., Any]:
    from starlette.datastructures import Headers
    from starlette.responses import JSONResponse
    from vllm.entrypoints.serve.middleware.authenticate import get_route_path

    def call(guard: Any, scope: Any, receive: Any, send: Any) -> Any:
        if (
            scope["type"] == "lifespan"
            or scope.get("method") == "OPTIONS"
            or get_route_path(scope).removeprefix("/").partition("/")[0] in _OPEN
        ):
            return original(guard, scope, receive, send)
        headers = Headers(scope=scope)
        anthropic = Headers({"Authorization": f"Bearer {headers.get('x-api-key', '')}"})
        if guard.verify_token(headers) or guard.verify_token(anthropic):
            return guard.app(scope, receive, send)
        return JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)

    return call
