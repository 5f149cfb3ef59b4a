"""What a program is made of. `source` prints one as Python, and `parse` reads that back."""

from dataclasses import dataclass, fields, is_dataclass
from decimal import Decimal

_POSITIONAL = ("action", "sql", "args", "call", "step", "steps")


@dataclass(frozen=True)
class Call:
    """Calls the method `action` of a class in drivers/. SQL has `?` placeholders."""

    action: str
    sql: str = ""
    args: tuple = ()
    times: int = 1


@dataclass(frozen=True)
class Timeout:
    """A call that would never end, under a timeout that expires once it is running."""

    call: Call


@dataclass(frozen=True)
class Cancel(Timeout):
    """The same, but the cancellation ends the whole lease."""


@dataclass(frozen=True)
class Kill:
    """The server ends every connection, during a lease or between two."""


@dataclass(frozen=True)
class Block:
    """An `async with` block. It may catch the errors of its steps, and raise one at its end."""

    steps: tuple = ()
    catches: bool = False
    raises: bool = False


@dataclass(frozen=True)
class Savepoint(Block):
    """A nested transaction. An error that leaves it is caught."""


@dataclass(frozen=True)
class Acquire(Block):
    """`pool.acquire()`"""


@dataclass(frozen=True)
class Transaction(Block):
    """`pool.transaction()`"""

    settings: dict | None = None
    readonly: bool = False
    isolation: str | None = None


@dataclass(frozen=True)
class Shortcut:
    """One of the pool's own `fetch` and `execute` methods."""

    step: Call | Timeout


@dataclass(frozen=True)
class Abandon:
    """A reader that is cancelled after some turns of the event loop, wherever it then is."""

    call: Call
    turns: int
    in_transaction: bool = False


@dataclass(frozen=True)
class Reading(Call):
    """A call of `pool.reader(settings)`. It may be cancelled after some turns of the event loop."""

    settings: dict | None = None
    cancel_after: int | None = None


@dataclass(frozen=True)
class Burst:
    """Readings that start together. The pool first runs those in `known`, so they can share."""

    steps: tuple = ()
    known: tuple = ()


@dataclass(frozen=True)
class Migrate:
    """A change of schema, by another client or through the pool."""

    sql: str
    through_pool: bool = False


@dataclass(frozen=True)
class Swap:
    """Later leases get the pool's other connection. A pool has two only if its program swaps."""


@dataclass(frozen=True)
class Inspect:
    """Another client reads all committed data. Every program also ends with this."""


@dataclass(frozen=True)
class Program:
    """Each new connection starts with `settings`, and then the statements of `init`."""

    schema: tuple = ()
    settings: dict | None = None
    init: tuple = ()
    events: tuple = ()


def source(node, indent=""):
    """Return Python source for a program or a part of one, without the default values."""
    inner = indent + "    "
    if is_dataclass(node):
        opening, closing, parts = f"{type(node).__name__}(", ")", []
        for position, field in enumerate(fields(node)):
            value = getattr(node, field.name)
            if value != field.default:
                is_positional = field.name in _POSITIONAL and position == len(parts)
                parts.append(("" if is_positional else f"{field.name}=") + source(value, inner))
    elif isinstance(node, tuple):
        opening, closing, parts = "(", ")", [source(item, inner) for item in node]
    else:
        return repr(node)
    comma = "," if isinstance(node, tuple) and len(node) == 1 else ""
    line = opening + ", ".join(parts) + comma + closing
    if len(indent + line) <= 100 and "\n" not in line:
        return line
    return opening + "\n" + "".join(f"{inner}{part},\n" for part in parts) + indent + closing


def parse(text):
    """Return the program that `source` printed."""
    return eval(text, globals() | {"Decimal": Decimal})
