"""The per-device form of a function in which every tensor has its sharding."""

from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.dialects.builtin import UNKNOWN_LOC, FunctionType, LocationAttr, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.descriptions.control import Link, links_of
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.forms import ByForm, Form
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.dialects.shortcuts import all_ops, clone, copy_name
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.cause import Cause, place_of, read_cause
from mesh_dialect.ir.collective_base import REGATHERED
from mesh_dialect.ir.interface import GlobalTensor, Interface, write_interface
from mesh_dialect.ir.shard_op import ReshardOp
from mesh_dialect.ir.shardings import ENTRY, REASON, SHARDINGS, Entry, placements_in
from mesh_dialect.ir.symbols import find_mesh, find_mesh_op
from mesh_dialect.ir.types import is_tensor, shape_of, with_shape
from mesh_dialect.passes.localize.recording import Recording, record
from mesh_dialect.passes.partitioning_pass import PartitioningPass
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.sharding.tiles import local_shape
from mesh_dialect.solver.annotations import check_interface, check_placement
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import CostModel
from mesh_dialect.solver.instances import Instance, Instances
from mesh_dialect.solver.local_code import write_op, write_reshard
from mesh_dialect.solver.restating import check_same_devices, restate_on_mesh


class DeviceWriter:
    """Writes one root's functions, callees first."""

    def __init__(self, root: FuncOp, entry: Entry, options: PartitioningPass) -> None:
        self.root = root
        self.entry = entry
        self.build = DeviceBuilder(Block(), find_mesh_op(root, entry.meshes[0]))
        self.costs = CostModel(self.build.mesh, options.for_solver)
        self.instances = Instances(self.costs)
        self.interface: Interface | None = None
        """Of the root, once it is written."""
        self.placements: dict[SSAValue, Placement] = {}
        self.local: dict[SSAValue, SSAValue] = {}
        self.splats: dict[SSAValue, Any] = {}
        self._recordings: ByForm[Recording | None] = ByForm()
        self._restated: dict[Placement, tuple[Sharding, list[int] | None]] = {}
        self._checked: set[tuple[int, Placement]] = set()
        self._types: dict[tuple[int, Sharding], Attribute] = {}

    def write(self, old: FuncOp) -> FuncOp:
        self.placements.update(placements_in(old))
        function = old.clone_without_regions()
        function.body.add_block(block := self._block(old.body.block))
        returned = old.body.block.last_op
        assert block.last_op is not None and returned is not None
        results = block.last_op.operand_types
        function.function_type = FunctionType.from_lists(block.arg_types, results)
        del function.attributes[SHARDINGS]
        if function.attributes.pop(ENTRY, None):
            ends = self._global_tensors(old.args), self._global_tensors(returned.operands)
            for tensor in filter(None, (*ends[0], *ends[1])):
                check_interface(tensor.placement, old)
            interface = Interface(self.entry.meshes, *ends, self.entry.fallbacks)
            write_interface(function, interface)
            self.interface = interface
        return function

    def _global_tensors(self, values: Iterable[SSAValue]) -> tuple[GlobalTensor | None, ...]:
        return tuple(
            GlobalTensor(shape_of(value), self.placements[value]) if is_tensor(value) else None
            for value in values
        )

    def _restate(self, value: SSAValue) -> tuple[Sharding, list[int] | None]:
        owner = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
        assert owner is not None
        if (placement := self.placements.get(value)) is None:
            raise MeshError(f"a tensor of this {name_of(owner)} is not in `{SHARDINGS}`", owner)
        if (key := (id(value.type), placement)) not in self._checked:
            self._checked.add(key)
            check_placement(value, placement, owner)
        if placement not in self._restated:
            check_same_devices(owner, self.build.mesh_name, placement.mesh)
            mesh = find_mesh(owner, placement.mesh)
            self._restated[placement] = restate_on_mesh(self.build.mesh, mesh, placement.sharding)
        return self._restated[placement]

    def _sharding(self, value: SSAValue, user: Operation) -> Sharding | None:
        if not is_tensor(value):
            return None
        sharding, holders = self._restate(value)
        if holders is not None:
            raise MeshError(f"reshard to @{self.build.mesh_name} for this {name_of(user)}", user)
        return sharding

    def _tile_type(self, value: SSAValue, sharding: Sharding) -> Attribute:
        key = id(value.type), sharding
        if key not in self._types:
            tile = local_shape(self.build.mesh, sharding, shape_of(value))
            self._types[key] = with_shape(value.type, tile)
        return self._types[key]

    def _type(self, value: SSAValue) -> Attribute:
        return self._tile_type(value, self._restate(value)[0]) if is_tensor(value) else value.type

    def _local(self, value: SSAValue, user: Operation) -> SSAValue:
        if value not in self.local:
            raise MeshError("this op uses a value before it is defined", user)
        return self.local[value]

    def _bind(self, old: Sequence[SSAValue], new: Sequence[SSAValue]) -> None:
        for value, local in zip(old, new, strict=True):
            self.local[value] = local
            copy_name(value, local)

    def _block(self, old: Block) -> Block:
        block = Block(arg_types=map(self._type, old.args))
        self._bind(old.args, block.args)
        for argument, new in zip(old.args, block.args, strict=True):
            new.location = argument.location
        with self.build.inside(block):
            for op in self.instances.ops_in(old):
                if type(op) is ReshardOp:
                    self._reshard(op)
                elif (links := self._links(op)) is not None:
                    self._control(op, links)
                else:
                    self._payload(op, *self.instances.with_form(op))
        return block

    def _payload(self, op: Operation, instance: Instance | None, form: Form | None) -> None:
        """An op of a known form, on operands that are sharded as before, is written as before."""
        if instance is None:
            return self.build.block.add_op(clone(op, self.local))
        if form is None or REASON in op.attributes or _has_located_body(op):
            return self._compute(op, instance)
        inputs = instance.inputs(op)
        block = self.build.block
        tiles = [*map(self.local.get, inputs)]
        ids = [*map(id, tiles)]  # In x * x, nothing would show which operand a copy uses.
        key = *form, *map(self.placements.get, inputs), *map(ids.index, ids)
        if (recording := self._recordings.get(key)) is not None and all(tiles):
            self._note_splats(op, instance, inputs)
            return self._bind(op.results, recording.replay(block, tiles, op.location))
        if key in self._recordings:
            return self._compute(op, instance)
        self._recordings.add(key, op, None)
        last = block.last_op
        self._compute(op, instance)
        results = [self.local[result] for result in op.results]
        self._recordings[key] = record(_ops_behind(last, block), tiles, results)

    def _note_splats(self, op: Operation, instance: Instance, inputs: list[SSAValue]) -> None:
        splat = instance.rule.splat
        port = instance.rule.repeats
        if port is not None and is_tensor(inputs[port]):
            splat = instance.splat(op, {port: self.splats.get(inputs[port])})
        if splat is not None:
            self.splats.update(dict.fromkeys(op.results, splat))

    def _links(self, op: Operation) -> list[Link] | None:
        """None unless `op` is control flow, a terminator, or a call of a sharded function."""
        if (callee := callee_of(op)) is None or SHARDINGS not in callee.attributes:
            return [] if op.next_op is None else links_of(op)
        returned = callee.body.block.last_op
        assert returned is not None
        return [
            *(Link([(op, i)], [argument]) for i, argument in enumerate(callee.args)),
            *(Link([(returned, i)], [result]) for i, result in enumerate(op.results)),
        ]

    def _control(self, op: Operation, links: list[Link]) -> None:
        for sources, targets in links:
            values = (*(user.operands[i] for user, i in sources), *targets)
            if len({self._sharding(value, op) for value in values}) > 1:
                raise MeshError(f"a tensor changes its sharding in passing this {name_of(op)}", op)
        new = type(op).create(
            operands=[self._local(value, op) for value in op.operands],
            result_types=[*map(self._type, op.results)],
            properties=op.properties,
            attributes={name: a for name, a in op.attributes.items() if name != SHARDINGS},
            regions=[Region([*map(self._block, region.blocks)]) for region in op.regions],
            location=op.location,
        )
        self.build.block.add_op(new)
        self._bind(op.results, new.results)

    def _reshard(self, op: ReshardOp) -> None:
        build = self.build
        value = self._local(op.src, op)
        source = self._restate(op.src)
        target = self._restate(op.result)
        build.cause = op.location if read_cause(op) else None
        build.location = _location_of_user(op)
        tensor = self.instances.tensor(op.src)
        splat = self.splats[op.result] = self.splats.get(op.src)
        number = op.attributes.get(REGATHERED)
        is_plain = source[1] is None and target[1] is None and splat is None and number is None
        key = tensor, id(value.type), source[0], target[0]
        if is_plain and (recording := self._recordings.get(key)) is not None:
            (self.local[op.result],) = recording.replay(
                build.block, [value], build.location, build.cause
            )
            return
        last = build.block.last_op
        tile = self.local[op.result] = write_reshard(build, tensor, value, source, target, splat)
        emitted = _ops_behind(last, build.block)
        if is_plain and build.cause:
            self._recordings[key] = record(emitted, [value], [tile], build.cause)
        elif number is not None:
            for new in filter(read_cause, emitted):
                new.attributes[REGATHERED] = number

    def _choice(self, op: Operation, instance: Instance, inputs: list[SSAValue]) -> Choice:
        wanted = [self._sharding(value, op) for value in (*inputs, *op.results)]
        for port in instance.rule.unread:
            wanted[port] = None
        choice = instance.signature.fit(wanted)
        pairs = zip(wanted, choice.shardings, strict=True) if choice else ()
        if choice is None or any(given not in (None, own) for given, own in pairs):
            listed = "; ".join(str(sharding) for sharding in wanted if sharding is not None)
            raise MeshError(f"{name_of(op)} cannot be split with the shardings {listed}", op)
        return choice

    def _compute(self, op: Operation, instance: Instance) -> None:
        build = self.build
        inputs = instance.inputs(op)
        choice = self._choice(op, instance, inputs)
        reason = op.attributes.pop(REASON, None)
        op.attributes.pop(SHARDINGS, None)
        self._note_splats(op, instance, inputs)
        tiles: list[SSAValue | None] = [self._local(value, op) for value in inputs]
        for port in instance.rule.unread:
            if self._sharding(inputs[port], op) != choice.shardings[port]:
                tiles[port] = None
        build.location = op.location
        build.cause = None
        if isinstance(reason, StringAttr):
            here = Placement(build.mesh_name, choice.shardings[0])
            cause = Cause(place_of(op), shape_of(inputs[0]), here, here, reason.data)
            build.cause = cause.location()
        types = [*map(self._type, op.results)]
        results = write_op(build, op, instance, choice, tiles, types, lambda v: self._local(v, op))
        self._bind(op.results, results)


def _has_located_body(op: Operation) -> bool:
    """A copy of another op's would point to the wrong lines."""
    return bool(op.regions) and any(o.location is not UNKNOWN_LOC for o in all_ops(op)[1:])


def _location_of_user(op: Operation) -> LocationAttr:
    """A reshard's own location is its cause, which only collectives carry."""
    while isinstance(op, ReshardOp) and op.result.first_use is not None:
        op = op.result.first_use.operation
    return op.location if read_cause(op) is None else (op.parent_op() or op).location


def _ops_behind(op: Operation | None, block: Block) -> Iterable[Operation]:
    following = block.first_op if op is None else op.next_op
    while following is not None:
        yield following
        following = following.next_op
