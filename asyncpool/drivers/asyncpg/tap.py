"""Listening in on the server's replies, for what asyncpg does not tell."""

from __future__ import annotations

import asyncio
from typing import Any

READY_AND_IDLE = b"Z\0\0\0\5I"


class Tap(asyncio.BaseProtocol):
    """Stands between a transport and asyncpg's protocol object."""

    def __init__(self, protocol: Any) -> None:
        self._protocol = protocol
        self._tail = READY_AND_IDLE  # the last bytes received

    @property
    def is_quiet(self) -> bool:
        """Whether the server's last word was that it is ready, outside any transaction.

        It is not after a prepare, which asyncpg sends with no Sync, nor after a server's goodbye.
        """
        return self._tail.endswith(READY_AND_IDLE)

    @property
    def is_aborted(self) -> bool:
        """Whether the server's last word was that the transaction has failed."""
        return self._tail.endswith(b"Z\0\0\0\5E")

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


class PlainTap(Tap, asyncio.Protocol):
    """Passes everything on unchanged."""

    def data_received(self, data: bytes) -> None:
        self._tail = self._tail[-6:] + data[-6:]
        self._protocol.data_received(data)
