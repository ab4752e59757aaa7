"""Fragments: the kernels, sends and scratch bytes of one choice or reshard, as a small listing.

Each is read once off the code that `mesh-localize` would emit, so halos and masks are in it.
"""

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.analysis.listings import Buffers, Lister
from mesh_dialect.analysis.work import extent_of
from mesh_dialect.cost.listing import Listing
from mesh_dialect.dialects.forms import SELF_CONTAINED, form_of
from mesh_dialect.dialects.shortcuts import clone, ops_of
from mesh_dialect.ir.blocks import Blocks
from mesh_dialect.ir.manual import dissolve_regions
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.rules.local.blocks import block_type, from_blocks, to_blocks
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.lower_permutes import lower_permutes
from mesh_dialect.solver.costs import CostModel
from mesh_dialect.solver.local_code import Restated, tile_type, write_op, write_reshard
from mesh_dialect.solver.meshes import restate_on_mesh
from mesh_dialect.solver.outline import Copy, OpLine, ReshardLine

_Write = Callable[[DeviceBuilder, list[SSAValue]], Sequence[SSAValue]]


class Fragments:
    def __init__(self, declaration: MeshOp, costs: CostModel, lister: Lister) -> None:
        self.lister = lister
        self._costs = costs
        self._original = declaration
        self._declaration = clone(declaration)
        """Code may declare finer meshes beside it, which must not reach the user's module."""
        self._module = ModuleOp([self._declaration])
        self._known: dict[object, Listing] = {}
        self._kinds: dict[Operation, object] = {}

    def of_op(self, line: OpLine, slicings: Mapping[int, ReshardLine]) -> Listing:
        """At the ports of `slicings`, it takes what those lines cut their tiles from.

        A halo is then cut from that too, and not sent.
        """
        instance = line.instance
        kind = id(instance) if instance.is_shared else self._kind(line)
        unread = instance.rule.unread
        blank = tuple(port for port in unread if _differs(line, port)) if unread else ()
        key = kind, line.choice, blank
        if slicings:
            key += tuple((port, own.ends[0].sharding) for port, own in slicings.items())
        fragment = self._known.get(key)
        if fragment is None:
            fragment = self._known[key] = self._op(line, blank, slicings)
        return fragment

    def _kind(self, line: OpLine) -> object:
        """Equal for ops that cost the same under one choice."""
        op = line.op
        if op not in self._kinds:
            is_alone = line.instance.absorbed is None and op.name.startswith(SELF_CONTAINED)
            self._kinds[op] = (is_alone and form_of(op)) or op
        return self._kinds[op]

    def _op(
        self, line: OpLine, blank: tuple[int, ...], slicings: Mapping[int, ReshardLine]
    ) -> Listing:
        op = line.op
        mesh = self._costs.mesh
        inputs = line.instance.inputs(op)
        values = (*inputs, *op.results)
        types = [tile_type(mesh, *each) for each in zip(values, line.choice.shardings, strict=True)]

        def write(build: DeviceBuilder, tiles: list[SSAValue]) -> Sequence[SSAValue]:
            tiles = [
                self._write_reshard(build, slicings[port], tile) if port in slicings else tile
                for port, tile in enumerate(tiles)
            ]
            local = dict(zip(inputs, tiles, strict=True))

            def local_of(value: SSAValue) -> SSAValue:
                if value not in local:
                    local[value] = build.block.insert_arg(value.type, len(build.block.args))
                return local[value]

            given = [None if port in blank else tile for port, tile in enumerate(tiles)]
            results = types[len(inputs) :]
            return write_op(build, op, line.instance, line.choice, given, results, local_of)

        for port, slicing in slicings.items():
            types[port] = self._type(slicing.ends[0])
        return self._read(types[: len(inputs)], inputs, write)

    def of_reshard(self, line: ReshardLine) -> Listing:
        source, target = line.ends
        value = source.value
        ends = (source.placement, target.placement) if line.annotation else ()
        key = value.tensor, id(value.ssa.type), source.sharding, target.sharding, value.splat, *ends
        fragment = self._known.get(key)
        if fragment is None:
            fragment = self._known[key] = self._read(
                [self._type(source)],
                (),
                lambda build, tiles: [self._write_reshard(build, line, tiles[0])],
            )
        return fragment

    def of_blocks(self, copy: Copy, blocks: Mapping[int, Blocks], is_result: bool) -> Listing:
        """Between our tile and the one of an argument or a result that has halos or offsets."""
        tile = self._type(copy)
        convert = to_blocks if is_result else from_blocks
        return self._read(
            [tile if is_result else block_type(tile, blocks)],
            (),
            lambda build, tiles: [convert(build, tiles[0], self._restated(copy)[0], blocks)],
        )

    def _write_reshard(self, build: DeviceBuilder, line: ReshardLine, tile: SSAValue) -> SSAValue:
        source, target = map(self._restated, line.ends)
        value = line.ends[0].value
        return write_reshard(build, value.tensor, tile, source, target, value.splat)

    def _type(self, copy: Copy) -> Attribute:
        return tile_type(self._costs.mesh, copy.value.ssa, self._restated(copy)[0])

    def _restated(self, copy: Copy) -> Restated:
        name, sharding = copy.placement
        return restate_on_mesh(self._costs.mesh, find_mesh(self._original, name), sharding)

    def _read(
        self, types: Sequence[Attribute], inputs: Sequence[SSAValue], write: _Write
    ) -> Listing:
        """The listing of what `write` emits for tiles of `types`, which stand for `inputs`."""
        block = Block(arg_types=types)
        function = FuncOp("fragment", (types, ()), Region(block))
        self._module.body.block.add_op(function)
        tiles: list[SSAValue] = [*block.args]
        constants = Block()
        for port, value in enumerate(inputs):
            # Some ops take their sizes from constant operands.
            maker = unannotated(value).owner
            if isinstance(maker, Operation) and _is_constant(maker) and value.type == types[port]:
                constant = clone(maker)
                constants.add_op(constant)
                tiles[port] = constant.results[0]
        block.add_op(ReturnOp(*write(DeviceBuilder(block, self._declaration), tiles)))
        dissolve_regions(function)
        erase_dead_ops(function)
        if self._costs.portable:
            lower_permutes(function)
        fragment = Listing()
        buffers: Buffers = {tile: fragment.add_argument(extent_of(tile)) for tile in tiles}
        self.lister.add_ops(fragment, ops_of(block), buffers)
        function.detach()
        return fragment


def _is_constant(op: Operation) -> bool:
    return len(op.results) == 1 and not op.operands and not op.regions


def _differs(line: OpLine, port: int) -> bool:
    copy = line.inputs[port]
    return type(copy) is Copy and copy.sharding != line.choice.ids[port]
