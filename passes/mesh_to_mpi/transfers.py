"""`mesh.transfer` as messages. Tables hold the boxes, so all devices run the same code."""

from collections.abc import Sequence
from itertools import accumulate

from xdsl.dialects import arith, memref, scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, SSAValue

from mesh_dialect.dialects.dense import from_array
from mesh_dialect.ir.queries import ProcessLinearIndexOp
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of, tensor_type
from mesh_dialect.passes.mesh_to_mpi import abi, layouts
from mesh_dialect.passes.mesh_to_mpi.conversions import look_up
from mesh_dialect.passes.mesh_to_mpi.groups import Group
from mesh_dialect.passes.mesh_to_mpi.library import Library, c_int, load, variable
from mesh_dialect.resharding.boxes import Box
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.sharding.mesh import positions_in

TAGS_PER_TRANSFER = 2
"""One for the crossing, and the next for the relay."""


class Transfers:
    """The mesh of `build` has all of a driver's devices."""

    def __init__(self, build: DeviceBuilder, library: Library) -> None:
        self._build, self._library = build, library
        self._positions = positions_in(build.mesh)
        self._numbers: dict[tuple[object, ...], int] = {}

    def communicator(self) -> SSAValue:
        """Its sends return at once, as MPI keeps a copy. All devices must first ask together."""
        build = self._build

        def attach() -> Index:
            made = Group(build, self._library, (0,)).communicator()
            self._library.mpi(build, "Comm_attach_buffer_c", made, abi.BUFFER_AUTOMATIC, 0)
            return made

        return self._library.once(build, (build.mesh_name, "buffered"), attach)

    def _name(self, op: TransferOp, verb: str) -> tuple[object, ...]:
        key = *op.properties.values(), op.input.type
        return self._build.mesh_name, verb, self._numbers.setdefault(key, len(self._numbers))

    def send(self, op: TransferOp, tile: SSAValue, tag: int) -> None:
        build, route = self._build, op.route

        def body(flat: SSAValue, tag: SSAValue) -> None:
            buffer = layouts.buffer_of(build, flat)
            self._messages(buffer, op.input, (*route.kept, *route.crossing), tag, sends=True)

        arguments = layouts.flat_tensor(build, tile), build.index(tag)
        self._library.helper(build, self._name(op, "send"), body, arguments, ())

    def receive(self, op: TransferOp, tag: int) -> SSAValue:
        build, route, sizes = self._build, op.route, static_shape(op.result)

        def body(buffer: SSAValue, tag: SSAValue) -> None:
            self._messages(buffer, op.result, (*route.kept, *route.crossing), tag, sends=False)
            if route.relay_boxes:
                following = build.plus(tag, 1)
                self._messages(buffer, op.result, route.relay_boxes, following, sends=True)
                self._messages(buffer, op.result, route.relay_boxes, following, sends=False)

        buffer = layouts.new_buffer(build, layouts.count_of(build, sizes), element_of(op.result))
        self._library.helper(build, self._name(op, "receive"), body, (buffer, build.index(tag)), ())
        return layouts.tensor_of(build, buffer, sizes)

    def _messages(
        self, buffer: SSAValue, tile: SSAValue, boxes: Sequence[Box], tag: Index, *, sends: bool
    ) -> None:
        """Sends or receives this device's `boxes` of a buffer of the type of `tile`."""
        if not boxes:
            return
        build, mpi = self._build, self._library.mpi
        # To MPI, an element is a further dimension of bytes.
        width = abi.stride_in_bytes(element_of(tile))
        sizes = [*static_shape(tile), width]
        rows: list[list[tuple[int, ...]]] = [[] for _ in self._positions]
        for sender, receiver, source, target, shape in boxes:
            own, peer, corner = (sender, receiver, source) if sends else (receiver, sender, target)
            rows[self._positions[own]].append((self._positions[peer], *shape, width, *corner, 0))
        table = self._constant([number for own in rows for row in own for number in row])
        stride = 1 + 2 * len(sizes)
        starts = [0, *accumulate(len(own) * stride for own in rows)]
        position = build.value(ProcessLinearIndexOp(build.mesh_name))
        first, stop = (look_up(build, starts, build.plus(position, k), INDEX) for k in (0, 1))
        address = build.value(memref.ExtractAlignedPointerAsIndexOp.get(buffer))
        whole, communicator, made = (
            self._constant(sizes),
            self.communicator(),
            variable(build, INDEX),
        )
        with build.inside(body := Block(arg_types=[INDEX])):
            (row,) = body.args
            windows = ({0: (build.plus(row, 1 + k * len(sizes)), len(sizes))} for k in (0, 1))
            lists = (whole, *(build.slice(table, window) for window in windows))
            box = [layouts.flat_tensor(build, each) for each in lists]
            rank, order = c_int(build, len(sizes)), c_int(build, abi.ORDER_C)
            mpi(build, "Type_create_subarray_c", rank, *box, order, abi.BYTE, made)
            mpi(build, "Type_commit", made)
            peer = build.index_cast(build.element(table, [row]), i32)
            message = address, 1, load(build, made), peer, c_int(build, tag), communicator
            if sends:
                mpi(build, "Bsend_c", *message)
            else:
                mpi(build, "Recv_c", *message, abi.STATUS_IGNORE)
            mpi(build, "Type_free", made)
            build.add(scf.YieldOp())
        build.add(scf.ForOp(first, stop, build.index(stride), [], body))

    def _constant(self, numbers: Sequence[int]) -> SSAValue:
        type_ = tensor_type((len(numbers),), INDEX)
        return self._build.value(arith.ConstantOp(from_array(numbers, type_)))
