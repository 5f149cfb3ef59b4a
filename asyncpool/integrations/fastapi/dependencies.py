"""`connection` and `transaction`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any

from fastapi import params
from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_dependant
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Message, Scope
from starlette.websockets import WebSocket

from asyncpool import ConfigError, Pool
from asyncpool.integrations.fastapi.routes import Label, route_of
from asyncpool.integrations.request_lease import FIRST_ERROR_STATUS, Mode, RequestLease

Settings = Mapping[str, Any] | params.Depends | Callable[..., Any] | None

_ADVICE = (
    "A request's connection goes back before its response starts. For a stream, return "
    "`PooledStream(pool, generate)`. A background task, or a WebSocket once accepted, borrows "
    "its own with `async with pool.transaction()` or `pool.acquire()`"
)


def connection(pool: Pool[Any]) -> Any:
    """A `Depends` that gives the request's connection, released before the response starts.

    If the route also asks for `transaction(pool)`, this is that transaction's connection.
    """
    return _Borrow(pool, None)


def transaction(
    pool: Pool[Any],
    *,
    readonly: bool = False,
    isolation: str | None = None,
    settings: Settings = None,
) -> Any:
    """A `Depends` that gives the request's connection, in a transaction.

    It commits before a response with a status below 400 starts, and otherwise rolls back.
    `settings` is a mapping, or a dependency that returns one for each request.
    """
    if callable(settings) and not isinstance(settings, params.Depends):
        settings = params.Depends(settings)
    dependency = _Borrow(pool, Mode.of(readonly, isolation, settings))
    # This borrows nothing. It has bad options refused at import, not at the first request.
    fixed = None if isinstance(settings, params.Depends) else settings
    pool.transaction(isolation=isolation, settings=fixed)
    return dependency


class _Borrow(params.Depends):
    """A `Depends` that is its own dependency, so it can be a key of `dependency_overrides`.

    It is a coroutine that joins the exit stack by itself, which costs less than a generator.
    """

    pool: Pool[Any]
    mode: Mode | None

    def __init__(self, pool: Pool[Any], mode: Mode | None) -> None:
        if not isinstance(pool, Pool):
            raise ConfigError(f"expected a pool from create_pool(); got a {type(pool).__name__}")
        super().__init__(self, scope="function")
        by_name = inspect.Parameter.KEYWORD_ONLY
        wanted = [inspect.Parameter("request", by_name, annotation=HTTPConnection)]
        if mode is not None and isinstance(mode.settings, params.Depends):
            wanted.append(inspect.Parameter("settings", by_name, default=mode.settings))
        vars(self).update(pool=pool, mode=mode, __signature__=inspect.Signature(wanted))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Borrow) and self.pool is other.pool and self.mode == other.mode

    def __hash__(self) -> int:
        return id(self.pool)

    def __repr__(self) -> str:
        return f"{'transaction' if self.mode else 'connection'}({self.pool.config.name})"

    async def __call__(self, request: HTTPConnection, settings: Any = None) -> Any:
        scope, pool = request.scope, self.pool
        leases: dict[Pool[Any], _Lease] = scope.setdefault("asyncpool.leases", {})
        lease = leases.get(pool)
        mode = _mode_of_route(scope, pool) or self.mode
        is_put_off = False
        if mode is not None and isinstance(mode.settings, params.Depends):
            # The transaction waits for its settings, which may themselves come from the database.
            # If they fail validation it begins without, and the 422 rolls it back.
            is_put_off = self.mode is None
            mode = Mode(mode.readonly, mode.isolation, settings)

        if lease is None:
            if mode is not None and is_put_off:
                lease = _Lease(pool, Label(scope), _ADVICE, writes_later=not mode.readonly)
            else:
                lease = _Lease(pool, Label(scope), _ADVICE, mode)
            await lease.borrow()
            leases[pool] = lease
            scope["fastapi_function_astack"].push_async_exit(lease)
            scope["fastapi_inner_astack"].callback(leases.pop, pool)  # a middleware may retry
            if isinstance(request, WebSocket):
                lease.end_at_handshake(request)
        elif lease.mode is None and mode is not None and not is_put_off:
            await lease.begin(mode)
        return lease.conn


class _Lease(RequestLease[Any]):
    """Ends when FastAPI leaves the stack of function-scoped dependencies."""

    __slots__ = ("_has_ended",)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if hasattr(self, "_has_ended"):
            return
        if kind is None:
            await self.end(self.mode is None or _is_response_a_success())
        elif isinstance(error, HTTPException):
            await self.end(error.status_code < FIRST_ERROR_STATUS)
        else:
            await self.fail(kind, error, trace)

    def end_at_handshake(self, websocket: WebSocket) -> None:
        """A WebSocket's response is its handshake, and it may then stay open for days."""
        send = websocket.send

        async def end_and_send(message: Message) -> None:
            if not hasattr(self, "_has_ended"):
                is_denied = message.get("status", 101) >= FIRST_ERROR_STATUS
                await self.end(message["type"] != "websocket.close" and not is_denied)
                self._has_ended = True
            await send(message)

        websocket.send = end_and_send  # type: ignore[method-assign]


def _is_response_a_success() -> bool:
    """FastAPI does not show dependencies the response, so look in the frame that holds it."""
    holder = sys._getframe(3)  # above this, `_Lease.__aexit__` and `AsyncExitStack.__aexit__`
    if "response" not in holder.f_code.co_varnames:
        return True  # whatever goes out then, its work is committed
    response = holder.f_locals.get("response")  # unset if a dependency swallowed an error
    return response is not None and response.status_code < FIRST_ERROR_STATUS


def _mode_of_route(scope: Scope, pool: Pool[Any]) -> Mode | None:
    """The one transaction that all of the route's dependencies ask of `pool`, if any does."""
    route = route_of(scope)
    if not hasattr(route, "dependant"):
        return None
    overrides = getattr(scope.get("app"), "dependency_overrides", None)
    known: dict[Pool[Any], Mode | None]
    known = {} if overrides else vars(route).setdefault("asyncpool_modes", {})
    if pool not in known:
        _refuse_generator(route.dependant, scope)
        joined: Mode | None = None
        for mode in _modes_under(route.dependant, pool, overrides or {}):
            if joined and joined.settings is None and isinstance(mode.settings, params.Depends):
                raise ConfigError(
                    f"{Label(scope)} needs its transaction before the dependency that gives its "
                    "settings has run. Put transaction(pool, settings=...) first, and have what "
                    "the settings depend on use connection(pool)"
                )
            joined = mode if joined is None else joined.joined(mode, Label(scope))
        known[pool] = joined
    return known[pool]


def _refuse_generator(endpoint: Dependant, scope: Scope) -> None:
    """It would start only after its connection had gone back and a success had gone out."""
    if inspect.isasyncgenfunction(endpoint.call) or inspect.isgeneratorfunction(endpoint.call):
        for child in endpoint.dependencies:
            if child.name and isinstance(child.call, _Borrow):
                raise ConfigError(f"{Label(scope)} yields, so cannot use `{child.name}`. {_ADVICE}")


def _modes_under(
    parent: Dependant, pool: Pool[Any], overrides: Mapping[Any, Callable[..., Any]]
) -> Iterator[Mode]:
    """In the order in which FastAPI resolves them."""
    for child in parent.dependencies:
        if child.call in overrides:
            child = get_dependant(path=child.path or "", call=overrides[child.call])
        yield from _modes_under(child, pool, overrides)
        if isinstance(child.call, _Borrow) and child.call.pool is pool and child.call.mode:
            yield child.call.mode
