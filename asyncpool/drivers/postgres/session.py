"""What both PostgreSQL drivers keep beside a connection."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from asyncpool.drivers.failover import WriteAccess
from asyncpool.drivers.postgres.baseline import Baseline, Fetch
from asyncpool.drivers.postgres.plans import Plans
from asyncpool.drivers.postgres.quoting import identifier

if TYPE_CHECKING:
    from asyncpool.drivers.postgres.stalls import Identity

PoolerMode = Literal["session", "transaction"]


class PostgresSession(ABC):
    """A connection as `PostgresConnector` sees it. The connector fills in the attributes."""

    #: How the pooler or proxy in front of the server assigns sessions. None if there is none.
    pooler: PoolerMode | None = None
    #: The server's name, if it only speaks PostgreSQL's protocol.
    other_server: str | None = None
    #: None on another server, and if the pooler was known to share sessions.
    identity: Identity | None = None
    #: What the session is given before `init`: the pool's `settings`, and what a pooler set.
    settings: dict[str, Any]
    #: The statements and arguments that `init` sent. The driver records them.
    init_texts: list[str]
    baseline: Baseline
    write_access: WriteAccess
    #: The driver sets this after the baseline, if the session is our own.
    plans: Plans | None = None
    #: What is still to be sent after a reader's statement, starting with ROLLBACK.
    read_ending: Sequence[str] = ()

    @property
    @abstractmethod
    def announced_pid(self) -> int:
        """The process id that was announced at login. A pooler makes one up."""

    @abstractmethod
    def reported(self, name: str) -> str | None:
        """The value that the server last reported for a setting, if it reports that one."""

    @abstractmethod
    async def run(self, sql: str) -> object:
        """Run the pool's own SQL, without beginning a transaction."""

    @abstractmethod
    async def fetch(self, sql: str) -> Sequence[Sequence[Any]]:
        """Run one query of the pool's own, and leave no prepared statement behind."""

    @abstractmethod
    def clear_statement_cache(self) -> None:
        """Have the driver prepare its statements anew."""

    @abstractmethod
    def abort(self) -> None:
        """Drop the connection at once."""

    @property
    def is_own_postgres_session(self) -> bool:
        """Whether the baseline's SQL applies: the server is PostgreSQL, and the session is ours."""
        return self.other_server is None and self.pooler != "transaction"

    def take_rollback(self) -> str:
        """The SQL that ends the lease's transaction."""
        ending, self.read_ending = self.read_ending, ()
        return "; ".join(ending) or "ROLLBACK"

    async def backend_pid(self) -> int:
        [(pid,)] = await self.fetch("SELECT pg_catalog.pg_backend_pid()")
        return int(pid)

    async def drop_prepared(
        self, is_borrowers: Callable[[str], bool], fetch: Fetch | None = None
    ) -> set[str]:
        """Drop what a borrower prepared, in SQL or by name. Returns the names that were there."""
        fetch = fetch or self.fetch
        rows = await fetch("SELECT name, from_sql::text FROM pg_catalog.pg_prepared_statement()")
        present = {name for name, _ in rows}
        if not self.baseline.prepared <= present:
            raise RuntimeError("a borrower dropped a statement that init had prepared")
        for name, from_sql in rows:
            if (from_sql == "true" or is_borrowers(name)) and name not in self.baseline.prepared:
                await fetch(f"DEALLOCATE {identifier(name)}")
        return present

    async def check_init_objects(self) -> None:
        if self.baseline.init_objects and await self.fetch(self.baseline.init_objects_query()):
            raise RuntimeError("the borrower changed the locks, cursors or temp objects of init")
