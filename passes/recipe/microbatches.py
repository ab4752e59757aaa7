"""From one device's code along the axis of time to a loop, with accumulators for its collectives.

%part = mesh.all_slice %x                %total = scf.for %i ... iter_args(%sum = %zeros) {
%g = gradient(%w, %part)          ->       %g = gradient(%w, rows %i of %x)
%total = mesh.all_reduce %g                scf.yield %sum + %g
                                         }
"""

from functools import cache, partial
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import callee_of, calls_in, find_function
from mesh_dialect.analysis.dead_code import erase_unused, is_removable
from mesh_dialect.analysis.dependence import independent_of
from mesh_dialect.analysis.flops import flops_of
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.descriptions.control import is_control_flow
from mesh_dialect.dialects.elements import bit_width, is_float
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.dialects.shortcuts import all_ops, clone, ops_of
from mesh_dialect.ir.collectives import AllGatherOp, AllReduceOp, AllSliceOp
from mesh_dialect.ir.interface import INTERFACE
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.queries import ProcessMultiIndexOp
from mesh_dialect.ir.regions import inputs_of
from mesh_dialect.ir.shardings import Entry, write_entry
from mesh_dialect.ir.symbols import symbol_names, unused_name
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.passes.insert_reshards import write_reshards
from mesh_dialect.passes.localize import localize
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.passes.recipe.batch import (
    NoCut,
    batch_of,
    problem_in_time,
    size_of,
    split_in_time,
)
from mesh_dialect.passes.recipe.building import ProgramBuilder, is_in_stablehlo
from mesh_dialect.passes.recipe.stashing import annotations_aside
from mesh_dialect.passes.support.inlining import inline_calls, may_inline
from mesh_dialect.rules.local.scalars import INDEX, neutral_element
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.sharding.mesh import Mesh

_Total = AllReduceOp | AllGatherOp


def _inline_mesh_ops(function: FuncOp) -> None:
    """A callee cannot see the loop's counter, nor add to its accumulators."""

    @cache
    def has_mesh_ops(callee: FuncOp | None) -> bool:
        if callee is None:
            return False
        has_own = any(op.name.startswith("mesh.") for op in all_ops(callee))
        return has_own or any(has_mesh_ops(callee_of(call)) for call in calls_in(callee))

    while calls := [call for call in calls_in(function) if has_mesh_ops(callee_of(call))]:
        for call in calls:
            if not may_inline(call):
                raise NoCut("this call would have to be inlined", call)
        inline_calls(calls)


def _inlined(call: Operation) -> list[Operation]:
    """The ops that take its place."""
    block = call.parent
    assert block is not None
    others = set(block.ops)
    inline_calls([call])
    return [op for op in block.ops if op not in others]


class _LoopWriter:
    def __init__(self, function: FuncOp, count: int, is_stablehlo: bool) -> None:
        self.function = function
        self.count = count
        self.body = Block(arg_types=[INDEX])
        self.counter = self.body.args[0]
        self.counter.name_hint = "microbatch"
        self.build = ProgramBuilder(self.body, is_stablehlo)
        self.inside: list[Operation] = []
        self.totals: list[_Total] = []
        self.after: list[Operation] = []
        self.handed_out: dict[SSAValue, None] = {}
        """Made alike in each trip, and read after the loop, such as a scan's last random key."""
        self._cheap: set[Operation] = set()

    def write(self) -> None:
        self._read_counter()
        self._sort_ops()
        build = self.build
        end = self.function.body.block.last_op
        assert end is not None
        for op in self.inside:
            op.detach()
        self._fill_body()
        with build.before(end):
            initial = [self._accumulator(total) for total in self.totals]
            blanks = [build.filled(0, static_shape(v), element_of(v)) for v in self.handed_out]
        yielded = [*map(self._accumulated, self.totals, initial)]
        for blank in blanks:
            self.body.insert_arg(blank.type, len(self.body.args))
        build.add(scf.YieldOp(*yielded, *self.handed_out))
        with build.before(end):
            build.location = self.function.location
            start, stop, step = map(build.index, (0, self.count, 1))
            loop = build.add(scf.ForOp(start, stop, step, [*initial, *blanks], self.body))
            for value, result in zip(self.handed_out, loop.results[len(initial) :], strict=True):
                value.replace_uses_with_if(result, lambda use: not loop.is_ancestor(use.operation))
            for total, result in zip(self.totals, loop.results, strict=False):
                build.location = total.location
                Rewriter.replace_op(total, [], [self._finished(total, result)])
            for op in self.after:
                op.detach()
                build.block.add_op(op)
        erase_unused(self._cheap, self._cheap.__contains__)

    def _with_microbatches(self, shape: list[int], dimension: int) -> list[int]:
        """The shape of all microbatches, which have a dimension of their own."""
        return [*shape[:dimension], self.count, *shape[dimension:]]

    def _read_counter(self) -> None:
        """In place of the position along the axis."""
        for op in all_ops(self.function):
            if isinstance(op, ProcessMultiIndexOp):
                Rewriter.replace_op(op, [], [self.counter])
            elif isinstance(op, AllSliceOp):
                dimension = op.cut_dimension or 0
                shape = self._with_microbatches(static_shape(op.result), dimension)
                with self.build.before(op):
                    stack = self.build.reshape(op.input, shape)
                    row = self.build.row(stack, self.counter, dimension)
                Rewriter.replace_op(op, [], [row])

    def _sort_ops(self) -> None:
        """The others stay ahead of the loop."""
        varying: set[SSAValue] = {self.counter}
        finished: set[SSAValue] = set()
        *pending, end = ops_of(self.function.body.block)
        pending.reverse()
        alike_in_all = cache(partial(independent_of, self.counter, self.function))
        while pending:
            op = pending.pop()
            inputs = inputs_of(op)
            is_total = isinstance(op, _Total)
            is_inside = is_total or not varying.isdisjoint(inputs)
            is_after = not finished.isdisjoint(inputs)
            if is_inside and is_after and may_inline(op):
                pending += reversed(_inlined(op))
                alike_in_all.cache_clear()
                continue
            if is_inside and is_after:
                from_loop = [own for own in inputs if own in varying]
                if is_total or not alike_in_all().issuperset(from_loop):
                    raise NoCut(f"each would wait for the others at {name_of(op)}", op)
                self._hand_out(from_loop, op)
                is_inside = False
            stray = [own for own in all_ops(op) if own.name.startswith("mesh.")]
            if stray and not is_total:
                raise NoCut("each would need this value for the whole batch", stray[0])
            if isinstance(op, _Total):
                self.totals.append(op)
                finished.add(op.result)
            elif is_inside:
                self.inside.append(op)
                varying.update(op.results)
            elif is_after:
                self.after.append(op)
                finished.update(op.results)
            elif self._is_cheap(op):
                self._cheap.add(op)
        # The results are whole, so each microbatch has made the same.
        self._hand_out([own for own in end.operands if own in varying], end)

    def _hand_out(self, values: list[SSAValue], reader: Operation) -> None:
        if not all(map(is_tensor, values)):
            raise NoCut("a value that is no tensor would have to leave the loop", reader)
        self.handed_out.update(dict.fromkeys(values))

    def _is_cheap(self, op: Operation) -> bool:
        """Like a constant or a broadcast, it takes much more memory than what it is made of."""
        sources = (own for own in inputs_of(op) if own.owner not in self._cheap)
        grows = 2 * sum(map(tensor_bytes, sources)) < max(sum(map(tensor_bytes, op.results)), 1)
        return grows and is_removable(op) and not is_control_flow(op) and not flops_of(op)[0]

    def _fill_body(self) -> None:
        """Cheap values are made in the loop, so that none is held from trip to trip."""
        copies: dict[SSAValue, SSAValue] = {}

        def copied(value: SSAValue) -> SSAValue:
            if isinstance(value, OpResult) and value.op in self._cheap and value not in copies:
                for own in inputs_of(value.op):
                    copied(own)
                self.body.add_op(clone(value.op, copies))
            return copies.get(value, value)

        for op in self.inside:
            for inner in all_ops(op):
                inner.operands = [*map(copied, inner.operands)]
            self.body.add_op(op)

    def _accumulator(self, total: _Total) -> SSAValue:
        """Narrow floats add up in f32, as they do within one matmul."""
        element = element_of(total.input)
        shape = static_shape(total.input)
        if total.kind is None:
            shape = self._with_microbatches(shape, total.joined_dimension or 0)
            return self.build.filled(0, shape, element)
        if is_float(element) and bit_width(element) < bit_width(f32):
            element = f32
        return self.build.filled(neutral_element(total.kind, element), shape, element)

    def _accumulated(self, total: _Total, initial: SSAValue) -> SSAValue:
        build = self.build
        build.location = total.location
        so_far = self.body.insert_arg(initial.type, len(self.body.args))
        if total.kind is None:
            return build.with_row(so_far, self.counter, total.input, total.joined_dimension or 0)
        return build.combined(total.kind, so_far, build.as_float(total.input, element_of(so_far)))

    def _finished(self, total: _Total, result: SSAValue) -> SSAValue:
        if total.kind is None:
            return self.build.reshape(result, static_shape(total.result))
        return self.build.as_float(result, element_of(total.result))


def _declare_time(function: FuncOp, count: int) -> MeshOp:
    module = function.parent_op()
    assert isinstance(module, ModuleOp)
    time = MeshOp(unused_name("microbatches", symbol_names(module)), Mesh([count]))
    Rewriter.insert_op(time, InsertPoint.before(function))
    return time


class Batch(NamedTuple):
    size: int
    """Each count of microbatches must divide it."""
    arguments: frozenset[int]
    """The positions of those that have it."""


def find_batch(function: FuncOp) -> Batch:
    """It may change the function's module."""
    with annotations_aside(function):
        places = batch_of(problem_in_time(function, _declare_time(function, 2)))
    return Batch(size_of(places), frozenset(function.args.index(own.ssa) for own, _ in places))


def cut_into_microbatches(function: FuncOp, count: int) -> FuncOp:
    """Returns the function that takes its place. After `NoCut` the module is of no use."""
    module = function.parent_op()
    assert isinstance(module, ModuleOp)
    is_stablehlo = is_in_stablehlo(function)
    time = _declare_time(function, count)
    with annotations_aside(function):
        solution = split_in_time(problem_in_time(function, time))
        write_reshards(module, [solution], {})
        write_entry(function, Entry(solution.problem.meshes, ()))
        localize(module, PartitionPass())
        function = find_function(module, function.sym_name.data)
        del function.attributes[INTERFACE]
        _inline_mesh_ops(function)
        _LoopWriter(function, count, is_stablehlo).write()
    Rewriter.erase_op(time)
    return function
