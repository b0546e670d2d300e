"""What a tuning has found."""

from dataclasses import dataclass, field
from enum import StrEnum

from llamasup.placement import Placement
from llamasup.tune.target import Changes
from llamasup.tune.verdict import Pairs
from llamasup.tune.workloads import Workload


class Outcome(StrEnum):
    FASTER = "faster"
    TRADE_OFF = "a trade-off"  # It speeds up one workload, and may slow another.
    NO_GAIN = "no gain"
    RULED_OUT = "ruled out"
    FAILED = "failed"
    NO_TIME = "no time"


@dataclass(frozen=True)
class Trial:
    changes: Changes
    outcome: Outcome
    reason: str


@dataclass(frozen=True)
class Choice:
    """Options that are only ever shown, as they cost quality or else may cost some speed."""

    changes: Changes
    effect: str
    changes_quality: bool


@dataclass
class Result:
    before: Placement
    after: Placement
    changes: Changes = field(default_factory=dict)  # the recommended ones
    speeds: dict[Workload, Pairs] = field(default_factory=dict)  # `after` is empty without changes
    trials: list[Trial] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
