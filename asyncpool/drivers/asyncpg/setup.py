"""Codecs and SETs that a library repeats at the start of every lease, without a round trip.

Each call goes to the server the first time that a connection meets it. After that a codec is
installed from what was looked up then, and a SET goes ahead of the borrower's first statement.
"""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import Any

from asyncpool.drivers.asyncpg import messages, private
from asyncpool.drivers.asyncpg.session import Codecs, Session
from asyncpool.drivers.asyncpg.statements import install_codec, restore_types
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, Effect, Effects, Scope

_MOST_SETS = 64
_numbers = itertools.count()
# asyncpg must hear of an encoding at once, and the reset must be awaited after an idle timeout.
_is_set = re.compile(
    r"\s*set\s++(?!local\s|transaction\s|constraints\s|.*(encoding|\bnames\b|idle_session))[^;]+;?\s*",
    re.I | re.S,
).fullmatch


class _Codec:
    """Statements are bound to its methods, as the library may pass new functions each time."""

    def __init__(self, found: private.FoundType) -> None:
        self.type = found
        self.name = f"{next(_numbers)},"
        self.options: dict[str, Any] = {}

    def encode(self, value: Any) -> Any:
        return self.options["encoder"](value)

    def decode(self, data: Any) -> Any:
        return self.options["decoder"](data)


@dataclass(slots=True)
class Learned:
    """What the calls have shown on one connection."""

    #: By a call's arguments, less its functions. Text is the error for a type that is not there.
    codecs: dict[tuple[Any, ...], _Codec | str] = field(default_factory=dict)
    #: By the scope before a SET and its text: the scope after it, and what statements do there.
    sets: dict[tuple[Scope, str], tuple[Scope, Effects]] = field(default_factory=dict)


def _learned(session: Session) -> Learned:
    if session.learned is None:
        session.learned = Learned()
    return session.learned


class Setup:
    """The calls of one lease. The pool's reset undoes them, as it would any borrower's."""

    def __init__(self) -> None:
        self._missed: set[tuple[Any, ...]] = set()
        self._calls: Codecs = {}
        self._types: dict[tuple[str, str], private.FoundType] = {}

    async def set_codec(
        self, conn: private.Connection, method: str, typename: str, options: dict[str, Any]
    ) -> None:
        """Call `set_type_codec` or `set_builtin_type_codec`."""
        session, known = conn.session, _learned(conn.session).codecs
        call = functools.partial(getattr(conn, method), typename, **options)
        if session.codecs != self._calls:  # other codecs have been set
            return await call()  # type: ignore[no-any-return]
        schema = options.get("schema", "public")
        key = (method, schema, typename, options.get("format"), options.get("codec_name"))
        # Whoever asks again for a type that was missing may have created it.
        codec = None if key in self._missed else known.get(key)
        if isinstance(codec, str):
            self._missed.add(key)
            raise ValueError(codec)
        if codec is None:
            try:
                await call()
            except ValueError as error:
                if type(error) is ValueError:  # pgvector asks for types that older versions lack
                    self._missed.add(key)
                    known[key] = str(error)
                raise
            codec = known[key] = _Codec(await private.find_type(conn, typename, schema))
        codec.options = options
        if "encoder" in options:
            options = {**options, "encoder": codec.encode, "decoder": codec.decode}
        install_codec(session.server, codec.type, options)
        session.codecs[schema, typename] = self._calls[schema, typename] = call
        self._types[schema, typename] = codec.type
        session.statements.enter_codecs(session.statements.codecs + codec.name)

    def remove_codecs(self, conn: private.Connection) -> None:
        """Spare the lease's end the awaited reset that its codecs would need."""
        session = conn.session
        if not self._calls or session.codecs != self._calls:
            return
        for key, found in self._types.items():
            call = session.baseline_codecs.get(key)
            install_codec(session.server, found, call.keywords if call else {})
        restore_types(conn)
        session.codecs.clear()
        session.statements.enter_codecs("")

    @staticmethod
    def takes(sql: str) -> bool:
        """Whether `sql` is a statement for `run`."""
        return sql.isascii() and _is_set(sql) is not None

    async def run(self, conn: private.Connection, sql: str) -> str:
        session, known = conn.session, _learned(conn.session).sets
        plans, pipeline = session.plans, session.pipeline
        if plans is None or plans.always_checks or session.awaited_because:
            return await conn.execute(sql)
        keeps_scope = plans.effects.of(sql) is Effect.CONTROL
        key = (() if keeps_scope else await plans.peek(session.fetch), sql)
        if key not in known or not (pipeline.opening or session.can_defer_begin()):
            status = await conn.execute(sql)
            if len(known) >= _MOST_SETS:
                known.clear()
            if key not in known:
                known[key] = (() if keeps_scope else await plans.peek(session.fetch), Effects())
            return status
        if pipeline.opening:
            pipeline.opening = (*pipeline.opening, messages.statement(sql))
        else:
            pipeline.defer_setup([messages.statement(sql)])
        if not keeps_scope:
            if plans.assume(sql, *known[key]):
                pipeline.defer_setup([messages.statement(DISCARD_PLANS)])
            session.statements.enter(plans.scope)
        return "SET"

    def try_commit(self, conn: private.Connection) -> bool:
        """Have a transaction of nothing but SETs commit ahead of the next statement."""
        if not conn.session.pipeline.defer_commit():
            return False
        private.set_transaction(conn, None)
        return True
