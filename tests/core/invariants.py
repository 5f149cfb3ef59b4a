"""What must be true of a pool, whatever has happened to it."""

import weakref

_sizes = weakref.WeakKeyDictionary()


def check_always(pool):
    engine = pool._engine
    bag = engine.bag

    # 1. Never more than max_size, except while draining after a shrink.
    size = len(bag.entries)
    assert size <= max(pool.config.max_size, _sizes.get(engine, 0))
    _sizes[engine] = max(size, pool.config.max_size)  # it may grow and be shrunk in one turn

    # 2. An entry has one state and at most one lease.
    reserved = (bag.connecting, bag.checking, bag.resetting, bag.closing)
    lent = [entry for entry in bag.entries.values() if entry.loan is not None]
    placed = [*bag.idle.values(), *lent, *(entry for purpose in reserved for entry in purpose)]
    assert sorted(entry.key for entry in placed) == sorted(bag.entries)
    assert all(entry.loan.entry is entry for entry in lent)
    assert all(entry.chore is not None for purpose in reserved for entry in purpose)
    for entry in bag.idle.values():
        assert entry.retire_for is None
        assert not entry.conn.closed and entry.conn.is_clean

    # 3. Unless suspended, nobody waits beside a connection that could be lent.
    if not bag.paused and any(not loan.future.done() for loan in bag.waiters.values()):
        now = engine.clock.now()
        for entry in bag.idle.values():
            assert entry.suspect or now >= min(engine.expiry(entry), _stale_at(pool, entry))


def check_at_rest(pool):
    """For moments when nothing more will happen until time passes."""
    engine = pool._engine
    bag = engine.bag

    # 4. Unmet demand with room to spare has a connect or a retry on its way.
    if bag.waiters and not bag.paused:
        assert not bag.idle or len(bag.checking) >= len(bag.waiters)
        if len(bag.entries) < pool.config.max_size:
            assert bag.connecting or engine.filler.alarm.due <= engine.clock.now() + 0.5

    # 5. A waiter that has been settled is out of the line, and none is left past its deadline.
    for loan in bag.waiters.values():
        assert not loan.future.done() and loan.entry is None
        assert loan.deadline > engine.clock.now() - 0.002
    assert not (engine.stopping and bag.waiters)


def check_closed(pool):
    # 6. Nothing of a closed pool remains. The loop is asked about tasks and timers.
    assert not pool._engine.bag.entries
    assert not pool._engine.tasks
    assert not pool.connector.live
    assert not pool.connector.misuse


def _stale_at(pool, entry):
    window = pool.config.validate_after
    return float("inf") if window is None else entry.alive_at + window
