"""Each collective as one call to MPI. Counts are 64 bits wide."""

from functools import partial

from xdsl.dialects import cf
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from mesh_dialect.analysis.permutes import senders
from mesh_dialect.ir import collectives as ops
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.passes.mesh_to_mpi import abi, layouts
from mesh_dialect.passes.mesh_to_mpi.conversions import look_up
from mesh_dialect.passes.mesh_to_mpi.groups import Group, digit
from mesh_dialect.passes.mesh_to_mpi.heap import Tiles
from mesh_dialect.passes.mesh_to_mpi.library import Library, c_int, load, variable
from mesh_dialect.passes.mesh_to_mpi.messages import UNBOUNDED_KEY, Messages
from mesh_dialect.passes.mesh_to_mpi.scf_builder import loop_while
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import Index

MESSAGE_TAG = 27749
"""Of `mesh.send`, on MPI_COMM_WORLD. A communicator would wait for the rest of the group."""

_FUNCTIONS: dict[type[CollectiveOp], str] = {
    ops.AllGatherOp: "Allgather_c",
    ops.AllReduceOp: "Allreduce_c",
    ops.AllToAllOp: "Alltoall_c",
    ops.GatherOp: "Gather_c",
    ops.ReduceOp: "Reduce_c",
    ops.ReduceScatterOp: "Reduce_scatter_block_c",
    ops.ScatterOp: "Scatter_c",
}


class Lowering:
    """`op` must not convert its elements, and MPI must have its reduction."""

    def __init__(
        self, build: DeviceBuilder, library: Library, op: CollectiveOp, key: int | None = None
    ) -> None:
        """With a `key`, the call is nonblocking, and a wait for that key follows it."""
        self._build = build
        self._library = library
        self._op = op
        self._key = key
        self._group = Group(build, library, op.axes)
        self._element = element_of(op.input)

    def result(self) -> SSAValue:
        build, op, size = self._build, self._op, self._group.size
        if isinstance(op, ops.SendOp):
            if 0 not in shape_of(op.input):
                self._send()
            return op.input
        cut, joined, source = op.cut_dimension, op.joined_dimension, op.input
        piece = build.sizes(source)
        if cut is not None:
            piece[cut] = build.divide_evenly(piece[cut], size)
        sizes = [build.times(each, size if d == joined else 1) for d, each in enumerate(piece)]
        if 0 in sizes:
            return build.empty(sizes, element_of(op.result))
        if size == 1 and not isinstance(op, ops.RecvOp):
            return source
        if cut is not None:
            source = layouts.stack_pieces(build, source, cut, size)
        target = layouts.new_buffer(build, layouts.count_of(build, sizes), self._element)
        fill = self._fill if self._key is None else self._post_and_wait
        fill(target, source, layouts.count_of(build, piece))
        if joined is None or layouts.is_outermost(piece, joined):
            return layouts.tensor_of(build, target, sizes)
        return layouts.join_pieces(build, layouts.tensor_of(build, target, [size, *piece]), joined)

    def _mpi(self, function: str, *arguments: Index) -> None:
        self._library.mpi(self._build, function, *arguments)

    def _as_bytes(self, buffer: SSAValue, count: Index) -> tuple[Index, ...]:
        return buffer, self._build.times(count, abi.stride_in_bytes(self._element)), abi.BYTE

    def _named_place(self) -> Index | None:
        """That of the root, the destination or the source."""
        build, coordinates = self._build, self._op.device_coordinates
        if coordinates is None:
            return None
        place: Index = 0
        for axis, coordinate in zip(self._op.axes, coordinates, strict=True):
            size = build.mesh.static_shape[axis]
            if not isinstance(coordinate, int):
                message = f"a coordinate of {self._op.name} is out of range for mesh axis {axis}"
                build.add(cf.AssertOp(build.compare("ult", coordinate, size), message))
            place = build.plus(build.times(place, size), coordinate)
        return place

    def _fill(self, target: SSAValue, source: SSAValue, count: Index) -> None:
        """`count` is the number of elements in one piece."""
        build, op, place = self._build, self._op, self._named_place()
        if isinstance(op, ops.RecvOp):
            return self._receive(target, count, place)
        root = [] if place is None else [c_int(build, place)]
        communicator, buffer = self._group.communicator(), layouts.flat_tensor(build, source)
        if op.kind is not None:
            operation = abi.datatype(op.kind, self._element) or 0, abi.OPS[op.kind]
            self._mpi(_FUNCTIONS[type(op)], buffer, target, count, *operation, *root, communicator)
            return
        sent, received = self._as_bytes(buffer, count), self._as_bytes(target, count)
        if isinstance(op, ops.ShiftOp | ops.CollectivePermuteOp):
            to, from_ = self._peers(op)
            tag = c_int(build, 0)
            ends = communicator, abi.STATUS_IGNORE
            self._mpi("Sendrecv_c", *sent, to, tag, *received, from_, tag, *ends)
        elif isinstance(op, ops.BroadcastOp):
            layouts.copy_into(build, source, target)
            self._mpi("Bcast_c", *received, *root, communicator)
        else:
            self._mpi(_FUNCTIONS[type(op)], *sent, *received, *root, communicator)

    def _post_and_wait(self, target: SSAValue, source: SSAValue, count: Index) -> None:
        """From a copy, since the ops that will come between the two may overwrite `source`."""
        build, op, key = self._build, self._op, self._key
        assert key is not None
        tiles = Tiles(build, self._library)
        messages = Messages(build, self._library)
        communicator = self._group.communicator()
        copy = tiles.copy_of(source)
        post = partial(messages.post_keyed, copy, key)
        addresses = tiles.data(copy), layouts.address_of(build, target)
        sent, received = (self._as_bytes(address, count) for address in addresses)
        if isinstance(op, ops.ShiftOp | ops.CollectivePermuteOp):
            to, from_ = self._peers(op)
            post("Irecv_c", *received, from_, c_int(build, 0), communicator)
            post("Isend_c", *sent, to, c_int(build, 0), communicator)
        else:
            arguments = *sent, *received
            if op.kind is not None:
                datatype = abi.datatype(op.kind, self._element) or 0
                arguments = *addresses, count, datatype, abi.OPS[op.kind]
            post(f"I{_FUNCTIONS[type(op)].lower()}", *arguments, communicator)
        tiles.drop(copy)
        messages.poll()
        messages.wait_for_collective(key, target)

    def _peers(self, op: ops.ShiftOp | ops.CollectivePermuteOp) -> tuple[SSAValue, SSAValue]:
        """The places that this device sends to, and receives from."""
        sources = senders(op, self._build.mesh)
        targets = {source: target for target, source in sources.items()}
        return self._peer(targets), self._peer(sources)

    def _peer(self, peers: dict[int, int]) -> SSAValue:
        build, group = self._build, self._group
        table = [peers.get(place, abi.PROC_NULL) for place in range(group.size)]
        return look_up(build, table, build.position(group.axes), i32)

    def _send(self) -> None:
        """From a copy, since the sender goes on without waiting for the receiver."""
        build, source = self._build, self._op.input
        tiles, messages = Tiles(build, self._library), Messages(build, self._library)
        messages.poll_sends()
        copy = tiles.copy_of(source)
        sent = self._as_bytes(tiles.data(copy), layouts.count_of(build, build.sizes(source)))
        rank = self._group.rank_of(self._named_place() or 0)
        envelope = rank, c_int(build, MESSAGE_TAG), abi.COMM_WORLD
        messages.post_keyed(copy, UNBOUNDED_KEY, "Isend_c", *sent, *envelope)
        tiles.drop(copy)

    def _receive(self, target: SSAValue, count: Index, place: Index | None) -> None:
        build = self._build
        if place is None:
            name = build.mesh_name, "first_sender", *self._op.axes
            (place,) = self._library.helper(build, name, self._first_sender)
        envelope = self._group.rank_of(place), c_int(build, MESSAGE_TAG), abi.COMM_WORLD
        self._mpi("Recv_c", *self._as_bytes(target, count), *envelope, abi.STATUS_IGNORE)

    def _first_sender(self) -> SSAValue:
        """Asks the members in turn. MPI_ANY_SOURCE could take a message from outside the group."""
        build, has_sent = self._build, variable(self._build, i32)

        def is_silent(place: SSAValue) -> SSAValue:
            envelope = self._group.rank_of(place), c_int(build, MESSAGE_TAG), abi.COMM_WORLD
            self._mpi("Iprobe", *envelope, has_sent, abi.STATUS_IGNORE)
            return build.compare("eq", load(build, has_sent), 0)

        def following(place: SSAValue) -> SSAValue:
            return build.index(digit(build, build.plus(place, 1), 1, self._group.size))

        return loop_while(build, is_silent, following, build.index(0))
