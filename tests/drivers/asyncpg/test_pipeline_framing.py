"""The pipeline's framing, against a model of the server's message loop, split at any byte."""

import asyncio
import functools

from hypothesis import given, settings
from hypothesis import strategies as st

from asyncpool.drivers.asyncpg import pipeline as pipeline_module
from asyncpool.drivers.asyncpg.messages import Reset, frame, statement, with_setup
from asyncpool.drivers.asyncpg.pipeline import Pipeline
from asyncpool.drivers.postgres import BEGIN_RESET

RESET = ["RESET ALL", "CLOSE ALL"]
WHOLE_RESET = [BEGIN_RESET, *RESET, "COMMIT"]
EXTRAS = ("SELECT", "SET LOCAL", "DISCARD PLANS")
READY = frame(b"Z", b"I")
ERROR = frame(b"E", b"SERROR\0VERROR\0C26000\0Mgone\0\0")
# Their payloads look like the frames that the pipeline counts.
ASIDES = [frame(b"S", b"name\0C\0"), frame(b"A", b"\0\0\0\4Z\0E\0")]
NOTICE = frame(b"N", b"VERROR\0\0")
REQUESTS = {
    "simple": frame(b"Q", b"mine\0"),
    "extended": statement("mine") + frame(b"S"),
}


def frames(data):
    while data:
        end = 1 + int.from_bytes(data[1:5])
        yield data[:end]
        data = data[end:]


class Server:
    """Answers as the protocol prescribes, skipping to the next Sync after an error."""

    def __init__(self, failing_steps, asides):
        self.failing_steps, self.asides = failing_steps, list(asides)
        self.statements, self.ran, self.steps = {}, [], 0
        self.output, self.sent_asides = b"", []
        self.skipping = self.aborted = False

    def set_protocol(self, protocol):
        pass

    def is_closing(self):
        return self.aborted

    def abort(self):
        self.aborted = True

    def aside(self):
        if self.asides and (aside := self.asides.pop()):
            self.output += aside
            self.sent_asides.append(aside)

    def write(self, data):
        for message in frames(bytes(data)):
            kind, fields = message[:1], message[5:].split(b"\0")
            if kind == b"S":
                self.skipping = False
                self.output += READY
            elif not self.skipping:
                self.handle(kind, fields)

    def handle(self, kind, fields):
        if kind == b"C":
            self.output += frame(b"3")
        elif kind == b"P":
            self.statements[fields[0]] = fields[1].decode()
            self.output += frame(b"1")
        elif kind == b"B":
            self.portal = self.statements[fields[1]]
            self.output += frame(b"2")
        elif kind == b"Q":
            self.run(fields[0].decode())
            self.output += READY
        else:
            self.run(self.portal)

    def run(self, sql):
        self.aside()
        if sql != "mine":
            self.steps += 1
            self.output += NOTICE if self.steps % 3 == 0 else b""
            if self.steps in self.failing_steps:
                self.skipping = True
                self.ran.append("failed")
                self.output += ERROR
                return
        self.ran += [] if sql.startswith(EXTRAS) else [sql]
        self.output += frame(b"C", sql.encode() + b"\0")


class Client:
    """Stands for asyncpg's protocol object, and for the session."""

    is_cancelling = False

    def __init__(self):
        self.received = b""

    def data_received(self, data):
        self.received += data

    def is_closed(self, *_):
        return False

    def query(self, *_):
        yield asyncio.Future()
        self.received = b""  # the reply that was feigned

    connection_made = on_report = clear_statement_cache = _on_waiter_completed = is_closed


def connect(client, server):
    """A pipeline whose reset has been prepared on the server."""
    pipeline = Pipeline(client, server, client)
    pipeline.reset = Reset([*RESET, "SELECT"], "SELECT", prepares=True)
    for message in frames(b"".join(pipeline.reset.fresh)):
        if message.startswith(b"P"):
            server.handle(b"P", message[5:].split(b"\0"))
    server.output = b""
    return pipeline


def feed(pipeline, data):
    pipeline.get_buffer(-1)[: len(data)] = data
    pipeline.buffer_updated(len(data))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    leases=st.lists(
        st.tuples(st.sampled_from(list(REQUESTS)), st.booleans(), st.integers(0, 4)),
        min_size=1,
        max_size=5,
    ),
    failing_steps=st.sets(st.integers(1, 30), max_size=2),
    asides=st.lists(st.sampled_from([b"", b"", *ASIDES]), max_size=30),
    sizes=st.lists(st.sampled_from([1, 2, 3, 5, 7, 16, 61, 4096]), min_size=1, max_size=8),
)
def test_each_statement_runs_once_behind_a_whole_reset(leases, failing_steps, asides, sizes):
    server, client = Server(failing_steps, asides), Client()
    pipeline = connect(client, server)
    pieces = 0

    def deliver(limit):
        nonlocal pieces
        while server.output and limit:
            size = sizes[pieces % len(sizes)]
            piece, server.output = server.output[:size], server.output[size:]
            pieces, limit = pieces + 1, limit - 1
            feed(pipeline, piece)

    async def main():
        for request, flushed_first, head_start in leases:
            server.ran, server.sent_asides, client.received = [], [], b""
            pipeline.defer_reset(pipeline.reset.usual)
            pipeline.stop_timer()
            server.aside()
            if flushed_first:
                pipeline.flush()
            deliver(head_start)
            pipeline.write(REQUESTS[request])
            deliver(-1)

            assert server.ran[-len(WHOLE_RESET) - 1 :] == [*WHOLE_RESET, "mine"]
            assert server.ran.count("mine") == 1
            seen = list(frames(client.received))
            own = [frame(b"1"), frame(b"2")] if request == "extended" else []
            assert [f for f in seen if f not in ASIDES] == [*own, frame(b"C", b"mine\0"), READY]
            assert [f for f in seen if f in ASIDES] == server.sent_asides
            assert pipeline.is_idle and not server.aborted

    asyncio.run(main())


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    request=st.sampled_from(list(REQUESTS)),
    steps=st.lists(
        st.sampled_from(["send", "reset", "setup", "flush", "read", "aside"]), max_size=8
    ),
    failing_steps=st.sets(st.integers(1, 4), max_size=2),
    size=st.sampled_from([1, 3, 7, 16, 4096]),
)
def test_a_statement_runs_once_behind_a_rollback_and_a_setup(request, steps, failing_steps, size):
    server, client = Server(failing_steps, []), Client()
    pipeline = connect(client, server)

    def read():
        piece, server.output = server.output[:size], server.output[size:]
        feed(pipeline, piece)

    def aside():
        server.output += ASIDES[1]

    async def main():
        actions = {
            "send": pipeline.send_rollback,
            "reset": functools.partial(pipeline.defer_reset, pipeline.reset.usual),
            "setup": functools.partial(pipeline.defer_setup, [statement("SET mine")]),
            "flush": pipeline.flush,
            "read": read,
            "aside": aside,
        }
        pipeline.defer_rollback()
        for step in steps:
            actions[step]()
        pipeline.stop_timer()
        pipeline.write(REQUESTS[request])
        while server.output:
            read()

    asyncio.run(main())
    assert server.ran.index("ROLLBACK") < server.ran.index("mine") == len(server.ran) - 1
    state = pending = {"last borrower"}
    for sql in server.ran:
        changes = {"RESET ALL": set(), "SET mine": pending | {"set up"}, "failed": state}
        pending = changes.get(sql, pending)
        state = pending if sql == "COMMIT" else state
    expected = {"last borrower"}
    for step in steps:
        expected = {"reset": set(), "setup": expected | {"set up"}}.get(step, expected)
    assert state == pending == expected
    seen = list(frames(client.received))
    own = [frame(b"1"), frame(b"2")] if request == "extended" else []
    assert [f for f in seen if f not in ASIDES] == [*own, frame(b"C", b"mine\0"), READY]
    assert seen.count(ASIDES[1]) == steps.count("aside")
    assert pipeline.is_idle and not server.aborted


async def test_a_reset_that_keeps_failing_drops_the_connection_and_runs_nothing():
    server = Server(failing_steps=range(100), asides=[])
    pipeline = connect(Client(), server)
    pipeline.defer_reset(pipeline.reset.usual)
    pipeline.stop_timer()
    pipeline.write(REQUESTS["extended"])
    while server.output:
        piece, server.output = server.output, b""
        feed(pipeline, piece)
    assert server.aborted
    assert server.ran == ["failed"] * pipeline_module._ATTEMPTS


def test_a_reset_that_prepares_the_others_is_not_replaced_by_one_of_them():
    reset = Reset(("RESET ALL", "SELECT WHERE false"), "SELECT ''", prepares=True)
    due = with_setup(reset.fresh, [statement("SET mine")])
    assert reset.merge(due, reset.usual) == reset.fresh
