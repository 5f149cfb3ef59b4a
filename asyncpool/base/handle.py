"""The proxies that borrowers hold. They die with their lease, and watch each call for it."""

from __future__ import annotations

import asyncio
import functools
import inspect
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Generator, Mapping
from types import CoroutineType
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from asyncpool.base.errors import ConnectionReleased

Target = TypeVar("Target")
Result = TypeVar("Result")

_PLAIN_VALUES = (str, bytes, int, float, type(None))
_PLAIN_RESULTS = frozenset((*_PLAIN_VALUES, list, tuple))
_ASYNC_SPECIALS = ("__aenter__", "__aexit__", "__anext__")
_SYNC_SPECIALS = (
    *("__enter__", "__exit__", "__aiter__", "__iter__", "__next__", "__call__", "__bool__"),
    *("__len__", "__contains__", "__getitem__", "__setitem__", "__delitem__"),
)


class LeaseView(Protocol):
    """As much of a lease as its proxies need. `Lease` explains each."""

    conn: Any  # None once the lease has ended
    used: bool
    in_flight: int

    async def track(self, operation: Awaitable[Result]) -> Result: ...
    def report_error(self, error: BaseException) -> None: ...
    def evict(self) -> None: ...
    def release(self) -> object: ...
    def close(self) -> None: ...
    def end(self) -> object: ...
    def released_error(self) -> ConnectionReleased: ...
    def __aexit__(self, kind: Any, error: Any, traceback: Any) -> Awaitable[None]: ...


class Proxy(Generic[Target]):
    """Forwards to one of the driver's objects for as long as the lease lasts.

    A driver subclasses `Handle` or `Dependent` to replace single methods. `Proxies` adds a
    forwarding method for each of the rest. The names here start with an underscore so that they
    cannot hide one of the driver's, and are meant for those subclasses.
    """

    __slots__ = ("_lease", "__weakref__")

    _lease: LeaseView
    _proxies: ClassVar[Proxies]

    @abstractmethod
    def _peek(self) -> Target:
        """The real object, or `ConnectionReleased`."""

    @abstractmethod
    def _guard(self, result: Any) -> Any:
        """Keep `result` from giving a way to the connection that outlasts the lease."""

    def _use(self) -> Target:
        """`_peek`, for a call that may change the session."""
        target = self._peek()
        self._lease.used = True
        return target

    async def _track(self, operation: Awaitable[Any]) -> Any:
        """Await one of the driver's operations, and guard its result."""
        return self._guard(await self._lease.track(operation))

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


class Handle(Proxy[Target]):
    """A borrower's stand-in for the connection."""

    __slots__ = ()

    def _peek(self) -> Target:
        conn: Target | None = self._lease.conn
        if conn is None:
            raise self._lease.released_error()
        return conn

    def _guard(self, result: Any) -> Any:
        lease = self._lease
        if result is lease.conn and result is not None:
            return self
        dependent_type = self._proxies[type(result)]
        if dependent_type is None:
            return result
        dependent = dependent_type()
        bind(dependent, lease)
        _set_target(dependent, result)
        _set_handle(dependent, self)
        return dependent

    async def close(self, *, timeout: float | None = None) -> None:
        """Give the connection back to its pool, or close it if a statement is running."""
        self._lease.close()


class Dependent(Proxy[Target]):
    """A cursor, statement, transaction or the like, taken from a handle."""

    __slots__ = ("_target", "_handle")

    _target: Target
    _handle: Handle[Any]  # so that the handle does not count as dropped while this is in use

    def _peek(self) -> Target:
        if self._lease.conn is None:
            raise self._lease.released_error()
        return self._target

    def _guard(self, result: Any) -> Any:
        return self if result is self._target else self._handle._guard(result)

    def __repr__(self) -> str:
        return super().__repr__() if self._lease.conn is None else repr(self._target)


def lease_of(handle: Proxy[Any]) -> LeaseView:
    """The lease that a handle, or something taken from one, belongs to."""
    return handle._lease


# Plain assignment would be forwarded to the driver's object.
bind: Callable[[Proxy[Any], LeaseView], None] = vars(Proxy)["_lease"].__set__
_set_target = vars(Dependent)["_target"].__set__
_set_handle = vars(Dependent)["_handle"].__set__


class Proxies(dict[type, "type[Dependent[Any]] | None"]):
    """One driver's proxy classes, each built when its type is first met."""

    def __init__(
        self, handle: type[Handle[Any]], dependents: Mapping[type, type[Dependent[Any]]]
    ) -> None:
        self._handle_base = handle
        self._dependent_bases = dependents
        self._handles: dict[type, type[Handle[Any]]] = {}

    def handle_type(self, conn_type: type) -> type[Handle[Any]]:
        if conn_type not in self._handles:
            self._handles[conn_type] = self._build(self._handle_base, conn_type)
        return self._handles[conn_type]

    def __missing__(self, kind: type) -> type[Dependent[Any]] | None:
        bases = (base for live, base in self._dependent_bases.items() if issubclass(kind, live))
        base = next(bases, None)
        self[kind] = built = None if base is None else self._build(base, kind)
        return built

    def _build(self, base: type[Proxy[Any]], kind: type) -> Any:
        members: dict[str, Any] = {}
        is_handle = issubclass(base, Handle)
        for name in dir(kind):
            method = inspect.getattr_static(kind, name, None)
            is_method = inspect.isfunction(method)
            if name in _ASYNC_SPECIALS:
                members[name] = _forward_coroutine(name, is_handle)
            elif name in _SYNC_SPECIALS:
                members[name] = _forward_call(name)
            elif is_method and not name.startswith("_"):
                is_async = inspect.iscoroutinefunction(method)
                forward = _forward_coroutine(name, is_handle) if is_async else _forward_call(name)
                members[name] = functools.wraps(getattr(kind, name))(forward)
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
def _forward_coroutine(name: str, is_handle: bool) -> Callable[..., Any]:
    async def method(self: Proxy[Any], /, *args: Any, **kwargs: Any) -> Any:
        # Each attribute of a proxy is slow to read, because its class has `__getattr__`.
        lease = self._lease
        target = lease.conn if is_handle and lease.conn is not None else self._peek()
        result = await lease.track(getattr(target, name)(*args, **kwargs))
        return result if type(result) in _PLAIN_RESULTS else self._guard(result)

    return method


def _forward_call(name: str) -> Callable[..., Any]:
    def method(self: Proxy[Any], /, *args: Any, **kwargs: Any) -> Any:
        call = getattr(self._use(), name)
        try:
            result = call(*args, **kwargs)
        except Exception as error:
            self._lease.report_error(error)
            raise
        return self._track(result) if type(result) is CoroutineType else self._guard(result)

    return method


def _forward_await(self: Proxy[Any]) -> Generator[Any, None, Any]:
    return self._track(self._use()).__await__()


def _close_now(self: Handle[Any]) -> Awaitable[None]:
    """`close` for a connection whose own is synchronous: it works awaited or not."""
    self._lease.close()
    done = asyncio.get_running_loop().create_future()
    done.set_result(None)
    return done
