"""What must be true of a pool, whatever has happened to it."""

import weakref

_sizes = weakref.WeakKeyDictionary()


def check_always(pool):
    state = pool._state
    bag = state.bag

    # 1. Never more than max_size, except while draining after a shrink.
    size = len(bag.entries)
    assert size <= max(pool.config.max_size, _sizes.get(state, 0))
    _sizes[state] = max(size, pool.config.max_size)  # it may grow and be shrunk in one turn

    # 2. An entry has one state and at most one lease.
    reserved = (bag.connecting, bag.checking, bag.resetting, bag.closing)
    placed = [*bag.idle.values(), *bag.lent, *(entry for purpose in reserved for entry in purpose)]
    assert sorted(entry.key for entry in placed) == sorted(bag.entries)
    assert all(lease.entry is entry for entry, lease in bag.lent.items())
    assert state.jobs.keys() == {entry for purpose in reserved for entry in purpose}
    for entry in bag.idle.values():
        assert entry.close_reason is None
        assert not entry.conn.closed and entry.conn.is_clean

    # 3. Unless suspended, nobody waits beside a connection that could be lent.
    if not bag.paused and any(not lease.future.done() for lease in bag.waiters.values()):
        now = state.clock.now()
        for entry in bag.idle.values():
            assert entry.needs_ping or now >= min(state.expiry(entry), _stale_at(pool, entry))


def check_at_rest(pool):
    """For moments when nothing more will happen until time passes."""
    state = pool._state
    bag = state.bag

    # 4. Unmet demand with room to spare has a connect or a retry on its way.
    if bag.waiters and not bag.paused:
        assert not bag.idle or len(bag.checking) >= len(bag.waiters)
        if len(bag.entries) < pool.config.max_size:
            assert bag.connecting or pool._engine.filler.timer.due <= state.clock.now() + 0.5

    # 5. A waiter that has been settled is out of the queue, and none is left past its deadline.
    for lease in bag.waiters.values():
        assert not lease.future.done() and lease.entry is None
        assert lease.deadline > state.clock.now() - 0.002
    assert not (state.stopping and bag.waiters)


def check_closed(pool):
    # 6. Nothing of a closed pool remains. The loop is asked about tasks and timers.
    assert not pool._state.bag.entries
    assert not pool._state.tasks
    assert not pool.connector.live
    assert not pool.connector.misuse


def check_group(group, at_rest=False):
    pools = list(group._awake.values())
    for pool in pools:
        check_always(pool)
    assert len({pool.key for pool in pools if pool.is_open}) == sum(pool.is_open for pool in pools)
    bags = [pool._state.bag for pool in pools]
    held = sum(len(bag.entries) for bag in bags)
    assert held <= group.max_total
    if not at_rest:
        return
    assert held == group._budget._held

    # A pool that could connect for a waiter has a connection on its way, or the budget is spent
    # and nothing is idle.
    for pool, bag in zip(pools, bags, strict=True):
        if bag.waiters and not (bag.entries or bag.paused or pool.connect_error):
            assert held == group.max_total
            assert pool._state.share.promised or not any(b.idle and not b.paused for b in bags)


def _stale_at(pool, entry):
    window = pool.config.validate_after
    return float("inf") if window is None else entry.alive_at + window
