"""Telling a web request that it may have committed, so that its client is not asked to retry."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from asyncpool.base.connector import Conn
from asyncpool.core.cleanup import Cleanup
from asyncpool.core.lease import Lease

#: For wrappers: called when work in this context has committed a write, or may have.
on_commit: ContextVar[Callable[[], object] | None] = ContextVar("asyncpool.on_commit", default=None)


def report_commit() -> None:
    if (callback := on_commit.get()) is not None:
        callback()


class ReportingLease(Lease[Conn]):
    """A lease outside `Pool.transaction`, where any statement may commit a write."""

    __slots__ = ()

    def end(self, audit: bool = False) -> Cleanup | None:
        if self.used:
            report_commit()
        return super().end(audit)
