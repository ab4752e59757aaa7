"""The times of repeated calls, for `mesh-run --repeat`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

_Result = TypeVar("_Result")
Barrier = Callable[[], None]


@dataclass
class Stopwatch:
    repeat: int = 0
    seconds: list[float] = field(default_factory=list)

    def time(self, call: Callable[[], object], barrier: Barrier = lambda: None) -> None:
        """With a `barrier` of several ranks, it is the time of the slowest."""
        barrier()
        start = time.perf_counter()
        call()
        barrier()
        self.seconds.append(time.perf_counter() - start)

    def run(
        self, call: Callable[[], _Result], barrier: Barrier = lambda: None, warm_up: int = 0
    ) -> _Result:
        """Gives the result of a first call. Neither it nor up to `warm_up` more are timed."""
        result = call()
        for _ in range(min(warm_up, self.repeat)):
            call()
        for _ in range(self.repeat):
            self.time(call, barrier)
        return result
