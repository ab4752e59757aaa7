"""Collectives on arrays, reductions as MPI ops, and messages between two ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from mpi4py import MPI

from mesh_dialect.backends.mpi.raw_bytes import raw, spans
from mesh_dialect.runtime.driver import Phase, Post
from mesh_dialect.runtime.numbers import is_inexact, widened
from mesh_dialect.runtime.reductions import combiner
from mesh_dialect.sharding.reduction import Reduction

_NATIVE = {
    Reduction.SUM: MPI.SUM,
    Reduction.AVERAGE: MPI.SUM,
    Reduction.PRODUCT: MPI.PROD,
    Reduction.BITWISE_AND: MPI.BAND,
    Reduction.BITWISE_OR: MPI.BOR,
    Reduction.BITWISE_XOR: MPI.BXOR,
}
_NATIVE_SIGNED = _NATIVE | {Reduction.MAX: MPI.MAX, Reduction.MIN: MPI.MIN}


def transfer(
    call: Callable[[np.ndarray, np.ndarray], Any], source: np.ndarray, result: np.ndarray
) -> None:
    """Runs the collective `call` on the arrays' bytes, in several rounds if they are large.

    The first dimension of each array counts its pieces: one, or one for each rank.
    """
    rows = [raw(array).reshape(len(array), array[0].nbytes) for array in (source, result)]
    for span in spans(rows[0].shape[1], max(len(source), len(result))):
        sent, received = (np.ascontiguousarray(row[:, span]) for row in rows)
        call(sent, received)
        if not np.may_share_memory(received, result):
            rows[1][:, span] = received


@contextmanager
def reduction(kind: Reduction, dtype: np.dtype) -> Iterator[tuple[MPI.Op, MPI.Datatype]]:
    """MPI has no arithmetic on booleans or narrow types, and its MAX and MIN drop NaN and -0."""
    combine = combiner(kind, dtype)
    has_arithmetic = dtype.kind in "iu" or (is_inexact(dtype) and dtype.itemsize >= 4)
    native = (_NATIVE_SIGNED if dtype.kind == "i" else _NATIVE).get(kind)
    if dtype.itemsize < 4 and native in (MPI.SUM, MPI.PROD):
        native = None  # Open MPI's vector code saturates, where we wrap around.
    if has_arithmetic and native is not None:
        yield native, MPI.Datatype.fromcode(dtype.char)
        return

    def accumulate(incoming: Any, total: Any, datatype: MPI.Datatype) -> None:
        into = np.frombuffer(total, dtype)
        with np.errstate(all="ignore"):
            into[:] = combine(widened(np.frombuffer(incoming, dtype)), widened(into))

    # mpi4py has room for only 32 user-defined ops at a time.
    operation = MPI.Op.Create(accumulate, commute=True)
    try:
        yield (
            operation,
            MPI.Datatype.fromcode(dtype.char if has_arithmetic else f"u{dtype.itemsize}"),
        )
    finally:
        operation.Free()


class Courier:
    """The messages of `mesh.transfer`. Both ends post theirs in one order, so MPI pairs them."""

    _CROSSING, _RELAY = range(2)

    def __init__(self, communicator: MPI.Intracomm, devices: list[int], most_posts: int) -> None:
        """`devices` holds the global id of each rank of `communicator`.

        The sends of at most `most_posts` posts are under way, so that a fast stage's memory is
        bounded. Waiting for older ones cannot deadlock: an earlier step posts their receives.
        """
        self._most_posts = most_posts
        self._communicator = communicator.Dup()
        self._ranks = {device: rank for rank, device in enumerate(devices)}
        self._sends: list[list[MPI.Request]] = []
        self._receives: dict[Phase, list[MPI.Request]] = defaultdict(list)
        self._copies: dict[Phase, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def post(self, post: Post) -> None:
        phase, communicator = post.phase, self._communicator
        tag = self._RELAY if phase.is_relay else self._CROSSING
        for device, view in post.incoming:
            buffer = view if view.flags.c_contiguous else np.empty(view.shape, view.dtype)
            if buffer is not view:
                self._copies[phase].append((view, buffer))
            data, rank = raw(buffer), self._ranks[device]
            self._receives[phase] += (
                communicator.Irecv(data[s], rank, tag) for s in spans(data.size)
            )
        sends = []
        for device, array in post.outgoing:
            data, rank = raw(array), self._ranks[device]
            sends += (communicator.Issend(data[s], rank, tag) for s in spans(data.size))
        # A request holds on to its buffer.
        self._sends = [each for each in (*self._sends, sends) if not MPI.Request.Testall(each)]
        if len(self._sends) > self._most_posts:
            MPI.Request.Waitall(self._sends.pop(0))

    def wait(self, phase: Phase) -> None:
        MPI.Request.Waitall(self._receives.pop(phase))
        for view, buffer in self._copies.pop(phase, ()):
            view[...] = buffer

    def close(self) -> None:
        for sends in self._sends:
            MPI.Request.Waitall(sends)
        self._communicator.Free()


class Mailbox:
    """`mesh.send` and `mesh.recv`. As in the simulator, a send does not wait for its receiver."""

    _LAST_PART, _EARLIER_PART, _FINISHED = range(3)

    def __init__(self, communicator: MPI.Intracomm, devices: list[int]) -> None:
        """`devices` holds the global id of each rank of `communicator`."""
        self._communicator, self._devices = communicator.Dup(), devices
        self._own = devices[communicator.rank]
        self._sends: list[MPI.Request] = []
        self._arrived: list[tuple[int, np.ndarray]] = []
        self._parts: dict[int, list[np.ndarray]] = {device: [] for device in devices}
        self._running = set(devices) - {self._own}

    def send(self, array: np.ndarray, device: int) -> None:
        if device == self._own:
            self._arrived.append((device, raw(array)))
            return
        self._sends = [request for request in self._sends if not request.Test()]
        rank, data = self._devices.index(device), raw(array)
        for span in spans(data.size):
            tag = self._EARLIER_PART if span.stop < data.size else self._LAST_PART
            self._sends.append(self._communicator.Isend(data[span], rank, tag))

    def receive(self, like: np.ndarray, sources: list[int]) -> np.ndarray:
        while True:
            for number, (sender, data) in enumerate(self._arrived):
                if sender in sources:
                    if data.nbytes != like.nbytes:
                        raise ValueError(
                            f"expected {like.nbytes} bytes, but device {sender} sent {data.nbytes}"
                        )
                    del self._arrived[number]
                    return data.view(like.dtype).reshape(like.shape)
            if self._running.isdisjoint(sources):
                raise ValueError("deadlock: nothing is sent to this device")
            self._take_next()

    def _take_next(self) -> None:
        status = MPI.Status()
        message = self._communicator.Mprobe(MPI.ANY_SOURCE, MPI.ANY_TAG, status)
        data = np.empty(status.Get_count(MPI.BYTE), np.uint8)
        message.Recv(data)
        sender = self._devices[status.source]
        if status.tag == self._FINISHED:
            self._running.remove(sender)
        elif status.tag == self._EARLIER_PART:
            self._parts[sender].append(data)
        else:
            earlier, self._parts[sender] = self._parts[sender], []
            self._arrived.append((sender, np.concatenate([*earlier, data]) if earlier else data))

    def close(self) -> None:
        """Tells the others that nothing more will come, and takes what they still send."""
        for rank, device in enumerate(self._devices):
            if device != self._own:
                self._sends.append(self._communicator.Isend(b"", rank, self._FINISHED))
        while self._running:
            self._take_next()
        MPI.Request.Waitall(self._sends)
        self._communicator.Free()
