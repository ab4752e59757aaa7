"""Fragments: the kernels, sends and scratch bytes of one choice or reshard, as a small listing.

Each is read once off the code that `mesh-localize` would emit, so halos and masks are in it.
"""

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from mesh_dialect.analysis.bundle_fragments import bundle_reader
from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.analysis.listings import Lister
from mesh_dialect.cost.listing import Listing
from mesh_dialect.dialects.forms import SELF_CONTAINED, form_of
from mesh_dialect.dialects.shortcuts import clone, ops_of
from mesh_dialect.ir.blocks import Blocks
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.manual import dissolve_regions
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.rules.local.blocks import block_type, from_blocks, to_blocks
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.lower_permutes import lower_permutes
from mesh_dialect.solver.costs import CostModel
from mesh_dialect.solver.local_code import Restated, tile_type, write_op, write_reshard
from mesh_dialect.solver.outline import Copy, OpLine, ReshardLine
from mesh_dialect.solver.restating import restate_on_mesh

_Write = Callable[[DeviceBuilder, list[SSAValue]], Sequence[SSAValue]]


class Fragments:
    def __init__(self, declaration: MeshOp, costs: CostModel, lister: Lister) -> None:
        self.lister = lister
        self.of_bundle = bundle_reader(lister)
        self._costs = costs
        self._original = declaration
        self._declaration = MeshOp(declaration.sym_name.data, costs.mesh)
        """Code may declare finer meshes beside it, which must not reach the user's module."""
        self._function = FuncOp("fragment", ((), ()), Region())
        """It holds the code of each fragment in turn."""
        self._module = ModuleOp([self._declaration, self._function])
        self._known: dict[object, Listing] = {}
        self._kinds: dict[Operation, object] = {}

    def of_op(self, line: OpLine) -> Listing:
        key = self._key_of_op(line)
        fragment = self._known.get(key)
        if fragment is None:
            fragment = self._known[key] = self._of_op(line, {}, None)
        return fragment

    def of_exchange(
        self, line: OpLine, slicings: Mapping[int, ReshardLine], earlier: OpLine | None
    ) -> Listing:
        """Of an op that communicates, which can depend on the lines before it.

        At the ports of `slicings` it takes what those lines cut their tiles from, and cuts its halo
        from that too. It may also share a halo with an `earlier` op that reads the same copy. Then
        its last arguments are the results of that op's collectives.
        """
        key = self._key_of_op(line), *((port, _key_of(own)) for port, own in slicings.items())
        if earlier is not None:
            key += (self._key_of_op(earlier), *(own in line.inputs for own in earlier.inputs))
        if key not in self._known:
            self._known[key] = self._of_op(line, slicings, earlier)
        return self._known[key]

    def _key_of_op(self, line: OpLine) -> object:
        """Equal for ops that cost the same."""
        instance = line.instance
        kind = id(instance) if instance.is_shared else self._kind(line)
        return kind, line.choice, _blank_ports(line) if instance.rule.unread else ()

    def _kind(self, line: OpLine) -> object:
        op = line.op
        if op not in self._kinds:
            is_alone = line.instance.absorbed is None and op.name.startswith(SELF_CONTAINED)
            self._kinds[op] = (is_alone and form_of(op)) or op
        return self._kinds[op]

    def _of_op(
        self, line: OpLine, slicings: Mapping[int, ReshardLine], earlier: OpLine | None
    ) -> Listing:
        halos: list[SSAValue] = []

        def write(build: DeviceBuilder, tiles: list[SSAValue]) -> Sequence[SSAValue]:
            tiles = [*tiles]
            for port, slicing in slicings.items():
                tiles[port] = self._write_reshard(build, slicing, tiles[port])
            if earlier is None:
                return self._write_op(build, line, tiles)
            results, received = self._write_behind(build, line, tiles, earlier)
            halos.extend(received)
            return results

        inputs = line.instance.inputs(line.op)
        types = self._port_types(line)[: len(inputs)]
        for port, slicing in slicings.items():
            types[port] = self._type(slicing.ends[0])
        return self._read(types, inputs, write, halos)

    def _port_types(self, line: OpLine) -> list[Attribute]:
        values = (*line.instance.inputs(line.op), *line.op.results)
        ports = zip(values, line.choice.shardings, strict=True)
        return [tile_type(self._costs.mesh, *port) for port in ports]

    def _write_op(
        self, build: DeviceBuilder, line: OpLine, tiles: list[SSAValue]
    ) -> Sequence[SSAValue]:
        local = dict(zip(line.instance.inputs(line.op), tiles, strict=True))

        def local_of(value: SSAValue) -> SSAValue:
            return local.get(value) or _placeholder(build, value.type)

        blank = _blank_ports(line)
        given = [None if port in blank else tile for port, tile in enumerate(tiles)]
        types = self._port_types(line)[len(tiles) :]
        return write_op(build, line.op, line.instance, line.choice, given, types, local_of)

    def _write_behind(
        self, build: DeviceBuilder, line: OpLine, tiles: list[SSAValue], earlier: OpLine
    ) -> tuple[list[SSAValue], list[SSAValue]]:
        """Leaves out the collectives that the optimizer merges into those of `earlier`.

        It gives the op's results, and what stands for the results of those collectives.
        """
        shared = dict(zip(line.inputs, tiles, strict=True))
        ports = zip(earlier.inputs, self._port_types(earlier), strict=False)
        inputs = [shared.get(own) or _placeholder(build, type_) for own, type_ in ports]
        border = build.add(ReturnOp(*self._write_op(build, earlier, inputs)))
        end = build.add(ReturnOp(*self._write_op(build, line, tiles)))
        self._costs.options.optimize(build.block.parent_op())
        ops = ops_of(build.block)
        received = []
        for op in ops[: ops.index(border)]:
            if isinstance(op, CollectiveOp):
                received.append(_placeholder(build, op.result.type))
                op.result.replace_all_uses_with(received[-1])
        results = list(end.operands)
        build.block.erase_op(border)
        build.block.erase_op(end)
        return results, received

    def of_reshard(self, line: ReshardLine) -> Listing:
        key = _key_of(line)
        if key not in self._known:
            self._known[key] = self._read(
                [self._type(line.ends[0])],
                (),
                lambda build, tiles: [self._write_reshard(build, line, tiles[0])],
            )
        return self._known[key]

    def of_second_reshard(
        self, first: ReshardLine, second: ReshardLine, is_shared: bool
    ) -> Listing:
        """It takes the operand and the result of `first`, since the optimizer may merge the two.

        If that result `is_shared`, other lines read it too.
        """

        def write(build: DeviceBuilder, tiles: list[SSAValue]) -> Sequence[SSAValue]:
            middle = self._write_reshard(build, first, tiles[0])
            result = self._write_reshard(build, second, middle)
            end = build.add(ReturnOp(result, *[middle] * is_shared))
            self._costs.options.optimize(build.block.parent_op())
            if is_shared:
                end.operands[1].replace_all_uses_with(tiles[1])
            result = end.operands[0]
            build.block.erase_op(end)
            return [result]

        key = _key_of(first), _key_of(second), is_shared
        if key not in self._known:
            self._known[key] = self._read([*map(self._type, first.ends)], (), write)
        return self._known[key]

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
        self,
        types: Sequence[Attribute],
        inputs: Sequence[SSAValue],
        write: _Write,
        further: Sequence[SSAValue] = (),
    ) -> Listing:
        """The listing of what `write` emits for tiles of `types`, which stand for `inputs`.

        `write` may add to `further` the placeholders that become its last arguments.
        """
        block = Block(arg_types=types)
        function = self._function
        for earlier in [*function.body.blocks]:
            function.body.detach_block(earlier)
        function.body.add_block(block)
        tiles: list[SSAValue] = [*block.args]
        constants = Block()
        for port, value in enumerate(inputs):
            # Some ops take their sizes from constant operands.
            maker = unannotated(value).owner
            if isinstance(maker, Operation) and _is_constant(maker) and value.type == types[port]:
                constant = clone(maker)
                constants.add_op(constant)
                tiles[port] = constant.results[0]
        results = write(DeviceBuilder(block, self._declaration), tiles)
        block.add_op(ReturnOp.create(operands=results))
        dissolve_regions(function)
        erase_dead_ops(function)
        if self._costs.portable:
            lower_permutes(function)
        return self.lister.fragment(block, [*tiles, *further])


def _key_of(line: ReshardLine) -> object:
    source, target = line.ends
    value = source.value
    ends = (source.placement, target.placement) if line.annotation else ()
    return value.tensor, id(value.ssa.type), source.sharding, target.sharding, value.splat, *ends


def _is_constant(op: Operation) -> bool:
    return len(op.results) == 1 and not op.operands and not op.regions


def _placeholder(build: DeviceBuilder, type_: Attribute) -> SSAValue:
    """A value from outside of the fragment, which costs it nothing."""
    return build.block.insert_arg(type_, len(build.block.args))


def _blank_ports(line: OpLine) -> tuple[int, ...]:
    """Those at which only the shape counts, and the copy has another."""
    copies = ((port, line.inputs[port]) for port in line.instance.rule.unread)
    return tuple(p for p, own in copies if type(own) is Copy and own.sharding != line.choice.ids[p])
