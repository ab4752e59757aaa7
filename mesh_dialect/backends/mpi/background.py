"""A thread that runs collectives in turn, while the rank goes on to their first readers."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

import numpy as np
from mpi4py import MPI
from xdsl.ir import Operation, SSAValue

from mesh_dialect.analysis.posting import has_work_to_hide_behind, until_first_reader
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of, is_dynamic
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.runtime.interpreter import Environment

_SECONDS_BETWEEN_POLLS = 2e-4


class _Polling:
    """A communicator whose calls sleep while they wait. MPI's own would spin on the rank's core."""

    def __init__(self, communicator: MPI.Intracomm, is_awaited: threading.Event) -> None:
        self._communicator = communicator
        self._is_awaited = is_awaited
        self.rank = communicator.rank
        self.size = communicator.size

    def _complete(self, *requests: MPI.Request) -> None:
        while not MPI.Request.Testall(requests):
            if self._is_awaited.wait(_SECONDS_BETWEEN_POLLS):
                MPI.Request.Waitall(requests)

    def Sendrecv(self, sent: Any, target: int, tag: int, received: Any, source: int) -> None:
        receiving = self._communicator.Irecv(received, source, tag)
        self._complete(receiving, self._communicator.Isend(sent, target, tag))

    def __getattr__(self, collective: str) -> Callable[..., None]:
        post = getattr(self._communicator, f"I{collective.lower()}")
        return lambda *arguments: self._complete(post(*arguments))


class Background:
    def __init__(self, ops: Iterable[Operation]) -> None:
        """It takes those of `ops` that are worth it."""
        self._readers = {
            op: until_first_reader(op)[-1]
            for op in (ops if MPI.Query_thread() >= MPI.THREAD_SERIALIZED else ())
            if has_work_to_hide_behind(op) and not is_dynamic(op.results)
        }
        self._thread = ThreadPoolExecutor(1)
        self._is_awaited = threading.Event()
        self._last: Future[np.ndarray] | None = None
        self._posted: dict[Operation, list[tuple[SSAValue, Future[np.ndarray]]]] = defaultdict(list)

    def takes(self, op: Operation) -> bool:
        return op in self._readers

    def nonblocking(self, communicator: MPI.Intracomm) -> Any:
        return _Polling(communicator, self._is_awaited)

    def post(self, op: Operation, run: Callable[[], np.ndarray]) -> np.ndarray:
        """Gives a stand-in for the result."""
        (result,) = op.results
        self._last = self._thread.submit(copy_context().run, run)  # With NumPy's error state.
        self._posted[self._readers[op]].append((result, self._last))
        return np.broadcast_to(np.zeros((), dtype_of(element_of(result))), static_shape(result))

    def deliver(self, reader: Operation, values: Environment) -> None:
        """Puts the results that `reader` needs in place of their stand-ins."""
        posted = self._posted.get(reader, [])
        delivered = set()
        # Where a function calls itself, the earlier posts of an op are those of its callers.
        while posted and posted[-1][0] not in delivered:
            result, future = posted.pop()
            self._wait(future)
            values[result] = future.result()
            delivered.add(result)

    def finish(self) -> None:
        if self._last is not None:
            self._wait(self._last)
            self._last = None

    def _wait(self, future: Future[np.ndarray]) -> None:
        self._is_awaited.set()
        wait([future])
        self._is_awaited.clear()
