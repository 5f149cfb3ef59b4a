"""The raw results of `--publish`, saved as they come, so that a run that breaks can be resumed."""

import dataclasses
import json
from pathlib import Path

from .runner import Result

_FILE = Path(__file__).with_name("results.json")


@dataclasses.dataclass
class Record:
    """One run. Times are in seconds, and sizes in bytes."""

    options: dict
    conditions: str = ""
    faults: dict = dataclasses.field(default_factory=dict)
    scenarios: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls):
        """Return the last run, or None if there was none."""
        return cls(**json.loads(_FILE.read_text())) if _FILE.exists() else None

    def save(self):
        unfinished = _FILE.with_suffix(".json.new")
        unfinished.write_text(json.dumps(vars(self), indent=1) + "\n")
        unfinished.replace(_FILE)

    def begin(self, scenario):
        """Count a scenario as failed until it ends, so that one that hangs is not run again."""
        self.add(Result(scenario, failures=dict.fromkeys(scenario.contenders, "interrupted")))

    def add(self, result):
        self.scenarios[result.scenario.name] = {
            "rounds": result.rounds,
            "failures": result.failures,
        }
        self.save()

    def result(self, scenario):
        return Result(scenario, **self.scenarios[scenario.name])
