"""Keeps the cost of watching small where it leads to nothing."""

_CALLS_IN_A_REST = 16  # To look for changes at each call would slow down a tiny loop.
_CALLS_THAT_REPAY_A_WATCH = 16
# The calls until the next watch, by the number of watches that are not yet repaid.
_WAITS = 0, 0, 0, 64, 256, 1024, 4096
_CHANGES = "the members or their calls change too often for watching them to pay"


class Pace:
    """That of one signature. It counts calls and not time, so that a seeded run repeats."""

    def __init__(self) -> None:
        self.reason = _CHANGES  # This says why the calls loop while they wait.
        self._calls = self._end_of_rest = self._end_of_wait = 0
        self._debt = 0.0

    def skips_this_call(self) -> bool:
        """Whether it may take the loop without a look at the members."""
        self._calls += 1
        return self._calls < self._end_of_rest

    def rest(self) -> None:
        self._end_of_rest = self._calls + _CALLS_IN_A_REST

    def may_watch(self) -> bool:
        return self._calls >= self._end_of_wait

    def note_watch(self, is_repeated: bool) -> None:
        self.reason, self._end_of_rest = _CHANGES, 0
        self._owe(is_repeated)

    def note_failure(self, reason: str) -> None:
        self.reason = reason
        self._owe(1)

    def note_gain(self) -> None:
        self._debt = max(self._debt - 1 / _CALLS_THAT_REPAY_A_WATCH, 0)

    def _owe(self, watches: int) -> None:
        self._debt = min(self._debt + watches, len(_WAITS) - 1)
        self._end_of_wait = self._calls + _WAITS[int(self._debt)]
