"""Connecting as `asyncpg.Pool` does, and failing with the errors that it would."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import asyncpg

from asyncpool import ConfigError
from asyncpool.drivers.asyncpg import AsyncpgConnector

_NO_ADDRESS = "postgresql://"

Connect = Callable[..., Awaitable[Any]]


class _BadDsn(ConfigError, asyncpg.ClientConfigurationError):
    pass


class CompatConnector(AsyncpgConnector):
    """Takes `asyncpg.connect`'s arguments, which can be replaced. `connect_args` go over them."""

    def __init__(
        self,
        dsn: object,
        keywords: Mapping[str, Any],
        connect: Connect | None,
        classes: Mapping[str, type[Any]],
    ) -> None:
        super().__init__(_NO_ADDRESS)
        self._user_connect = connect
        self._classes = classes
        self.set_arguments(dsn, keywords)

    def set_arguments(self, dsn: object, keywords: Mapping[str, Any]) -> None:
        """Make new connections with these."""
        if self._user_connect is not None:
            # The DSN is then that function's to read, and need not be a URL.
            self.set_url(_NO_ADDRESS, connect=functools.partial(_call, self._user_connect, dsn))
        else:
            try:
                self.set_url(dsn or _NO_ADDRESS)
            except ConfigError as error:
                raise _BadDsn(*error.args) from None
        self._keywords = {**self._classes, **keywords}

    def address(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return super().address({**self._keywords, **arguments})

    async def connect(self, **arguments: Any) -> Any:
        return await super().connect(**self._with_keywords(arguments))

    async def log_in(self, given: Mapping[str, Any]) -> Any:
        return await super().log_in(self._with_keywords(given))

    def _with_keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"loop": asyncio.get_running_loop(), **self._keywords, **arguments}


async def _call(connect: Connect, dsn: object, /, *, timeout: None, **keywords: Any) -> Any:
    conn = await connect(dsn, **keywords)
    if not isinstance(conn, expected := keywords["connection_class"]):
        if isinstance(conn, asyncpg.Connection):
            conn.terminate()
        raise asyncpg.InterfaceError(
            f"connect must return a {expected.__name__}, not a {type(conn).__name__}"
        )
    return conn


def as_connect_error(timeout: Exception, failure: Exception) -> Exception:
    """Make one error of a timeout and the failure behind it, which asyncpg would have raised.

    It has both classes and the failure's attributes. If the classes do not mix, it is the failure.
    """
    try:
        kind = _subclass_of(type(timeout), type(failure))  # type: ignore[arg-type]
        error = kind.__new__(kind)
    except Exception:
        return failure
    for name in dir(failure):
        with contextlib.suppress(Exception):  # read-only, or a property that raises
            if not name.startswith("__") and not callable(value := getattr(failure, name)):
                setattr(error, name, value)
    error.args, error.__cause__ = timeout.args, failure
    return error


@functools.cache
def _subclass_of(*bases: type[Exception]) -> type[Exception]:
    members = {"__module__": __package__, "__str__": BaseException.__str__}
    return type(bases[0].__name__, bases, members)
