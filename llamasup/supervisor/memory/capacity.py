"""What our workers may hold of each GPU, worked out from readings of its free memory. No I/O.

A reading alone does not tell: a worker that loads or exits holds some unknown part of its needs,
and a driver may give a process's memory back some time after its end.
"""

import math
from dataclasses import dataclass, field

from llamasup.plan.memory.needs import Memory

RELEASE_SECONDS = 10  # Memory that is not free so long after an exit has gone to another program.
SLACK_BYTES = 64 << 20


@dataclass
class Capacity:
    sizes: dict[str, int] = field(default_factory=dict)  # by HOST or a GPU's name in the budget
    free: dict[str, int] = field(default_factory=dict)  # at the last reading
    exited_at: float = -math.inf  # when a worker last exited
    _unreleased: Memory = field(default_factory=Memory)  # at most

    def note_exit(self, needs: Memory, now: float) -> None:
        self._unreleased += Memory({name: needs[name] for name in self.free})
        self.exited_at = now

    def note_free(self, name: str, free: int, held: int, changing: int, began: float) -> None:
        """Take in a reading that `began` at that time.

        `held` is what serving workers had all through it, and `changing` is the most that our
        other processes had. The size is kept as it was, as far as the reading allows.
        """
        if began >= self.exited_at + RELEASE_SECONDS:
            self._unreleased.clear()
        at_least = free + held
        once_released = at_least + changing
        at_most = once_released + self._unreleased[name]
        size = min(max(self.sizes.get(name, at_least), at_least), at_most)
        if size <= at_least + SLACK_BYTES and began >= self.exited_at:
            del self._unreleased[name]
            size = min(size, once_released)
        self.sizes[name], self.free[name] = size, free

    def is_releasing(self, name: str, read_at: float) -> bool:
        """Whether an ended worker's memory had yet to come free at a reading."""
        return self._unreleased[name] > 0 and read_at < self.exited_at + RELEASE_SECONDS
