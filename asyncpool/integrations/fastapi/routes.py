"""Finding the route that is serving a request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fastapi import routing
from starlette.routing import Match
from starlette.types import Scope

from asyncpool.integrations.request_lease import Mode

#: Lists routes, with those of included routers. Where FastAPI lacks it, they are in the list.
all_routes = getattr(routing, "iter_route_contexts", iter)


@dataclass(slots=True)
class IncludedRoute:
    """A route as its app serves it: with the prefix and dependencies of the routers above it."""

    route: Any
    # By pool, or by the dependency that chooses one. Filled in on first use.
    modes: dict[object, Mode | None] = field(default_factory=dict)


def route_of(scope: Scope) -> IncludedRoute:
    """The route that matched. Its `route` is None until one has."""
    app, route = scope.get("app"), scope.get("route")
    if app is None or route is None:
        return IncludedRoute(route)
    known: dict[int, list[IncludedRoute]] | None = getattr(app.state, "asyncpool_routes", None)
    if known is None:
        known = app.state.asyncpool_routes = {}
    if id(route) not in known:  # routes cannot be hashed
        uses = [use for use in all_routes(app.routes) if getattr(use, "original_route", 0) is route]
        known[id(route)] = [IncludedRoute(use) for use in uses or [route]]
    *others, last = known[id(route)]
    for other in others:  # its router is included more than once
        if other.route.matches(scope)[0] is not Match.NONE:
            return other
    return last
