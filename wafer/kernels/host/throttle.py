"""How many threads to use. They wait for each other after every task, so on a busy machine fewer are faster."""

from dataclasses import dataclass

_WINDOW_SECONDS = 0.1
_REST_SECONDS = 0.7
_LEAST_SHARE = 0.6


@dataclass
class ThreadThrottle:
    """If the threads get too little of the processors, only as many as got to run are used, for a while.

    The rest goes by the clock, since a worker of a cluster may be idle for most of it. `now` is in seconds.
    """

    _granted: int = 1
    _rest_ends: float = 0.0
    _asked_seconds: float = 0.0
    _cpu_seconds: float = 0.0
    _seconds: float = 0.0

    def size(self, threads: int, now: float) -> int:
        return min(self._granted, threads) if now < self._rest_ends else threads

    def record(self, threads: int, started: float, now: float, cpu_seconds: float) -> None:
        if started < self._rest_ends:
            return
        self._seconds += now - started
        self._asked_seconds += threads * (now - started)
        self._cpu_seconds += cpu_seconds
        if self._seconds >= _WINDOW_SECONDS:
            if threads > 1 and self._cpu_seconds < _LEAST_SHARE * self._asked_seconds:
                self._granted, self._rest_ends = max(round(self._cpu_seconds / self._seconds), 1), now + _REST_SECONDS
            self._seconds = self._asked_seconds = self._cpu_seconds = 0.0
