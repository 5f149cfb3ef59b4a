"""Seeing how a handler ends. FastAPI tells no dependency, but lets integrations wrap it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import anyio.from_thread
from fastapi.dependencies.models import Dependant

from asyncpool.integrations.fastapi.middleware import AsgiRequest

#: The request that a watched handler reports to.
watcher: ContextVar[AsgiRequest | None] = ContextVar("asyncpool.watcher", default=None)


def yields(endpoint: Dependant) -> bool:
    """Whether the handler is a stream, which runs only once the response has started."""
    return inspect.isasyncgenfunction(endpoint.call) or inspect.isgeneratorfunction(endpoint.call)


def watch(endpoint: Dependant) -> None:
    """Have its error roll back, before a dependency or a route class can turn it into a page."""
    if endpoint.call and not hasattr(endpoint.call, "asyncpool_watches") and not yields(endpoint):
        endpoint.call = _watched(endpoint.call)


def _watched(handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(handler)
    def call(**values: Any) -> object:
        if (request := watcher.get()) is None:
            return handler(**values)
        try:
            result = handler(**values)
        except Exception as error:
            # A `def` handler is in a thread. A plain decorator of an async one is not.
            with suppress(RuntimeError):
                anyio.from_thread.run(request.fail, error)
            raise
        if inspect.isawaitable(result):
            return _finish(result, request)
        return request.note_result(result)

    call.asyncpool_watches = True  # type: ignore[attr-defined]
    return call


async def _finish(result: Awaitable[object], request: AsgiRequest) -> object:
    try:
        return request.note_result(await result)
    except BaseException as error:
        await request.fail(error)
        raise
