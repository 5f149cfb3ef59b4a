"""What a pool reports about itself: counters, snapshots, holders and health."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, TypeAlias

ReplicaStatus: TypeAlias = Literal["ready", "unreachable", "untrusted"]


class CloseReason(StrEnum):
    """Why the pool closed a connection."""

    IDLE_TIMEOUT = "idle_timeout"
    MAX_IDLE = "max_idle"
    MAX_TOTAL = "max_total"
    MAX_LIFETIME = "max_lifetime"
    MAX_USES = "max_uses"
    SHRINK = "shrink"
    EXPIRED = "expired"
    FAILOVER = "failover"
    EVICTED = "evicted"
    OVERDUE = "overdue"
    BROKEN = "broken"
    INTERRUPTED = "interrupted"
    PING_FAILED = "ping_failed"
    RESET_FAILED = "reset_failed"
    INIT_FAILED = "init_failed"
    SETUP_FAILED = "setup_failed"
    POOL_CLOSED = "pool_closed"


class Counters:
    """The running totals behind `PoolStats`. They outlast a close and a reopen."""

    def __init__(self) -> None:
        self.cache_hits = self.shared_hits = self.handoffs = self.batched_reads = (
            self.had_to_wait
        ) = 0
        self.timeouts = self.deadlocks = self.rejections = 0
        self.connects = self.connect_failures = self.bad_connections = 0
        self.quick_resets = self.awaited_resets = 0
        self.claimed_overdue = self.leaks = self.dropped_handles = 0
        self.loop_stalls = self.clock_jumps = 0
        self.request_time = self.wait_time = self.checkout_time = 0.0
        self.connect_time = self.overdue_checkout_time = 0.0
        self.closes = dict.fromkeys(CloseReason, 0)

    def add(self, other: "Counters", times: int = 1) -> None:
        """Add another pool's totals to these."""
        for name, value in vars(other).items():
            if name != "closes":
                setattr(self, name, getattr(self, name) + times * value)
        for reason, count in other.closes.items():
            self.closes[reason] += times * count


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolStats:
    """A snapshot of a pool's gauges and totals. Times are in seconds."""

    name: str
    max_size: int
    min_idle: int

    size: int  # idle + in_use + checking + resetting
    idle: int
    in_use: int
    waiting: int
    connecting: int
    checking: int
    resetting: int
    closing: int

    cache_hits: int  # leases from the task-local cache
    shared_hits: int  # ... from the shared list
    handoffs: int  # ... handed to a waiter
    batched_reads: int = 0  # reads that went along on the lease of another
    had_to_wait: int
    timeouts: int
    deadlocks: int
    rejections: int  # turned away by max_waiters
    request_time: float  # spent by the requests that got a connection
    wait_time: float  # spent in the queue, whatever the outcome
    checkout_time: float  # of the leases that have ended

    connects: int
    connect_failures: int
    connect_time: float
    bad_connections: int
    closes: Mapping[CloseReason, int]
    quick_resets: int  # nothing to wait for: pipelined, or already clean
    awaited_resets: int

    claimed_overdue: int
    overdue_checkout_time: float
    leaks: int
    dropped_handles: int
    loop_stalls: int
    clock_jumps: int

    # The figures above are the primary's alone.
    replicas: "tuple[ReplicaStats, ...]" = ()
    primary_reads: int = 0  # the reads and read-only transactions that no replica took

    @property
    def requests(self) -> int:
        """Leases granted so far, and reads that shared one."""
        return self.cache_hits + self.shared_hits + self.handoffs + self.batched_reads

    @property
    def average_request_time(self) -> float:
        """Mean time from asking to getting a connection."""
        return _mean(self.request_time, self.requests)

    @property
    def average_wait_time(self) -> float:
        """Mean time in the queue, among the requests that had to wait."""
        return _mean(self.wait_time, self.had_to_wait - self.waiting)

    @property
    def average_checkout_time(self) -> float:
        """Mean length of a finished lease."""
        return _mean(self.checkout_time, self.requests - self.in_use)

    @property
    def average_overdue_checkout_time(self) -> float:
        """Mean length of the leases that were claimed as overdue."""
        return _mean(self.overdue_checkout_time, self.claimed_overdue)


@dataclass(frozen=True, slots=True)
class ReplicaStats:
    """A snapshot of one replica, in `PoolStats.replicas`."""

    name: str
    status: ReplicaStatus
    detail: str  # why it is not ready, or that its replay is paused
    lag: float | None  # seconds since the oldest commit that it is known to lack
    reads: int  # reads and read-only transactions
    share: float  # of all those of the pool, from 0 to 1
    pool: PoolStats

    def __str__(self) -> str:
        lag = "" if self.lag is None else f", {self.lag:.3f} s behind"
        detail = self.detail and f" ({self.detail})"
        return f"{self.status}{detail}{lag}, {self.share:.0%} of reads"


@dataclass(frozen=True, slots=True, kw_only=True)
class Holder:
    """One lease that is out now. Places read like `orders.py:41`."""

    held_for: float
    in_transaction: bool
    label: str | None
    task: str
    borrowed_at: str
    awaiting: str | None  # None once the borrowing task has finished
    # Set once a statement has waited about a second for a lock in the database.
    lock_wait: str | None = None  # like "waiting for a lock behind pid 71 (borrowed at db.py:12)"
    blocked_by: int | None = None  # that pid, if the server tells

    def __str__(self) -> str:
        return f"held {self.held_for:.1f}s{self.whereabouts}"

    @property
    def whereabouts(self) -> str:
        """All but the time, as it ends a sentence."""
        transaction = " in a transaction" if self.in_transaction else ""
        label = "" if self.label is None else f" for {self.label[:80]!r}"
        now = f"now at {self.awaiting}" if self.awaiting else "by a task that has finished"
        lock = "" if self.lock_wait is None else f", {self.lock_wait}"
        return f"{transaction}{label}, borrowed at {self.borrowed_at}, {now}{lock}"


@dataclass(frozen=True, slots=True)
class Health:
    """The answer of `Pool.health`. It is true only when the status is "healthy"."""

    status: Literal["healthy", "saturated", "unreachable", "suspended", "closed"]
    detail: str
    # Set while new connections fail, even if old ones still work.
    connect_error: BaseException | None = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return self.status == "healthy"


def _mean(total: float, count: int) -> float:
    return total / count if count > 0 else 0.0
