"""Emitting what depends on the mesh: positions, collectives, and rows from the neighbours."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import ComplexType, IntegerType, LocationAttr
from xdsl.ir import Block, SSAValue

from mesh_dialect.dialects.dense import from_array
from mesh_dialect.dialects.elements import bit_width, real_part
from mesh_dialect.ir import collectives
from mesh_dialect.ir.collective_base import CollectiveOp, FieldValue, shape_after
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.queries import MeshShapeOp, ProcessMultiIndexOp
from mesh_dialect.ir.symbols import declare_view
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, tensor_type
from mesh_dialect.resharding.atoms import atoms_in, coarsest_atoms
from mesh_dialect.resharding.exchange import Exchange, Round
from mesh_dialect.rules.local.scalars import INDEX, Index, has_negative_zero
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape
from mesh_dialect.sharding.mesh import Axes, Mesh
from mesh_dialect.sharding.reduction import Reduction


class DeviceBuilder(TensorBuilder):
    def __init__(self, block: Block, declaration: MeshOp) -> None:
        super().__init__(block)
        self.declaration = declaration
        self.mesh = declaration.value
        self.mesh_name = declaration.sym_name.data
        self.cause: LocationAttr | None = None
        """The location that collectives get."""
        self.views: dict[tuple[tuple[int, ...], ...], str] = {}

    def _view(self, *axes: tuple[int, ...]) -> str:
        """A mesh over the same devices. Each of `axes` is a size, then the axes that it spans."""
        if axes not in self.views:
            mesh = self.mesh
            bandwidths, latencies = mesh.bandwidths, mesh.latencies
            view = Mesh(
                [size for size, *_ in axes],
                mesh.device_ids,
                bandwidths=bandwidths and [min(bandwidths[n] for n in ns) for _, *ns in axes],
                latencies=latencies and [max(latencies[n] for n in ns) for _, *ns in axes],
            )
            self.views[axes] = declare_view(self.declaration, view)
        return self.views[axes]

    def resolve(self, *groups: Axes) -> tuple[str, list[tuple[int, ...]]]:
        """A mesh on which the parts in `groups` are whole axes, and their numbers there."""
        used = sum(groups, ())
        if not any(axis.size for axis in used):
            return self.mesh_name, [tuple(axis.number for axis in axes) for axes in groups]
        atoms = coarsest_atoms(self.mesh, used)
        name = self._view(*((self.mesh.axis_size(atom) or 1, atom.number) for atom in atoms))
        return name, [atoms_in(axes, atoms) for axes in groups]

    def group_size(self, axes: Axes) -> Index:
        count: Index = 1
        for axis in axes:
            if not axis.is_unsplit:
                size = self.mesh.axis_size(axis)
                size = size or self.value(MeshShapeOp(self.mesh_name, [axis.number]))
                count = self.times(count, size)
        return count

    def position(self, axes: Axes) -> Index:
        """This device's place in its group."""
        place: Index = 0
        for axis in axes:
            digit = self.value(ProcessMultiIndexOp(self.mesh_name, [axis.number]))
            if axis.size:
                after = self.mesh.static_shape[axis.number] // (axis.before * axis.size)
                if after > 1:
                    digit = self.value(arith.DivUIOp(digit, self.index(after)))
                if axis.before > 1:
                    digit = self.value(arith.RemUIOp(digit, self.index(axis.size)))
            place = (
                digit
                if place == 0
                else self.plus(self.times(place, self.group_size((axis,))), digit)
            )
        return place

    def _emit(self, op: CollectiveOp) -> SSAValue:
        self.add(op)
        if self.cause is not None and not isinstance(op, collectives.AllSliceOp):
            op.location = self.cause
        return op.result

    def collective(
        self, kind: type[CollectiveOp], value: SSAValue, axes: Axes, **fields: FieldValue
    ) -> SSAValue:
        if fields.get("reduction") == Reduction.SELECTION:
            return self._select(kind, value, axes, fields)
        named = map(fields.get, (kind.CUT_FIELD, kind.JOIN_FIELD))
        cut, joined = (d if isinstance(d, int) else None for d in named)
        if cut is not None and cut != joined:
            self.require_multiple(self.size(value, cut), self.group_size(axes))
        shape = shape_after(shape_of(value), cut, joined, self.mesh.group_size(axes))
        name, (numbers,) = self.resolve(axes)
        return self._emit(kind.get(value, name, numbers, shape, **fields))

    def _select(
        self, kind: type[CollectiveOp], value: SSAValue, axes: Axes, fields: dict[str, FieldValue]
    ) -> SSAValue:
        """Reduces the bits, since float arithmetic may flush subnormals and change NaNs."""
        element = element_of(value)
        if isinstance(element, ComplexType):
            return self._select_parts(kind, value, axes, fields)
        # The other devices hold -0.0, whose bits are the least signed integer.
        combiner = Reduction.MAX if has_negative_zero(element) else Reduction.SUM
        bits = self.bitcast(value, IntegerType(bit_width(element)))
        reduced = self.collective(kind, bits, axes, **fields | {"reduction": combiner})
        return self.bitcast(reduced, element)

    def _select_parts(
        self, kind: type[CollectiveOp], value: SSAValue, axes: Axes, fields: dict[str, FieldValue]
    ) -> SSAValue:
        from xdsl.dialects.complex import CreateOp, ImOp, ReOp

        element: Any = element_of(value)
        parts = (
            self.map([value], lambda x, part=part: self.value(part(x)), real_part(element))
            for part in (ReOp, ImOp)
        )
        selected = [self._select(kind, part, axes, fields) for part in parts]
        return self.map(selected, lambda re, im: self.value(CreateOp(re, im, element)), element)

    def all_reduce(self, value: SSAValue, axes: Axes, kind: Reduction) -> SSAValue:
        return self.collective(collectives.AllReduceOp, value, axes, reduction=kind)

    def all_gather(self, value: SSAValue, axes: Axes, dimension: int) -> SSAValue:
        return self.collective(collectives.AllGatherOp, value, axes, gather_axis=dimension)

    def broadcast(self, value: SSAValue, axes: Axes, root: int) -> SSAValue:
        """The `value` of the device at `root` in the group."""
        name, (numbers,) = self.resolve(axes)
        digits: list[int] = []
        for axis in reversed(axes):
            root, digit = divmod(root, self.mesh.axis_size(axis) or 1)
            digits.insert(0, digit)
        op = collectives.BroadcastOp.get(value, name, numbers, shape_of(value), root=digits)
        return self._emit(op)

    def all_stack(self, value: SSAValue, axes: Axes, dimension: int) -> SSAValue:
        """Every device's `value`, along a new dimension."""
        shape = static_shape(value)
        shape.insert(dimension, 1)
        return self.all_gather(self.reshape(value, shape), axes, dimension)

    def permute(self, value: SSAValue, axes: Axes, target_axes: Axes) -> SSAValue:
        name, (source, target) = self.resolve(axes, target_axes)
        op = collectives.CollectivePermuteOp
        return self._emit(op.get(value, name, source, shape_of(value), target_axes=target))

    def send_pairs(
        self, value: SSAValue, axes: Axes, receivers: Sequence[int] | Mapping[int, int]
    ) -> SSAValue:
        """The device at k in the group sends to the one at `receivers[k]`."""
        name, (numbers,) = self.resolve(axes)
        ends = sorted(receivers.items()) if isinstance(receivers, Mapping) else enumerate(receivers)
        pairs = [position for pair in ends for position in pair]
        op = collectives.CollectivePermuteOp
        return self._emit(op.get(value, name, numbers, shape_of(value), pairs=pairs))

    def rotate(self, value: SSAValue, axes: Axes, offset: int) -> SSAValue:
        """The device at k in the group sends to the one at k + `offset`."""
        mesh, count = self.mesh, self.mesh.group_size(axes) or 1
        if len(axes) == 1:
            name, (numbers,) = self.resolve(axes)
        elif all(
            mesh.stride(a) == mesh.stride(b) * (mesh.axis_size(b) or 1) for a, b in pairwise(axes)
        ):
            inner = mesh.stride(axes[-1])
            outer = prod(mesh.static_shape) // (count * inner)
            merged = (outer, 0), (count, *(a.number for a in axes)), (inner, mesh.rank - 1)
            name = self._view(*(entry for entry in merged if entry[0] > 1))
            numbers = (int(outer > 1),)
        else:
            return self.send_pairs(value, axes, [(k + offset) % count for k in range(count)])
        fields = {"shift_axis": numbers[0], "offset": offset, "rotate": True}
        return self._emit(collectives.ShiftOp.get(value, name, numbers, shape_of(value), **fields))

    def per_device(
        self, axes: Axes, numbers: Sequence[int | None], position: Index | None = None
    ) -> Index:
        """`numbers[k]` on the device at k in the group. For None, one between the others."""
        known = {k: number for k, number in enumerate(numbers) if number is not None}
        low, high = min(known.values(), default=0), max(known.values(), default=0)
        if low == high:
            return low
        position = self.position(axes) if position is None else position
        if (line := _line_through(known, low, high)) is not None:
            slope, start = line
            number = self.plus(self.times(position, slope), start)
            stays = low <= start <= high and low <= start + slope * (len(numbers) - 1) <= high
            return number if stays else self.clamp(number, low, high)
        table = _shortest_period(known, len(numbers), low)
        if len(table) < len(numbers):
            position = self.value(arith.RemUIOp(self.index(position), self.index(len(table))))
        return self.entry(table, position)

    def entry(self, table: Sequence[int], position: Index) -> Index:
        if isinstance(position, int):
            return table[position]
        constant = arith.ConstantOp(from_array(table, tensor_type((len(table),), INDEX)))
        return self.element(self.value(constant), [position])

    def _blank(self, like: SSAValue, dimension: int, rows: int) -> SSAValue:
        return self.full(self.sizes(like, {dimension: rows}), self.scalar(0, element_of(like)))

    def cut(
        self,
        value: SSAValue,
        dimension: int,
        axes: Axes,
        starts: Sequence[int | None],
        length: int,
        fill: SSAValue | None = None,
    ) -> SSAValue:
        """`length` rows from each device's own start. Beyond an end is `fill`, or anything."""
        known = [start for start in starts if start is not None]
        if not known:
            return self._blank(value, dimension, length)
        low = max(-min(known), 0)
        high = max(max(known) + length - (shape_of(value)[dimension] or 0), 0)
        if low or high:
            value = self.pad(value, dimension, low, high, fill or self.scalar(0, element_of(value)))
        start = self.per_device(axes, [None if at is None else at + low for at in starts])
        return self.slice(value, {dimension: (start, length)})

    def dilate(
        self,
        value: SSAValue,
        dimension: int,
        axes: Axes,
        step: int,
        phases: Sequence[int],
        length: int,
        fill: SSAValue | None = None,
    ) -> SSAValue:
        """`length` rows, which have those of `value` `step` apart from each device's phase on."""
        rows, latest = shape_of(value)[dimension] or 0, max(phases)
        size = max(latest + (rows - 1) * step + 1, latest - min(phases) + length)
        fill = fill or self.scalar(0, element_of(value))
        holes = self.full(self.sizes(value, {dimension: size}), fill)
        spread = self.insert(value, holes, {dimension: latest}, {dimension: step})
        return self.cut(spread, dimension, axes, [latest - phase for phase in phases], length)

    def unsliced(self, value: SSAValue, splits: Mapping[int, Axes]) -> tuple[SSAValue, list[int]]:
        """The tensor that this device has just cut `value` from, and along which of `splits`."""
        whole: list[int] = []
        while isinstance(op := value.owner, collectives.AllSliceOp) and op.parent is self.block:
            d = op.cut_dimension
            if d is None or d not in splits or self.resolve(splits[d]) != (op.mesh_name, [op.axes]):
                break
            value, whole = op.input, [*whole, d]
        return value, whole

    def _received(
        self, value: SSAValue, dimension: int, axes: Axes, exchange: Exchange, round_: Round
    ) -> SSAValue:
        devices, tile = len(exchange.needs.starts), exchange.tile
        if shape_of(value)[dimension] != tile:  # The device has all tiles, so nothing is sent.
            rows = {m.receiver: m.holder * tile + round_.cut_for(m, tile) for m in round_.messages}
            laps = min(rows.values()) // (ring := devices * tile)
            starts = [rows[k] - laps * ring if k in rows else None for k in range(devices)]
            start = self.per_device(axes, starts)
            if max(rows.values()) >= (laps + 1) * ring:
                start = self.value(arith.RemUIOp(self.index(start), self.index(ring)))
            return self.slice(value, {dimension: (start, round_.length)})
        sent = {message.holder % devices: message for message in round_.messages}
        cuts = [
            round_.cut_for(sent[k], exchange.tile) if k in sent else None for k in range(devices)
        ]
        rows = self.cut(value, dimension, axes, cuts, round_.length)
        if round_.offset is None:
            return self.send_pairs(rows, axes, {k: message.receiver for k, message in sent.items()})
        return self.rotate(rows, axes, round_.offset) if round_.offset else rows

    def exchange(self, value: SSAValue, dimension: int, axes: Axes, exchange: Exchange) -> SSAValue:
        """The rows that this device needs. Those that it does not want are undefined.

        `value` is its tile, or else all tiles side by side.
        """
        tile, needs, rounds, is_regular = exchange
        if not rounds:
            return self._blank(value, dimension, needs.length)
        pieces = [self._received(value, dimension, axes, exchange, each) for each in rounds]
        # For each round, the row at which each receiver's piece starts.
        origins = [
            {m.receiver: m.holder * tile + each.cut_for(m, tile) for m in each.messages}
            for each in rounds
        ]
        if is_regular:
            firsts = [next(row - k * tile for k, row in own.items()) for own in origins]
            for i, (first, following) in enumerate(pairwise(firsts)):
                if gap := following - first - rounds[i].length:
                    zero = self.scalar(0, element_of(value))
                    pieces[i] = self.pad(pieces[i], dimension, 0, gap, zero)
            places = enumerate(needs.places)
            starts = [None if at is None else at - k * tile - firsts[0] for k, at in places]
            return self.cut(self.concat(pieces, dimension), dimension, axes, starts, needs.length)
        # A piece may stick out on either side, and what a device did not ask for goes there too.
        margin = max(each.length for each in rounds)
        rows = self._blank(value, dimension, needs.length + 2 * margin)
        for piece, own in zip(pieces, origins, strict=True):
            places = [margin + own[k] - at if k in own else 0 for k, at in enumerate(needs.starts)]
            rows = self.insert(piece, rows, {dimension: self.per_device(axes, places)})
        return self.slice(rows, {dimension: (margin, needs.length)})

    def where_rows(
        self, value: SSAValue, rows: Mapping[int, tuple[Index, Index, int]], other: SSAValue
    ) -> SSAValue:
        """`value` in the tile's `rows`, and elsewhere the scalar or tensor `other`.

        For some dimensions, `rows` has a first row, a count and a step.
        """

        def choose(own: SSAValue, replacement: SSAValue = other) -> SSAValue:
            inside = []
            for d, (first, count, step) in rows.items():
                row = self.index(self.minus(self.loop_index(d), first))
                inside.append(self.compare("ult", row, self.times(count, step)))
                if step > 1:
                    rest = self.value(arith.RemUIOp(row, self.index(step)))
                    inside.append(self.compare("eq", rest, 0))
            return self.select(self.all_of(inside), own, replacement)

        return self.map([value, other] if is_tensor(other) else [value], choose)

    def keep_rows(
        self, value: SSAValue, ranges: Mapping[int, tuple[Axes, int, int]], other: SSAValue
    ) -> SSAValue:
        """`value` where its global indices lie in `ranges`, else the scalar or tensor `other`.

        For some dimensions, `ranges` has the axes that split it, a first index and a count.
        """
        rows = {
            d: (self.minus(first, self.times(self.position(axes), self.size(value, d))), count, 1)
            for d, (axes, first, count) in ranges.items()
        }
        return self.where_rows(value, rows, other)


def _line_through(known: Mapping[int, int], low: int, high: int) -> tuple[int, int] | None:
    """The slope and the start of a line that gives the `known` numbers once it is clamped."""
    steps = ((b - a, k) for (k, a), (j, b) in pairwise(known.items()) if j == k + 1)
    slope, anchor = max(steps, key=lambda step: abs(step[0]), default=(0, min(known)))
    start = known[anchor] - slope * anchor
    fits = all(min(max(start + slope * k, low), high) == number for k, number in known.items())
    return (slope, start) if fits else None


def _shortest_period(known: Mapping[int, int], count: int, other: int) -> list[int]:
    """A table that gives the `known` numbers when it is repeated."""
    table: dict[int, int] = {}
    for period in range(2, count + 1):
        table.clear()
        if all(table.setdefault(k % period, number) == number for k, number in known.items()):
            return [table.get(k, other) for k in range(period)]
    raise AssertionError("the whole table is a period")
