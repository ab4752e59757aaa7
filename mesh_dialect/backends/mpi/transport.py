"""Arrays as MPI buffers, reductions as MPI ops, and messages between two ranks."""

from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI

from mesh_dialect.runtime.numbers import is_float
from mesh_dialect.runtime.reductions import combiner
from mesh_dialect.sharding.reduction import Reduction

_NATIVE = {
    np.add: MPI.SUM,
    np.multiply: MPI.PROD,
    np.bitwise_and: MPI.BAND,
    np.bitwise_or: MPI.BOR,
    np.bitwise_xor: MPI.BXOR,
}


def raw(array: np.ndarray) -> np.ndarray:
    """The bytes of `array`: a view if it is contiguous, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@cache
def reduction(kind: Reduction, dtype: np.dtype) -> tuple[MPI.Op, MPI.Datatype]:
    """MPI has no arithmetic on booleans or 16-bit floats, and its MAX and MIN may drop a NaN."""
    combine = combiner(kind, dtype)
    if dtype.kind == "i" and combine in (np.maximum, np.minimum):
        return MPI.MAX if combine is np.maximum else MPI.MIN, MPI.Datatype.fromcode(dtype.char)
    if combine in _NATIVE and (dtype.kind in "iu" or (is_float(dtype) and dtype.itemsize >= 4)):
        return _NATIVE[combine], MPI.Datatype.fromcode(dtype.char)

    def accumulate(incoming: Any, total: Any, datatype: MPI.Datatype) -> None:
        into = np.frombuffer(total, dtype)
        with np.errstate(all="ignore"):
            combine(np.frombuffer(incoming, dtype), into, out=into)

    return MPI.Op.Create(accumulate, commute=True), MPI.Datatype.fromcode(f"u{dtype.itemsize}")


class Mailbox:
    """`mesh.send` and `mesh.recv`. As in the simulator, a send does not wait for its receiver."""

    _DATA, _FINISHED = 0, 1

    def __init__(self, communicator: MPI.Intracomm, devices: list[int]) -> None:
        """`devices` holds the global id of each rank of `communicator`."""
        self._communicator, self._devices = communicator.Dup(), devices
        self._own = devices[communicator.rank]
        self._sends: list[MPI.Request] = []
        self._arrived: list[tuple[int, np.ndarray]] = []
        self._running = set(devices) - {self._own}

    def send(self, array: np.ndarray, device: int) -> None:
        if device == self._own:
            self._arrived.append((device, raw(array)))
            return
        self._sends = [request for request in self._sends if not request.Test()]
        rank = self._devices.index(device)
        self._sends.append(self._communicator.Isend(raw(array), rank, self._DATA))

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
        if status.tag == self._FINISHED:
            self._running.remove(self._devices[status.source])
        else:
            self._arrived.append((self._devices[status.source], data))

    def close(self) -> None:
        """Tells the others that nothing more will come, and takes what they still send."""
        for rank, device in enumerate(self._devices):
            if device != self._own:
                self._sends.append(self._communicator.Isend(b"", rank, self._FINISHED))
        while self._running:
            self._take_next()
        MPI.Request.Waitall(self._sends)
        self._communicator.Free()
