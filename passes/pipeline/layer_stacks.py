"""Finding the tensors that have a row for each layer: weights, gradients, saved activations."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from xdsl.dialects import tensor
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from mesh_dialect.analysis.reaching import reached
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.descriptions.control import LOOPS, links_of, loop_of
from mesh_dialect.descriptions.movement import Reshape, Slice, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.dialects.shortcuts import all_ops, ops_of
from mesh_dialect.ir.manual import MANUAL
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import is_dynamic, is_tensor, shape_of
from mesh_dialect.passes.pipeline.pieces import rule_for_any_size
from mesh_dialect.passes.recipe.rows import Numbers, counted_values, is_scan, row_index
from mesh_dialect.passes.support.carries import (
    carried_arguments,
    initial_values,
    without_unchanged_carries,
)
from mesh_dialect.passes.support.inlining import inline_calls, may_inline


def has_rows(value: SSAValue, layers: int) -> bool:
    return is_tensor(value) and shape_of(value)[:1] == (layers,) and not is_dynamic([value])


def expose_stacks(function: FuncOp, layers: int) -> None:
    """Inlines the calls that stacks pass through, and lets loops read them from outside."""

    def touches(op: Operation) -> bool:
        return any(has_rows(value, layers) for value in (*op.operands, *op.results))

    while calls := [op for op in all_ops(function) if may_inline(op) and touches(op)]:
        inline_calls(calls)
    for op in reversed(all_ops(function)):
        form = loop_of(op)
        if form and not form.forwards and touches(op):
            without_unchanged_carries(op)


def ports_with_rows(op: Operation) -> list[int] | None:
    """The operands of which each row of the result takes that row. None if it takes others."""
    if len(op.results) != 1 or not shape_of(op.results[0]) or MANUAL in op.attributes:
        return None
    if isinstance(op, tensor.EmptyOp) or constant_number(op.results[0]) is not None:
        return []
    if isinstance(describe(op), Reshape):
        return [0] if shape_of(op.operands[0])[:1] == shape_of(op.results[0])[:1] else None
    rule = rule_for_any_size(op)
    if rule is None or not rule.results[0][0]:
        return None
    factor = rule.results[0][0]
    if any(factor in dimensions[1:] for dimensions in rule.operands):
        return None
    return [port for port, dimensions in enumerate(rule.operands) if factor in dimensions]


def has_equal_rows(value: SSAValue, depth: int = 4) -> bool:
    """Such as a broadcast. It can be made with any number of them, so it ties nothing together."""
    if not isinstance(value, OpResult) or (ports := ports_with_rows(value.op)) is None:
        return False
    return depth > 0 and all(has_equal_rows(value.op.operands[p], depth - 1) for p in ports)


class Access(NamedTuple):
    """The operands of an op that reads or writes a row."""

    stack: int
    written: int | None


class Scan(NamedTuple):
    """A loop in which each trip takes the next row of some stacks."""

    is_reversed: bool
    accesses: dict[Operation, Access]
    carries: list[int]
    """Those that are such stacks. The others are read from outside."""


def _accesses(
    loop: Operation, rows: Numbers, counted: dict[SSAValue, Numbers]
) -> dict[Operation, Access]:
    found = {}
    for op in ops_of(loop.regions[-1].block):
        description = describe(op)
        if isinstance(description, Slice):
            access = Access(0, None)
            row = op.results[0]
        elif isinstance(description, Update):
            access = Access(description.into, description.piece)
            row = op.operands[description.piece]
        else:
            continue
        stack = op.operands[access.stack]
        if description.ranges and has_rows(stack, len(rows)):
            index = row_index(op, description.ranges, stack, row)
            if index is not None and counted.get(index) == rows:
                found[op] = access
    return found


def _versions(loop: Operation, number: int, accesses: dict[Operation, Access]) -> list[SSAValue]:
    """Of a carry, as a trip writes its row. Nothing if the loop does anything else with it."""
    end = terminator_of(loop.regions[-1])
    versions = [end.operands[number]]
    while isinstance(op := versions[-1].owner, Operation) and op in accesses:
        versions.append(op.operands[accesses[op].stack])
    is_tested = any(region.block.args[number].first_use for region in loop.regions[:-1])
    if versions[-1] is not carried_arguments(loop)[number] or is_tested:
        return []

    def is_by_rows(user: Operation, port: int) -> bool:
        if user not in accesses:
            return user is end and port == number
        is_read = accesses[user].written is None
        return port == accesses[user].stack and (is_read or user.results[0] in versions)

    uses = (use for value in versions for use in value.uses)
    return versions if all(is_by_rows(use.operation, use.index) for use in uses) else []


def _scan_of(loop: Operation, layers: int) -> Scan | None:
    if not is_scan(loop) or trip_count(loop) != layers:
        return None
    counted = counted_values(loop)
    if LOOPS[loop.name].is_counted and loop.regions[0].block.args[0] not in counted:
        return None
    upwards = tuple(range(layers))
    forward, backward = (_accesses(loop, rows, counted) for rows in (upwards, upwards[::-1]))
    accesses = max(forward, backward, key=len)
    versions = {n: _versions(loop, n, accesses) for n in range(len(loop.results))}
    carried = {value for own in versions.values() for value in own}

    def is_usable(op: Operation, access: Access) -> bool:
        stack = op.operands[access.stack]
        return stack in carried or (access.written is None and not loop.is_ancestor(stack.owner))

    usable = {op: access for op, access in accesses.items() if is_usable(op, access)}
    carries = [number for number, own in versions.items() if own]
    return Scan(accesses is backward, usable, carries) if usable else None


def stacks_read_by(loop: Operation, scan: Scan) -> list[SSAValue]:
    """From outside."""
    stacks = dict.fromkeys(op.operands[own.stack] for op, own in scan.accesses.items())
    return [stack for stack in stacks if not loop.is_ancestor(stack.owner)]


def stacks_of(loop: Operation, scan: Scan) -> list[SSAValue]:
    """As they are outside of the loop."""
    stacks = stacks_read_by(loop, scan)
    for number in scan.carries:
        stacks += initial_values(loop)[number], loop.results[number]
    return stacks


class LayerStacks:
    """Which tensors of a function share their rows. Call `expose_stacks` first."""

    def __init__(self, function: FuncOp, layers: int, meshes: Collection[str] = ()) -> None:
        """An annotation on one of `meshes` holds for each run of rows, on that run's own mesh."""
        self.layers = layers
        self.scans: dict[Operation, Scan] = {}
        self._meshes = meshes
        self._neighbours: dict[SSAValue, list[SSAValue]] = defaultdict(list)
        for op in all_ops(function):
            for group in self._groups(op):
                tied = [v for v in group if has_rows(v, layers) and not has_equal_rows(v)]
                for value in tied:
                    self._neighbours[value].append(tied[0])
                    self._neighbours[tied[0]].append(value)

    def _groups(self, op: Operation) -> Iterator[Iterable[SSAValue]]:
        if scan := _scan_of(op, self.layers):
            self.scans[op] = scan
            yield stacks_of(op, scan)
        if not any(has_rows(result, self.layers) for result in op.results):
            return
        form = loop_of(op)
        if isinstance(op, ShardOp):
            yield (op.src, op.result) if op.placement.mesh in self._meshes else ()
        elif (links := links_of(op)) is not None:
            for uses, targets in () if form and form.forwards else links:
                is_tested = form and not form.is_counted and targets[0].first_use
                if not is_tested:
                    yield (*(user.operands[i] for user, i in uses), *targets)
        elif ports := ports_with_rows(op):
            yield (*(op.operands[port] for port in ports), op.results[0])

    def tied_to(self, stacks: Iterable[SSAValue]) -> set[SSAValue]:
        return set(reached(stacks, self._neighbours.__getitem__))
