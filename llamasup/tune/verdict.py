"""Telling a gain from noise, by runs in pairs. No I/O, and no clock."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

MIN_PAIRS, MAX_PAIRS = 3, 6
GUARD_PAIRS = 2  # These suffice to show that a speed is kept.
MARGIN = 1.05  # A smaller change is not worth an option, however certain it is.
HOPELESS = 0.8  # One pair with this ratio is enough to give up.
# Student's t for an interval of 95%, by the number of pairs.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57}


class Verdict(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    NOISE = "within the noise"


@dataclass
class Pairs:
    """One workload's speeds. The two runs of a pair were neighbours, so drift cancels out."""

    before: list[float] = field(default_factory=list)
    after: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.after)

    @property
    def ratio(self) -> float:
        return math.exp(statistics.fmean(self._logs))

    @property
    def interval(self) -> tuple[float, float] | None:
        """The range that holds the true ratio with 95% confidence. One pair gives none."""
        if len(self) < 2:
            return None
        factor = math.exp(_T[len(self)] * statistics.stdev(self._logs) / math.sqrt(len(self)))
        return self.ratio / factor, self.ratio * factor

    @property
    def verdict(self) -> Verdict:
        if len(self) >= MIN_PAIRS and (interval := self.interval):
            if interval[0] > 1 and self.ratio >= MARGIN:
                return Verdict.FASTER
            if interval[1] < 1 and self.ratio <= 1 / MARGIN:
                return Verdict.SLOWER
        return Verdict.NOISE

    @property
    def _logs(self) -> list[float]:
        return [math.log(new / old) for old, new in zip(self.before, self.after, strict=True)]


def gains(aims: Iterable[Pairs]) -> bool | None:
    """Tell if one of these has become faster, or return None if more pairs may yet show it."""
    aims = list(aims)
    if any(one.verdict is Verdict.FASTER for one in aims):
        return True
    is_open = (one.ratio >= (MARGIN if len(one) > 1 else HOPELESS) for one in aims)
    return None if any(is_open) else False


def is_harmless(guard: Pairs) -> bool | None:
    """Tell if this has kept its speed, or return None if more pairs may yet show it."""
    if guard.verdict is Verdict.SLOWER:
        return False
    return True if len(guard) >= GUARD_PAIRS and guard.ratio > 1 / MARGIN else None


def is_acceptable(guard: Pairs, gain: float) -> bool:
    """Decide after the last pair. If `guard` may be slower, the gain must be much larger."""
    if (verdict := is_harmless(guard)) is not None:
        return verdict
    # The loss counts twice, as it is uncertain.
    return guard.ratio > HOPELESS and guard.ratio**2 * gain >= MARGIN
