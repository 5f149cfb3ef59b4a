"""Finding the route that is serving a request."""

from __future__ import annotations

from typing import Any

from starlette.types import Scope


def route_of(scope: Scope) -> Any:
    """The route, with the prefix and dependencies of the routers that include it, or None."""
    route = scope.get("route")
    included = scope.get("fastapi", {}).get("effective_route_context")
    return included if included is not None and included.original_route is route else route


class Label:
    """Reads like "POST /orders/{id}". It is worked out only if someone asks."""

    __slots__ = ("_scope",)

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __str__(self) -> str:
        scope = self._scope
        template = getattr(route_of(scope), "path", None)
        path = scope.get("root_path", "") + template if template else scope["path"]
        return f"{scope.get('method', 'WEBSOCKET')} {path}"
