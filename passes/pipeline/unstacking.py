"""Cutting stacks of layers into runs of rows, so that each run can lie on its own stage.

    func @f(%w: tensor<4x8x8xf32>)           func @f(%w0: tensor<2x8x8xf32>, %w1: tensor<2x8x8xf32>)
      %y = scan of %x over %w         ->       %h = scan of %x over %w0
                                               %y = scan of %h over %w1

All that shares those rows is cut too. An op that needs a whole stack reads a concatenation.
"""

from collections.abc import Mapping, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    UnitAttr,
    i32,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import callees_first, symbols_used_by
from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.analysis.donation import ALIASED, donated
from mesh_dialect.analysis.reaching import reached
from mesh_dialect.descriptions.control import LOOPS, is_loop, links_of
from mesh_dialect.descriptions.movement import Reshape, Transpose
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.dialects.shortcuts import clone, ops_of
from mesh_dialect.ir.attributes import ShardingAttr
from mesh_dialect.ir.interface import DEFAULT_VALUE
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.passes.annotate.naming import value_names
from mesh_dialect.passes.annotate.plan_file import SIDES
from mesh_dialect.passes.annotate.runs import CONTINUES, Run
from mesh_dialect.passes.pipeline.layer_stacks import (
    Access,
    LayerStacks,
    Scan,
    expose_stacks,
    has_equal_rows,
    ports_with_rows,
    stacks_of,
    stacks_read_by,
)
from mesh_dialect.passes.pipeline.loops import append_loop, counter_at, counters_of
from mesh_dialect.passes.recipe.building import ProgramBuilder, is_in_stablehlo
from mesh_dialect.passes.support.carries import carried_arguments, initial_values, with_carries
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.solver.call_graph import CallGraph

_Attributes = dict[str, Attribute]


def _piece_type(stack: SSAValue, run: Run) -> Attribute:
    return with_shape(stack.type, (len(run.rows), *shape_of(stack)[1:]))


def _attributes(written: ArrayAttr[DictionaryAttr] | None, count: int) -> list[_Attributes]:
    return [dict(own.data) for own in written] if written else [{} for _ in range(count)]


def _loop_that_reads(stack: SSAValue) -> Operation | None:
    """One that takes it as it is, or reshaped or transposed, but for a slice that never moves."""

    def views(value: SSAValue) -> list[SSAValue]:
        users = (use.operation for use in value.uses)
        return [op.results[0] for op in users if isinstance(describe(op), Reshape | Transpose)]

    for value in reached([stack], views):
        for op in (use.operation for use in value.uses if len(use.operation.operands) > 1):
            if loop := next((own for own in (op, op.parent_op()) if own and is_loop(own)), None):
                return loop
    return None


class _Unstacker:
    def __init__(self, function: FuncOp, seeds: Sequence[SSAValue], runs: Sequence[Run]) -> None:
        self.function = function
        self.runs = runs
        stacks = LayerStacks(function, runs[-1].rows.stop, [runs[0].mesh])
        self.stacked = stacks.tied_to(seeds)
        self.scans = {
            loop: scan
            for loop, scan in stacks.scans.items()
            if not self.stacked.isdisjoint(stacks_of(loop, scan))
        }
        self.joined: dict[SSAValue, Operation] = {}
        """The concatenations, each of which stands for a stack until nothing reads it."""
        self.build = ProgramBuilder(Block(), is_in_stablehlo(function))
        self._unused: list[SSAValue] = []

    def _join(self, stack: SSAValue, pieces: Sequence[SSAValue]) -> None:
        whole = self.build.concat(pieces, 0)
        assert isinstance(whole, OpResult)
        self.joined[whole] = whole.op
        stack.replace_all_uses_with(whole)

    def _piece(self, stack: SSAValue, run: Run) -> SSAValue:
        if stack in self.joined:
            return self.joined[stack].operands[self.runs.index(run)]
        if isinstance(stack, OpResult) and has_equal_rows(stack):
            self._unused.append(stack)
            return self._copy_for(stack.op, run)
        return self.build.slice(stack, {0: (run.rows.start, len(run.rows))})

    def _pieces(self, stacks: Sequence[SSAValue]) -> list[SSAValue]:
        return [self._piece(stack, run) for stack in stacks for run in self.runs]

    def _copy_for(self, op: Operation, run: Run) -> SSAValue:
        (result,) = op.results
        shape = [len(run.rows), *static_shape(result)[1:]]
        if not isinstance(op, ShardOp) and (number := constant_number(result)) is not None:
            return self.build.filled(number, shape, element_of(result))
        operands = list(op.operands)
        for port in [0] if isinstance(op, ShardOp) else ports_with_rows(op) or ():
            operands[port] = self._piece(operands[port], run)
        if isinstance(describe(op), Reshape):
            return self.build.reshape(operands[0], shape)
        copy = self.build.add(clone(op))
        copy.operands = operands
        if isinstance(copy, ShardOp):
            copy.shard = ShardingAttr.of(copy.placement._replace(mesh=run.mesh))
        return Rewriter.replace_value_with_new_type(copy.results[0], _piece_type(result, run))

    def _visit(self, block: Block) -> None:
        for op in ops_of(block):
            cut = [result.index for result in op.results if result in self.stacked]
            if op in self.scans:
                self._cut_scan(op, self.scans[op])
            elif is_loop(op):
                self._cut_carries(op, [i for i in cut if carried_arguments(op)[i] in self.stacked])
            elif links_of(op) is not None:
                self._cut_results(op, cut)
            elif cut and self._works_by_rows(op):
                with self.build.before(op):
                    self._join(op.results[0], [self._copy_for(op, run) for run in self.runs])
                Rewriter.erase_op(op)

    def _works_by_rows(self, op: Operation) -> bool:
        if isinstance(op, ShardOp):
            return op.placement.mesh == self.runs[0].mesh
        return ports_with_rows(op) is not None

    def _join_all(self, stacks: Sequence[SSAValue], pieces: Sequence[SSAValue]) -> None:
        count = len(self.runs)
        for number, stack in enumerate(stacks):
            self._join(stack, pieces[number * count : (number + 1) * count])

    def _cut_carries(self, loop: Operation, cut: Sequence[int]) -> None:
        """Of a loop that hands on whole stacks, such as the sums over microbatches."""
        body = loop.regions[-1].block
        end = terminator_of(loop.regions[-1])
        if not cut:
            return self._visit(body)
        count = len(loop.results)
        with self.build.before(loop):
            initial = self._pieces([initial_values(loop)[i] for i in cut])
        stacks = [carried_arguments(loop)[i] for i in cut]
        arguments = [body.insert_arg(piece.type, len(body.args)) for piece in initial]
        with self.build.before(body.first_op or end):
            self._join_all(stacks, arguments)
        self._visit(body)
        with self.build.before(end):
            end.operands = [*end.operands, *self._pieces([end.operands[i] for i in cut])]
        loop = with_carries(loop, range(count), initial)
        with self.build.before(loop.next_op or loop):
            self._join_all([loop.results[i] for i in cut], loop.results[count:])
        with_carries(loop, [i for i in range(len(loop.results)) if i not in cut])

    def _cut_results(self, op: Operation, cut: Sequence[int]) -> None:
        """Of a branch or a barrier."""
        for block in (block for region in op.regions for block in region.blocks):
            self._visit(block)
        if not cut:
            return
        kept = [result for result in op.results if result.index not in cut]
        stacks = [op.results[i] for i in cut]
        for end in [terminator_of(region) for region in op.regions] or [op]:
            with self.build.before(end):
                pieces = self._pieces([end.operands[i] for i in cut])
            end.operands = [*(end.operands[result.index] for result in kept), *pieces]
        types = [_piece_type(stack, run) for stack in stacks for run in self.runs]
        new = type(op).create(
            operands=op.operands,
            result_types=[*(result.type for result in kept), *types],
            properties=op.properties,
            attributes=op.attributes,
            regions=[op.detach_region(region) for region in list(op.regions)],
        )
        with self.build.before(op):
            self.build.add(new)
            self._join_all(stacks, new.results[len(kept) :])
        for old, result in zip(kept, new.results, strict=False):
            old.replace_all_uses_with(result)
        Rewriter.erase_op(op)

    def _cut_scan(self, loop: Operation, scan: Scan) -> None:
        carried = list(initial_values(loop))
        written: dict[Run, list[SSAValue]] = {}
        with self.build.before(loop):
            for run in reversed(self.runs) if scan.is_reversed else self.runs:
                for number in scan.carries:
                    carried[number] = self._piece(initial_values(loop)[number], run)
                carried = self._scan_over(run, loop, scan, carried)
                written[run] = list(carried)
            for number in scan.carries:
                self._join(loop.results[number], [written[run][number] for run in self.runs])
        results = [None if n in scan.carries else own for n, own in enumerate(carried)]
        Rewriter.replace_op(loop, [], results)

    def _scan_over(
        self, run: Run, loop: Operation, scan: Scan, initial: Sequence[SSAValue]
    ) -> list[SSAValue]:
        """Returns its results. Counters follow from the trip, so none crosses between stages."""
        build = self.build
        old = loop.regions[-1].block
        earlier = self.runs[-1].rows.stop - run.rows.stop if scan.is_reversed else run.rows.start
        arguments = carried_arguments(loop)
        counters = {arguments[number]: own for number, own in counters_of(loop)}
        if LOOPS[loop.name].is_counted:
            start, _, step = map(constant_number, loop.operands[:3])
            counters[old.args[0]] = start, step
        carries = [number for number, own in enumerate(arguments) if own not in counters]
        body = Block(arg_types=[INDEX, *(initial[number].type for number in carries)])
        trip, *carried = body.args
        values: dict[SSAValue, SSAValue] = {}
        values.update(zip((arguments[number] for number in carries), carried, strict=True))
        pieces = {stack: self._piece(stack, run) for stack in stacks_read_by(loop, scan)}
        with build.inside(body):
            for counter, own in counters.items():
                values[counter] = counter_at(build, build.plus(trip, earlier), *own, counter.type)
            row = build.index(build.minus(len(run.rows) - 1, trip) if scan.is_reversed else trip)
            *ops, end = old.ops
            for op in ops:
                build.location = op.location
                if op in scan.accesses:
                    values[op.results[0]] = self._access(
                        op, scan.accesses[op], row, pieces | values
                    )
                else:
                    build.add(clone(op, values))
            yielded = [end.operands[number] for number in carries]
            build.add(scf.YieldOp(*map(values.get, yielded, yielded)))
        self._unused += (result for op in body.ops for result in op.results)
        build.location = loop.location
        new = append_loop(build, range(len(run.rows)), [initial[n] for n in carries], body)
        results = iter(new.results)
        done = earlier + len(run.rows)
        finals = [
            counter_at(build, done, *counters[own], own.type) if own in counters else next(results)
            for own in arguments
        ]
        self._unused += (*initial, *finals)
        return finals

    def _access(
        self, op: Operation, access: Access, row: SSAValue, values: dict[SSAValue, SSAValue]
    ) -> SSAValue:
        piece = values[op.operands[access.stack]]
        if access.written is None:
            read = self.build.slice(piece, {0: (row, 1)})
            return self.build.reshape(read, static_shape(op.results[0]))
        written = op.operands[access.written]
        return self.build.with_row(piece, row, values.get(written, written))

    def _described(self, attributes: _Attributes, key: str, name: str) -> list[_Attributes]:
        """The attributes of each piece."""
        return [
            {
                **attributes,
                key: StringAttr(f"{name}[{run.rows.start}:{run.rows.stop}]"),
                **({CONTINUES: UnitAttr()} if run.rows.start else {}),
            }
            for run in self.runs
        ]

    def _cut_argument(self, stack: BlockArgument) -> None:
        block = stack.block
        pieces = [block.insert_arg(_piece_type(stack, run), stack.index) for run in self.runs]
        for piece, run in zip(pieces, self.runs, strict=True):
            piece.location = stack.location
            piece.name_hint = stack.name_hint and f"{stack.name_hint}_from{run.rows.start}"
        with self.build.before(block.first_op or self.function):
            self._join(stack, pieces)
        block.erase_arg(stack)

    def rewrite(self) -> None:
        function = self.function
        end = terminator_of(function.body)
        arguments = _attributes(function.arg_attrs, len(function.args))
        results = _attributes(function.res_attrs, len(end.operands))
        argument_names, result_names = (value_names(function, side) for side in SIDES)
        stacks = {
            own.index: own
            for own in function.args
            if own in self.stacked and DEFAULT_VALUE not in arguments[own.index]
        }
        types = {stack.type for stack in stacks.values()}
        ties = {i: j for i, j in donated(function).items() if ALIASED in arguments[i]}
        is_cut = [own in self.stacked and own.type in types for own in end.operands]
        for argument, result in ties.items():
            is_cut[result] = argument in stacks
        for stack in stacks.values():
            self._cut_argument(stack)
        self._visit(function.body.block)

        returned: list[SSAValue] = []
        result_attributes: list[_Attributes] = []
        places = []
        for number, value in enumerate(end.operands):
            places.append(len(returned))
            own = results[number]
            if is_cut[number]:
                with self.build.before(end):
                    returned += self._pieces([value])
                result_attributes += self._described(
                    own, "jax.result_info", result_names[number][0]
                )
            else:
                returned.append(value)
                result_attributes.append(own)
        end.operands = returned
        argument_attributes: list[_Attributes] = []
        for number, own in enumerate(arguments):
            name = argument_names[number][0]
            pieces = self._described(own, "jax.arg_info", name) if number in stacks else [own]
            for offset, piece in enumerate(pieces if number in ties else ()):
                piece[ALIASED] = IntegerAttr(places[ties[number]] + offset, i32)
            argument_attributes += pieces
        function.arg_attrs = ArrayAttr(map(DictionaryAttr, argument_attributes))
        function.res_attrs = ArrayAttr(map(DictionaryAttr, result_attributes))
        function.update_function_type()
        erase_behind([*self.joined, *self._unused])


def unstack(function: FuncOp, stacks: Mapping[SSAValue, Sequence[Run]]) -> None:
    """`stacks` are the results of annotations on the mesh of their first run.

    Arguments and results that are cut give way to their pieces, in order.
    """
    module = function.parent_op()
    assert isinstance(module, ModuleOp)
    has_callers = any(function.sym_name.data in symbols_used_by(op) for op in module.ops)
    if has_callers or any(map(CallGraph(module).is_recursive, callees_first(function))):
        cause = "nothing may call it, and no callee may be recursive"
        raise MeshError(f"to deal the stacks of @{function.sym_name.data}, {cause}", function)
    for runs in dict.fromkeys(map(tuple, stacks.values())):
        expose_stacks(function, runs[-1].rows.stop)
        # One that shares its rows with an earlier stack has been cut with that.
        seeds = [
            stack for stack, own in stacks.items() if tuple(own) == runs and stack.owner.parent
        ]
        unstacker = _Unstacker(function, seeds, runs)
        if not unstacker.scans and (loop := next(filter(None, map(_loop_that_reads, seeds)), None)):
            warn(
                "this loop runs on one stage with the whole stack, since it does not take "
                "one row of its first dimension in each trip, as a scan without `unroll` does",
                loop,
            )
        unstacker.rewrite()
