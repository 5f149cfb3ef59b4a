"""Makes a failing program as short as it can be while it fails in the same way."""

import time
from dataclasses import fields, is_dataclass, replace

from .program import Call, Savepoint


async def shrink(program, difference, compare, seconds=45):
    """Return a smaller program and its difference. `compare` is awaited with each candidate."""
    deadline = time.monotonic() + seconds
    position, has_shrunk = 0, False
    while time.monotonic() < deadline:
        candidates = list(_simpler(program))
        if position >= len(candidates):
            if not has_shrunk:
                break
            position, has_shrunk = 0, False
            continue
        try:
            found = await compare(candidates[position])
        except Exception:  # what is left of its schema does not load
            found = None
        if found and found.is_like(difference):
            program, difference, has_shrunk = candidates[position], found, True
        else:
            position += 1
    return program, difference


def _simpler(node):
    """Yield copies of a program, or of a part of one, that each lack one thing."""
    if isinstance(node, tuple):
        if len(node) > 5:
            yield node[: len(node) // 2]
        for at in reversed(range(len(node))):
            yield node[:at] + node[at + 1 :]
        for at, item in enumerate(node):
            if isinstance(item, Savepoint):
                yield node[:at] + item.steps + node[at + 1 :]
            for simpler in _simpler(item):
                yield (*node[:at], simpler, *node[at + 1 :])
    elif isinstance(node, Call):
        if node.times > 1:
            yield replace(node, times=1)
    elif is_dataclass(node):
        for field in reversed(fields(node)):
            value = getattr(node, field.name)
            if isinstance(value, tuple) or is_dataclass(value):
                for simpler in _simpler(value):
                    yield replace(node, **{field.name: simpler})
            elif value and field.default in (None, False):
                yield replace(node, **{field.name: field.default})
