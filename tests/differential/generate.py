"""Makes a program from a seed.

A fault in a cache shows only when the same few statements meet the same few changes again and
again. So each program draws a small part of the vocabulary, and uses nothing else.
"""

import random
from dataclasses import dataclass, replace

from .program import (
    Abandon,
    Acquire,
    Burst,
    Call,
    Cancel,
    Inspect,
    Kill,
    Migrate,
    Program,
    Reading,
    Savepoint,
    Shortcut,
    Swap,
    Timeout,
    Transaction,
)

SHORTCUTS = ("fetch", "fetchrow", "fetchval", "execute", "executemany", "executemany_lazily")
BATCHES = ("executemany", "fetchmany", "copy_in")
MISHAPS = ("error", "timeout", "death", "abandon")


class Statement:
    """A text of SQL and the arguments to try it with. A tuple stands for several arguments."""

    def __init__(self, sql, *arguments):
        self.sql = sql
        self.arguments = [each if isinstance(each, tuple) else (each,) for each in arguments]


class Read(Statement):
    """A query that changes nothing."""


class Write(Statement):
    """A statement that can be run in a batch."""


class Batch(Write):
    """A statement that is run only in batches."""


class Copy(Statement):
    """The name of a table, and values to copy into its column `n`."""


@dataclass(frozen=True)
class Topic:
    """Statements, and whatever can change their meaning."""

    statements: tuple
    schema: tuple = ()
    changes: tuple = ()  # SQL that changes the session
    settings: tuple = ()  # for pool.transaction()
    migrations: tuple = ()
    init: tuple = ()  # for a new connection: SQL, or a mapping for the pool's `settings`


@dataclass(frozen=True)
class Vocabulary:
    """The SQL of one kind of database."""

    schema: tuple
    topics: tuple
    insert: Write  # in every program, so that there is work to lose
    failing: tuple
    endless: tuple
    large: Read  # its result grows with its argument
    control: tuple = ()  # what ends or changes a transaction, where a reader may run that
    fatal: tuple = ()  # these end their own connection; empty where connections cannot die
    repeats: tuple = (1, 1, 2)  # how often in a row a call may be made


def generate(driver, seed, with_readers=False):
    """Return the program that this seed stands for."""
    return (_ReaderGenerator if with_readers else _Generator)(driver, seed).program()


class _Generator:
    def __init__(self, driver, seed):
        self.random = random.Random(f"{driver.name} {seed}")
        self.driver = driver
        self.vocabulary = vocabulary = driver.database.vocabulary
        # Consecutive seeds go through the topics in turn, so that a short run meets them all.
        self.topics = [vocabulary.topics[seed % len(vocabulary.topics)]]
        if self.chance(0.4) and (other := self.random.choice(vocabulary.topics)) not in self.topics:
            self.topics.append(other)
        self.statements = [each for topic in self.topics for each in self.some(topic.statements, 3)]
        self.changes = [Call("execute", sql) for sql in self.some(self.all("changes"), 3)]
        self.client_change = self.chance(0.25) and self.random.choice(driver.client_changes)
        self.settings = self.some(self.all("settings"), 2)
        self.migrations = self.some(self.all("migrations"), 4)
        self.mishaps = [each for each in MISHAPS if self.chance(0.3)]
        if not vocabulary.fatal and "death" in self.mishaps:
            self.mishaps.remove("death")
        self.swaps = self.chance(0.2)

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, items, most):
        return self.random.sample(items, min(most, len(items)))

    def all(self, name):
        return [item for topic in self.topics for item in getattr(topic, name)]

    def choose(self, *options):
        """Call one of the functions in (weight, function) pairs."""
        weights, functions = zip(*options, strict=True)
        return self.random.choices(functions, weights)[0]()

    def program(self):
        init = self.some(self.all("init"), 1) if self.chance(0.3) else []
        return Program(
            schema=(*self.vocabulary.schema, *self.all("schema")),
            settings=next((each for each in init if isinstance(each, dict)), None),
            init=tuple(each for each in init if isinstance(each, str)),
            events=tuple(self.event() for _ in range(self.random.randint(10, 18))),
        )

    def event(self):
        return self.choose(
            (4, self.acquire),
            (4, self.transaction),
            (3, self.shortcut),
            (3 * bool(self.migrations), self.migrate),
            (2 * self.swaps, Swap),
            (2 * ("abandon" in self.mishaps), self.abandon),
            (0.5 * ("death" in self.mishaps), Kill),
            (0.5, Inspect),
        )

    def acquire(self):
        begin = [Call("begin")] if self.chance(0.2) else []
        steps = [*self.client_steps(), *begin, *self.steps()]
        if self.chance(0.2):
            steps += [Call(self.random.choice(("commit", "rollback"))), *self.steps(after=steps)]
        if self.chance(0.8):
            steps.append(Call("commit"))
        return Acquire(tuple(steps), **self.error_handling())

    def transaction(self):
        has_settings = self.settings and self.chance(0.6)
        return Transaction(
            (*self.client_steps(), *self.steps()),
            settings=self.random.choice(self.settings) if has_settings else None,
            readonly=self.chance(0.08),
            isolation="serializable" if self.chance(0.08) else None,
            **self.error_handling(),
        )

    def shortcut(self):
        if "timeout" in self.mishaps and self.chance(0.2):
            return Shortcut(Timeout(self.call(self.vocabulary.endless, SHORTCUTS, repeat=False)))
        if self.changes and self.chance(0.15):
            return Shortcut(self.random.choice(self.changes))
        fails = "error" in self.mishaps and self.chance(0.2)
        statements = self.vocabulary.failing if fails else self.statements
        return Shortcut(self.call(statements, SHORTCUTS))

    def migrate(self):
        return Migrate(self.random.choice(self.migrations), through_pool=self.chance(0.2))

    def abandon(self):
        reads = [each for each in self.statements if isinstance(each, Read)] or [Read("select 1")]
        call = self.call(reads, ["fetch"], repeat=False)
        return Abandon(call, turns=self.random.randrange(8), in_transaction=self.chance(0.5))

    def error_handling(self):
        return {"catches": self.chance(0.6), "raises": self.chance(0.1)}

    def client_steps(self):
        return [Call(self.client_change)] if self.client_change and self.chance(0.3) else []

    def steps(self, after=()):
        """Return some statements, with changes to the session before and after them.

        No text runs on both sides of a change in one lease. The bare connection's own caches
        would be stale then, and it would be no judge of the right answer.
        """
        used = repr(after)
        statements = [each for each in self.statements if repr(each.sql) not in used]
        steps = self.some(self.changes, self.random.choice((0, 0, 1, 1, 2)))
        if statements:
            steps += [self.step(statements) for _ in range(self.random.randint(1, 3))]
        if self.chance(0.15):
            steps += self.some(self.changes, 1)
        return steps

    def step(self, statements, nested=False):
        vocabulary, mishaps = self.vocabulary, self.mishaps
        return self.choose(
            (10, lambda: self.call(statements)),
            (2 * bool(mishaps), lambda: self.call([vocabulary.insert])),
            (1 * (not nested), lambda: self.savepoint(statements)),
            (2 * ("error" in mishaps), lambda: self.call(vocabulary.failing)),
            (2 * ("timeout" in mishaps), self.timeout),
            (1 * ("death" in mishaps), Kill),
            (1 * ("death" in mishaps), lambda: self.call(vocabulary.fatal)),
        )

    def savepoint(self, statements):
        steps = [self.step(statements, nested=True) for _ in range(self.random.randint(1, 2))]
        return Savepoint(tuple(steps), catches=self.chance(0.3), raises=self.chance(0.3))

    def timeout(self):
        call = self.call(self.vocabulary.endless, SHORTCUTS, repeat=False)
        return Timeout(call) if self.chance(0.7) and self.driver.outlives(call) else Cancel(call)

    def call(self, statements, only=None, repeat=True):
        def actions(statement):
            if isinstance(statement, Batch):
                known = [each for each in self.driver.actions[Write] if each.startswith(BATCHES)]
            else:
                known = self.driver.actions[type(statement)]
            return [action for action in known if only is None or action in only]

        statement = self.random.choice([*filter(actions, statements)] or [self.vocabulary.insert])
        action = self.random.choice(actions(statement))
        arguments = statement.arguments or [()]
        if action.startswith(BATCHES):
            args = tuple(self.random.choices(arguments, k=3))
        else:
            args = self.random.choice(arguments)
        is_slow = action == "executemany_thousands"
        times = self.random.choice(self.vocabulary.repeats) if repeat and not is_slow else 1
        return Call(action, statement.sql, args, times)


class _ReaderGenerator(_Generator):
    """Bursts of reads among the other events. Most reads are alike, so that they can share."""

    def program(self):
        reads = [each for each in self.statements if isinstance(each, Read)]
        self.usual = [self.reading(reads or [Read("select 1")]) for _ in range(2)]
        # It is quick and small until its argument is large, by when it shares a connection.
        self.usual.append(Reading("fetch", self.vocabulary.large.sql, (1,)))
        program = super().program()
        return replace(program, events=(*program.events[:5], self.burst()))

    def event(self):
        return self.burst() if self.chance(0.5) else super().event()

    def burst(self):
        odd = [self.neighbour() for _ in range(3)]
        readings = [
            self.random.choice(odd if self.chance(0.3) else self.usual)
            for _ in range(self.random.randint(8, 24))
        ]
        steps = tuple(self.cancelled(each) if self.chance(0.1) else each for each in readings)
        quick = [each for each in odd if not each.cancel_after and each.sql != self.usual[-1].sql]
        return Burst(steps, known=(*self.usual, *quick) if self.chance(0.7) else ())

    def neighbour(self):
        vocabulary = self.vocabulary
        no_reads = [*(call.sql for call in self.changes), *self.some(vocabulary.control, 1)]
        return self.choose(
            (2, lambda: self.reading(self.statements)),
            (2, lambda: self.reading(vocabulary.failing)),
            (3 * bool(no_reads), lambda: self.reading(list(map(Statement, no_reads)))),
            (2, lambda: self.reading([vocabulary.large])),
            (1, lambda: self.cancelled(self.reading(vocabulary.endless))),
        )

    def reading(self, statements):
        call = self.call(statements, ("fetch", "fetchrow", "fetchval"), repeat=False)
        settings = self.random.choice(self.settings) if self.settings and self.chance(0.5) else None
        return Reading(call.action, call.sql, call.args, settings=settings)

    def cancelled(self, reading):
        return replace(reading, cancel_after=self.random.choice((1, 2, 3, 5, 8, 20, 100)))
