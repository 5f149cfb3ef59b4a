"""Runs a program both ways, and finds the first difference that is not allowed."""

from dataclasses import dataclass

from . import allowed
from .bare import BareRun
from .outcome import HANGS, Outcome
from .pooled import PooledRun
from .program import source


@dataclass(frozen=True)
class Difference:
    got: Outcome
    right: Outcome

    def is_like(self, other):
        return (self.got.error, self.right.error) == (other.got.error, other.right.error)

    def __str__(self):
        right = allowed.UNCOMMITTED_WORK if allowed.must_report_loss(self.right) else self.right
        return f"at     {source(self.got.step)}\ngot    {self.got}\nright  {right}"


async def compare(driver, database, program):
    """Return a `Difference`, or None if the pool behaved."""
    pooled = await PooledRun(driver, database, program).run()
    refused = {}
    while True:
        bare = await BareRun(driver, database, program, refused).run()
        assert bare[-1].error != HANGS, f"the bare driver hangs at {source(bare[-1].step)}"
        position = _first_disagreement(pooled, bare, refused)
        if position is None:
            return None
        got, right, earlier = pooled[position], bare[position], pooled[:position]
        if allowed.may_part_ways(driver, got, right, earlier):
            return None
        if position in refused or not allowed.may_refuse(got, right, earlier, refused):
            return Difference(got, right)
        # To see that it had no effect, start again and let the bare connection fail there too.
        refused[position] = got


def _first_disagreement(pooled, bare, refused):
    for position, (got, right) in enumerate(zip(pooled, bare, strict=True)):
        if got.step != right.step or not (position in refused or allowed.agree(got, right)):
            return position
    return None
