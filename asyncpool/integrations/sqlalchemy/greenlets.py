"""SQLAlchemy's `greenlet_spawn`, on greenlets that are used again.

CPython maps a new stack for each greenlet, which costs a tenth of a short query's time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from greenlet import getcurrent  # type: ignore[import-untyped]

from asyncpool.integrations.sqlalchemy.private import new_greenlet

Result = TypeVar("Result")

_MOST_IDLE = 32


class Greenlets:
    """One engine's idle greenlets, each with the list that carries its calls and results."""

    def __init__(self) -> None:
        self._idle: list[tuple[Any, list[Any]]] = []

    async def run(self, function: Callable[[], Result]) -> Result:
        """Call `function`, and await whatever it passes to `await_only`."""
        current, idle = getcurrent(), self._idle
        worker, box = idle.pop() if idle else (None, [])
        if worker is None or worker.parent is not current:  # as in another thread
            worker = await new_greenlet(_work)
        worker.gr_context = current.gr_context
        box.append(function)
        request = worker.switch(box)  # an error in `function` ends the worker, and is raised here
        while request is not box:
            try:
                value = await request
            except BaseException as error:
                request = worker.throw(type(error), error, error.__traceback__)
            else:
                request = worker.switch(value)
        worker.gr_context = None
        result: Result = box.pop()
        if len(idle) < _MOST_IDLE:
            idle.append((worker, box))
        return result


def _work(box: list[Any]) -> None:
    # No variable holds a call or its result, which would keep a connection from being collected.
    while True:
        box.append(box.pop()())
        getcurrent().parent.switch(box)
