"""`mesh.transfer` as messages. Tables hold the boxes, so all devices run the same code.

Both ends post their messages where the transfer stands, so MPI pairs them by their order. A send
is synchronous, and a device waits for it before it runs the same op again. That bounds how far it
runs ahead, and cannot deadlock: the receive was posted in an earlier step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from xdsl.dialects import arith
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from mesh_dialect.analysis.schedule import check_message_count
from mesh_dialect.dialects.dense import from_array
from mesh_dialect.ir.queries import ProcessLinearIndexOp
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of, tensor_type
from mesh_dialect.passes.mesh_to_mpi import abi, layouts
from mesh_dialect.passes.mesh_to_mpi.conversions import look_up
from mesh_dialect.passes.mesh_to_mpi.groups import Group, is_member
from mesh_dialect.passes.mesh_to_mpi.heap import Heap, TileField, Tiles
from mesh_dialect.passes.mesh_to_mpi.library import Library, c_int, load, variable
from mesh_dialect.passes.mesh_to_mpi.messages import Messages
from mesh_dialect.passes.mesh_to_mpi.scf_builder import counted_loop, when
from mesh_dialect.resharding.boxes import Box
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.sharding.mesh import positions_in

_CROSSING_TAG, _RELAY_TAG = range(2)


def _form(op: TransferOp) -> tuple[object, ...]:
    return *op.properties.values(), op.input.type


class Transfers:
    """The mesh of `build` has all of a driver's devices. A tile is 0 on those that lack it."""

    def __init__(self, build: DeviceBuilder, library: Library, ops: Sequence[TransferOp]) -> None:
        for op in ops:
            check_message_count(op)
        self._build = build
        self._library = library
        self._heap = Heap(build, library)
        self._tiles = Tiles(build, library)
        self._messages = Messages(build, library)
        self._positions = positions_in(build.mesh)
        self._keys = {op: key for key, op in enumerate(ops, 1)}
        # Transfers of one form share their code, and go by the key of one of them.
        self._examples = {_form(op): op for op in ops}

    def communicator(self) -> SSAValue:
        """All devices must first ask together."""
        return Group(self._build, self._library, (0,)).communicator()

    def start(self, op: TransferOp, source: SSAValue) -> SSAValue:
        """Gives the target's tile, which needs `await_tile` before it is read."""
        build, example = self._build, self._examples[_form(op)]
        name = build.mesh_name, "transfer", self._keys[example]
        arguments = source, build.index(self._keys[op])
        return self._library.helper(build, name, partial(self._start, example), arguments)[0]

    def _start(self, op: TransferOp, source: SSAValue, key: SSAValue) -> SSAValue:
        build, route = self._build, op.route
        boxes = (*route.kept, *route.crossing)

        def receive() -> list[SSAValue]:
            tile = self._tiles.new(op.result.type, static_shape(op.result))
            post = partial(self._messages.post, self._receives(tile), "Irecv_c")
            self._each_message(tile, op.result, boxes, _CROSSING_TAG, post, sends=False)
            if route.relay:
                self._heap.store(tile, TileField.RELAY, self._keys[op])
            return [tile]

        def send() -> None:
            self.await_tile(source)
            self._messages.finish_sends(key)
            post = partial(self._messages.post_keyed, source, key, "Issend_c")
            self._each_message(source, op.input, boxes, _CROSSING_TAG, post, sends=True)

        is_target = is_member(build, self._library, op.target.mesh)
        (target,) = when(build, is_target, receive, lambda: [build.index(0)])
        self._heap.if_present(source, send)
        return target

    def _receives(self, tile: SSAValue) -> SSAValue:
        return self._heap.field(tile, TileField.RECEIVES)

    def await_tile(self, tile: SSAValue) -> None:
        """Does nothing if it has arrived already, or comes from no transfer."""
        build = self._build

        def body(tile: SSAValue) -> None:
            self._messages.wait_for_all(self._receives(tile))
            relay = self._heap.load(tile, TileField.RELAY)
            self._heap.store(tile, TileField.RELAY, 0)
            for op in self._examples.values():
                if op.route.relay:
                    is_due = build.compare("eq", relay, self._keys[op])
                    when(build, is_due, partial(self._relay, op, tile))

        self._library.helper(build, (build.mesh_name, "await"), body, [tile], ())

    def _relay(self, op: TransferOp, tile: SSAValue) -> None:
        pending = self._receives(tile)
        for function, sends in (("Irecv_c", False), ("Isend_c", True)):
            post = partial(self._messages.post, pending, function)
            self._each_message(tile, op.result, op.route.relay_boxes, _RELAY_TAG, post, sends=sends)
        self._messages.wait_for_all(pending)

    def release(self, tile: SSAValue) -> None:
        """Drops a reference. A tile that nothing has read must still arrive before it is freed."""
        build = self._build

        def drop(tile: SSAValue) -> None:
            when(build, self._tiles.is_shared(tile), lambda: None, lambda: self.await_tile(tile))
            self._tiles.drop(tile)

        def body(tile: SSAValue) -> None:
            self._heap.if_present(tile, partial(drop, tile))

        self._library.helper(build, (build.mesh_name, "release"), body, [tile], ())

    def _each_message(
        self,
        tile: SSAValue,
        like: SSAValue,
        boxes: Sequence[Box],
        tag: int,
        post: Callable[..., object],
        *,
        sends: bool,
    ) -> None:
        """Calls `post` with MPI's arguments for each of this device's `boxes` of `tile`."""
        if not boxes:
            return
        build, mpi = self._build, self._library.mpi
        # To MPI, an element is a further dimension of bytes.
        width = abi.stride_in_bytes(element_of(like))
        sizes = [*static_shape(like), width]
        rows: list[list[tuple[int, ...]]] = [[] for _ in self._positions]
        for sender, receiver, source, target, shape in boxes:
            own, peer, corner = (sender, receiver, source) if sends else (receiver, sender, target)
            rows[self._positions[own]].append((self._positions[peer], *shape, width, *corner, 0))
        table = self._constant([number for own in rows for row in own for number in row])
        stride = 1 + 2 * len(sizes)
        starts = [0, *accumulate(len(own) * stride for own in rows)]
        position = build.value(ProcessLinearIndexOp(build.mesh_name))
        first, stop = (look_up(build, starts, build.plus(position, k), INDEX) for k in (0, 1))
        whole = self._constant(sizes)
        communicator = self.communicator()
        datatype = variable(build, INDEX)

        def post_row(row: SSAValue) -> None:
            windows = ({0: (build.plus(row, 1 + k * len(sizes)), len(sizes))} for k in (0, 1))
            lists = (whole, *(build.slice(table, window) for window in windows))
            box = [layouts.flat_tensor(build, each) for each in lists]
            rank, order = c_int(build, len(sizes)), c_int(build, abi.ORDER_C)
            mpi(build, "Type_create_subarray_c", rank, *box, order, abi.BYTE, datatype)
            mpi(build, "Type_commit", datatype)
            peer = build.index_cast(build.element(table, [row]), i32)
            data = self._tiles.data(tile)
            post(data, 1, load(build, datatype), peer, c_int(build, tag), communicator)
            mpi(build, "Type_free", datatype)

        counted_loop(build, first, stop, post_row, step=stride)

    def _constant(self, numbers: Sequence[int]) -> SSAValue:
        type_ = tensor_type((len(numbers),), INDEX)
        return self._build.value(arith.ConstantOp(from_array(numbers, type_)))
