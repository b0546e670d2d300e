"""When to start another worker, and when to give up."""

MAX_FAILURES = 5
BACKOFF_SECONDS = 0.5  # before the second restart in a row; it then doubles
SETTLED_SECONDS = 600  # a worker that lived this long did not fail "in a row", even if unused


class Restarts:
    def __init__(self) -> None:
        self.failures = 0
        self._blamed: set[int] = set()

    @property
    def is_in_doubt(self) -> bool:
        """Whether the next worker has to show that it can compute, before it gets requests."""
        return self.failures > 1 or bool(self._blamed)

    def clear(self) -> None:
        self.failures = 0
        self._blamed.clear()

    def blame(self, request: int) -> None:
        """Excuse the last deaths, unless this is the fifth different request blamed in a row."""
        self._blamed.add(request)
        if len(self._blamed) < MAX_FAILURES:
            self.failures = 0

    def delay_after(self, lifetime: float) -> float | None:
        """Count a failure. Return the seconds until the next start, or None to give up."""
        self.failures = 1 if lifetime >= SETTLED_SECONDS else self.failures + 1
        if self.failures >= MAX_FAILURES:
            return None
        return 0 if self.failures == 1 else BACKOFF_SECONDS * float(2 ** (self.failures - 2))
