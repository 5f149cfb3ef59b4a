"""The proxies that borrowers hold. They die with their lease, and watch each call for it."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from types import CoroutineType
from typing import Any, ClassVar, Protocol

from asyncpool.base.errors import ConnectionReleased

_PLAIN_VALUES = (str, bytes, int, float, type(None))
_ASYNC_SPECIALS = ("__aenter__", "__aexit__", "__anext__")
_SYNC_SPECIALS = (
    *("__enter__", "__exit__", "__aiter__", "__iter__", "__next__", "__call__", "__bool__"),
    *("__len__", "__contains__", "__getitem__", "__setitem__", "__delitem__"),
)


class LeaseView(Protocol):
    """As much of a lease as its proxies need."""

    conn: Any  # None once the lease has ended
    used: bool
    in_flight: int

    def saw(self, error: BaseException) -> None: ...
    def discard(self) -> None: ...
    def release(self) -> None: ...
    def released_error(self) -> ConnectionReleased: ...


class Proxy:
    """Forwards to one of the driver's objects for as long as the lease lasts.

    A driver subclasses `Handle` or `Dependent` to replace single methods. `Proxies` adds a
    forwarding method for each of the rest.
    """

    __slots__ = ("_lease", "__weakref__")

    _lease: LeaseView
    _proxies: ClassVar[Proxies]

    def _peek(self) -> Any:
        """The real object, or `ConnectionReleased`."""
        raise NotImplementedError

    def _use(self) -> Any:
        """The same, for a call that may change the session."""
        target = self._peek()
        self._lease.used = True
        return target

    def _guard(self, result: Any) -> Any:
        """Keep `result` from giving a way to the connection that outlasts the lease."""
        raise NotImplementedError

    async def _track(self, operation: Awaitable[Any]) -> Any:
        """Await one of the driver's operations, unless the lease has ended meanwhile."""
        lease = self._lease
        if lease.conn is None:
            if isinstance(operation, Coroutine):
                operation.close()
            raise lease.released_error()
        lease.in_flight += 1
        try:
            return self._guard(await operation)
        except BaseException as error:
            lease.saw(error)
            raise
        finally:
            lease.in_flight -= 1

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._peek(), name)
        if isinstance(value, _PLAIN_VALUES):
            return value
        self._lease.used = True
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            return functools.partial(_forward_call(name), self)
        return self._guard(value)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._use(), name, value)

    def __repr__(self) -> str:
        state = "released" if self._lease.conn is None else "borrowed"
        return f"<{state} {type(self).__name__} at {id(self):#x}>"


class Handle(Proxy):
    """A borrower's stand-in for the connection."""

    __slots__ = ()

    def _peek(self) -> Any:
        conn = self._lease.conn
        if conn is None:
            raise self._lease.released_error()
        return conn

    def _guard(self, result: Any) -> Any:
        if result is self._lease.conn and result is not None:
            return self
        dependent_type = self._proxies[type(result)]
        if dependent_type is None:
            return result
        dependent = dependent_type()
        bind(dependent, self._lease)
        _set_target(dependent, result)
        _set_handle(dependent, self)
        return dependent

    async def close(self, *, timeout: float | None = None) -> None:
        """Give the connection back to its pool."""
        self._lease.release()


class Dependent(Proxy):
    """A cursor, statement, transaction or the like, taken from a handle."""

    __slots__ = ("_target", "_handle")

    _target: Any
    _handle: Handle  # so that the handle does not count as dropped while this is in use

    def _peek(self) -> Any:
        if self._lease.conn is None:
            raise self._lease.released_error()
        return self._target

    def _guard(self, result: Any) -> Any:
        return self if result is self._target else self._handle._guard(result)


# Plain assignment would be forwarded to the driver's object.
bind: Callable[[Proxy, LeaseView], None] = vars(Proxy)["_lease"].__set__
_set_target = vars(Dependent)["_target"].__set__
_set_handle = vars(Dependent)["_handle"].__set__


class Proxies(dict[type, "type[Dependent] | None"]):
    """One driver's proxy classes, each built when its type is first met."""

    def __init__(self, handle: type[Handle], dependents: Mapping[type, type[Dependent]]) -> None:
        self._handle_base = handle
        self._dependent_bases = dependents
        self._handles: dict[type, type[Handle]] = {}

    def handle_type(self, conn_type: type) -> type[Handle]:
        if conn_type not in self._handles:
            self._handles[conn_type] = self._build(self._handle_base, conn_type)
        return self._handles[conn_type]

    def __missing__(self, kind: type) -> type[Dependent] | None:
        bases = (base for live, base in self._dependent_bases.items() if issubclass(kind, live))
        base = next(bases, None)
        self[kind] = built = None if base is None else self._build(base, kind)
        return built

    def _build(self, base: type[Proxy], kind: type) -> Any:
        members: dict[str, Any] = {}
        for name in dir(kind):
            method = inspect.getattr_static(kind, name, None)
            is_method = inspect.isfunction(method)
            if name in _ASYNC_SPECIALS:
                members[name] = _forward_coroutine(name)
            elif name in _SYNC_SPECIALS:
                members[name] = _forward_call(name)
            elif is_method and not name.startswith("_"):
                is_async = inspect.iscoroutinefunction(method)
                forward = _forward_coroutine if is_async else _forward_call
                members[name] = functools.wraps(getattr(kind, name))(forward(name))
        if issubclass(base, Dependent) and issubclass(kind, Awaitable):
            members["__await__"] = _forward_await
        members = {
            name: member
            for name, member in members.items()
            if not any(name in vars(parent) for parent in base.__mro__)
        }
        if issubclass(base, Handle) and base.close is Handle.close:
            close = getattr(kind, "close", None)
            if close is not None and not inspect.iscoroutinefunction(close):
                members["close"] = _close_now
        # `__class__` lets isinstance() checks in other libraries accept the proxy.
        members.update(__slots__=(), _proxies=self, __class__=property(lambda _: kind))
        return type(kind.__name__, (base,), members)


# Methods are looked up at each call, so that instrumentation patched in later is seen.
def _forward_coroutine(name: str) -> Callable[..., Any]:
    async def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return await self._track(getattr(self._use(), name)(*args, **kwargs))

    return method


def _forward_call(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        call = getattr(self._use(), name)
        try:
            result = call(*args, **kwargs)
        except Exception as error:
            self._lease.saw(error)
            raise
        return self._track(result) if type(result) is CoroutineType else self._guard(result)

    return method


def _forward_await(self: Proxy) -> Generator[Any, None, Any]:
    return self._track(self._use()).__await__()


def _close_now(self: Handle) -> Awaitable[None]:
    """`close` for a connection whose own is synchronous: it works awaited or not."""
    self._lease.release()
    done = asyncio.get_running_loop().create_future()
    done.set_result(None)
    return done
