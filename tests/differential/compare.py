"""Runs a program both ways, and finds the first difference that is not allowed."""

from dataclasses import dataclass

from . import allowed
from .program import source
from .run import BareRun, Outcome, PooledRun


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
        for position, (got, right) in enumerate(zip(pooled, bare, strict=True)):
            if right.error == "hangs":
                raise AssertionError(f"the bare driver hangs at {source(right.step)}")
            if got.step == right.step and (position in refused or allowed.agree(got, right)):
                continue
            if allowed.ends_comparison(got, right, pooled[:position]):
                return None
            if position in refused or not allowed.may_refuse(
                got, right, pooled[:position], refused
            ):
                return Difference(got, right)
            # To see that it had no effect, start again and let the bare connection fail there.
            refused[position] = got
            break
        else:
            return None
