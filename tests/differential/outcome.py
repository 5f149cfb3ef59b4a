"""What a run notes of each step."""

from dataclasses import dataclass, field
from enum import Enum, auto

CONNECTION_LOST = "connection lost"
HANGS = "hangs"


class Status(Enum):
    """What a bare connection says of its transaction."""

    IDLE = auto()
    READING = auto()
    UNSURE = auto()  # it may hold work that does not show as a write
    WRITTEN = auto()
    ABORTED = auto()


@dataclass(frozen=True)
class State:
    """What was known of the bare connection just before an outcome."""

    lease: object = None  # the Acquire, Transaction or Shortcut that it serves
    status: Status = Status.IDLE
    has_written: bool = False
    is_dead: bool = False


@dataclass(frozen=True)
class Outcome:
    """What a step gave. For a block, that is how it ended."""

    step: object
    value: str | None = None
    error: str | None = None
    message: str = field(default="", compare=False)
    state: State = field(default=State(), compare=False)

    def __str__(self):
        return f"{self.error}: {self.message}" if self.error else f"{self.value:.600}"
