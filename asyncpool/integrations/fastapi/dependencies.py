"""`connection` and `transaction`."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fastapi import params
from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_dependant
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Scope

from asyncpool import ConfigError, Pool
from asyncpool.base.config import Seconds
from asyncpool.integrations.fastapi.first_request import without_middleware
from asyncpool.integrations.fastapi.handlers import watch, watcher, yields
from asyncpool.integrations.fastapi.middleware import REQUEST, AsgiRequest
from asyncpool.integrations.fastapi.routes import route_of
from asyncpool.integrations.request_lease import Mode

Settings = Mapping[str, Any] | params.Depends | Callable[..., Any] | None
#: A pool, or a dependency that returns one for each request.
PoolChoice = Pool[Any] | params.Depends | Callable[..., Any]


def connection(pool: PoolChoice) -> Any:
    """A `Depends` that gives the request's connection, released before the response starts.

    If the route also asks for `transaction(pool)`, this is that transaction's connection.
    """
    return _Borrow(_late_if_dependency(pool), None)


def transaction(
    pool: PoolChoice,
    *,
    readonly: bool = False,
    isolation: str | None = None,
    settings: Settings = None,
    max_lag: Seconds = 0,
) -> Any:
    """A `Depends` that gives the request's connection, in a transaction.

    It commits before a response with a status below 400 starts, and otherwise rolls back.
    `pool` and `settings` may each be a dependency, which gives the value for each request.
    """
    mode = Mode.of(readonly, isolation, _late_if_dependency(settings), max_lag)
    if isinstance(pool, Pool):
        # This borrows nothing. It has bad options refused at import, not at the first request.
        (replace(mode, settings=None) if isinstance(mode.settings, _Late) else mode).transaction(
            pool
        )
    return _Borrow(_late_if_dependency(pool), mode)


def _late_if_dependency(value: object) -> Any:
    if isinstance(value, params.Depends):
        return _Late(value)
    return _Late(params.Depends(value)) if callable(value) else value


@dataclass(frozen=True, eq=False)
class _Late:
    """A value that a dependency gives. Not every FastAPI compares a `Depends` by value."""

    depends: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Late) and vars(self.depends) == vars(other.depends)

    def __hash__(self) -> int:
        return hash(self.depends.dependency)


class _Borrow(params.Depends):
    """A `Depends` that is its own dependency, so it can be a key of `dependency_overrides`.

    It only borrows. The middleware ends the lease, because a dependency with `yield` cannot see
    the response, and exits at a moment that differs between FastAPI versions.
    """

    pool: Pool[Any] | _Late
    mode: Mode | None

    def __init__(self, pool: Pool[Any] | _Late, mode: Mode | None) -> None:
        super().__init__(self)
        by_name = inspect.Parameter.KEYWORD_ONLY
        wanted = [
            inspect.Parameter("request", by_name, annotation=HTTPConnection),
            inspect.Parameter("response", by_name, annotation=Response),
        ]
        if isinstance(pool, _Late):
            wanted.append(inspect.Parameter("chosen", by_name, default=pool.depends))
        elif not isinstance(pool, Pool):
            raise _not_a_pool(pool)
        if mode is not None and isinstance(mode.settings, _Late):
            wanted.append(inspect.Parameter("settings", by_name, default=mode.settings.depends))
        # The scope has FastAPI refuse a dependency that would use the connection after the commit.
        vars(self).update(
            pool=pool, mode=mode, scope="function", __signature__=inspect.Signature(wanted)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Borrow) and self.pool == other.pool and self.mode == other.mode

    def __hash__(self) -> int:
        return hash(self.pool)

    def __repr__(self) -> str:
        name = self.pool.depends if isinstance(self.pool, _Late) else self.pool.config.name
        return f"{'transaction' if self.mode else 'connection'}({name})"

    async def __call__(
        self, request: HTTPConnection, response: Response, settings: Any = None, chosen: Any = None
    ) -> AsyncIterator[Any]:
        scope = request.scope
        if REQUEST not in scope:
            async with without_middleware(request, response):
                yield await self.borrow(request, settings, chosen)
        else:
            if hasattr(route := route_of(scope).route, "dependant"):
                _stop_yielding(route.dependant)
            yield await self.borrow(request, settings, chosen)

    async def borrow(
        self, request: HTTPConnection, settings: Any = None, chosen: Any = None, **_: object
    ) -> Any:
        pool = chosen if isinstance(self.pool, _Late) else self.pool
        if not isinstance(pool, Pool):
            raise _not_a_pool(pool)
        leases: AsgiRequest | None = request.scope.get(REQUEST)
        if leases is None:  # its route is shared with an app that has the middleware
            raise ConfigError(f"{self} needs FastAPI(lifespan=lifespan(pool)) to have started")
        mode = _mode_of_route(request.scope, self.pool, leases) or self.mode
        if mode is not None:
            watcher.set(leases)
        if mode is not None and isinstance(mode.settings, _Late):
            # The transaction waits for its settings, which may themselves come from the database.
            # If they fail validation it begins without, and the 422 rolls it back.
            if self.mode is None:
                return await leases.get(pool, None, None, will_write=not mode.readonly)
            mode = replace(mode, settings=settings)
        return await leases.get(pool, mode, None)


class _PlainBorrow(_Borrow):
    """For a route behind the middleware, where `yield` would add 40% to a small request's CPU."""

    __call__ = _Borrow.borrow  # type: ignore[assignment]


def _stop_yielding(parent: Dependant) -> None:
    for index, child in enumerate(parent.dependencies):
        _stop_yielding(child)
        if type(child.call) is _Borrow:
            plain = _PlainBorrow(child.call.pool, child.call.mode)
            parent.dependencies[index] = replace(child, call=plain)


def _not_a_pool(thing: object) -> ConfigError:
    return ConfigError(
        "expected a pool from create_pool(), or a dependency that returns one, such as "
        f"group[tenant]; got a {type(thing).__name__}"
    )


def _mode_of_route(scope: Scope, pool: Pool[Any] | _Late, label: object) -> Mode | None:
    """The one transaction that all of the route's dependencies ask of `pool`, if any does."""
    found = route_of(scope)
    overrides = getattr(scope.get("app"), "dependency_overrides", None)
    known = {} if overrides else found.modes
    if pool not in known and hasattr(found.route, "dependant"):
        _refuse_generator(found.route.dependant, label)
        joined: Mode | None = None
        for mode in _modes_under(found.route.dependant, pool, overrides or {}):
            if joined and joined.settings is None and isinstance(mode.settings, _Late):
                raise ConfigError(
                    f"{label} needs its transaction before the dependency that gives its "
                    "settings has run. Put transaction(pool, settings=...) first, and have what "
                    "the settings depend on use connection(pool)"
                )
            joined = mode if joined is None else joined.joined(mode, label)
        if joined is not None:
            watch(found.route.dependant)
        known[pool] = joined
    return known.get(pool)


def _refuse_generator(endpoint: Dependant, label: object) -> None:
    """It would start only after its connection had gone back and a success had gone out."""
    if yields(endpoint):
        for child in endpoint.dependencies:
            if child.name and isinstance(child.call, _Borrow):
                advice = AsgiRequest.advice
                raise ConfigError(f"{label} yields, so cannot use `{child.name}`. {advice}")


def _modes_under(
    parent: Dependant, pool: Pool[Any] | _Late, overrides: Mapping[Any, Callable[..., Any]]
) -> Iterator[Mode]:
    """In the order in which FastAPI resolves them."""
    for child in parent.dependencies:
        if child.call in overrides:
            child = get_dependant(path=child.path or "", call=overrides[child.call])
        yield from _modes_under(child, pool, overrides)
        if isinstance(child.call, _Borrow) and child.call.pool == pool and child.call.mode:
            yield child.call.mode
