"""Runs the program of one device, as a generator that stops at every op on a mesh.

The driver answers each stop: the simulator from its other devices, a back end over the network.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import SymbolRefAttr, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue

from mesh_dialect.descriptions.control import LOOPS
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.definitions import compatible
from mesh_dialect.dialects.properties import ints, name_of
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.symbols import lookup_function
from mesh_dialect.ir.types import shape_of
from mesh_dialect.limits import MAX_CALL_DEPTH
from mesh_dialect.runtime.kernels.registry import bound_kernel
from mesh_dialect.runtime.kernels.session import Values, once_per_session, session
from mesh_dialect.runtime.numbers import Arrays, converter_to
from mesh_dialect.sharding.mesh import Shape, format_shape

Environment = dict[SSAValue, np.ndarray]
Execution = Generator[tuple[OnMeshOp, Arrays], Arrays, Arrays]
"""Yields a mesh op with its operands, is sent its results, and returns the final results."""


def function_named_by(op: Operation, key: str) -> FuncOp:
    reference = op.get_attr_or_prop(key)
    assert isinstance(reference, SymbolRefAttr)
    if (function := lookup_function(op, reference.string_value())) is None:
        raise MeshError(f"unknown function {reference}", op)
    return function


def body_of(function: FuncOp) -> Block:
    if len(function.body.blocks) != 1:
        cause = "it has several blocks" if function.body.blocks else "it is only declared"
        raise MeshError(f"cannot run @{function.sym_name.data}: {cause}", function)
    return function.body.block


class _Step(NamedTuple):
    op: Operation
    operands: tuple[SSAValue, ...]
    results: tuple[tuple[SSAValue, Shape | None], ...]
    kernel: Callable[[Arrays], Arrays] | None
    dead: list[SSAValue]
    """The values of this block that are not needed after the step."""


@once_per_session
def _steps_of(block: Block) -> list[_Step]:
    *ops, terminator = block.ops
    needed = set(terminator.operands)
    steps = []
    for op in reversed(ops):
        touched = {value for inner in op.walk() for value in inner.operands}.union(op.results)
        own = (v for v in touched - needed if v.owner is block or v.owner.parent is block)
        is_plain = name_of(op) not in _CONTROL_FLOW and not isinstance(op, OnMeshOp)
        results = tuple(
            (value, shape_of(value) if isinstance(value.type, TensorType) else None)
            for value in op.results
        )
        kernel = bound_kernel(op) if is_plain else None
        steps.append(_Step(op, tuple(op.operands), results, kernel, list(own)))
        needed |= touched
    return steps[::-1]


class Interpreter:
    """Must be driven inside a `session`."""

    def __init__(
        self,
        on_op: Callable[[], None] | None = None,
        before_op: Callable[[Operation, Environment], None] | None = None,
    ) -> None:
        """`before_op` may replace values, such as the stand-in for a result that was under way."""
        self._before_op = before_op
        self.largest_buffer = 0
        self._on_op = on_op
        self._depth = 0
        with session() as current:
            self._session = current

    def run_function(self, function: FuncOp, arguments: Arrays) -> Execution:
        self.largest_buffer = max([self.largest_buffer, *(array.nbytes for array in arguments)])
        return self._run_block(body_of(function), arguments, {})

    def _run_block(self, block: Block, arguments: Arrays, values: Environment) -> Execution:
        values.update(zip(block.args, arguments, strict=True))
        for op, operand_values, result_values, kernel, dead in _steps_of(block):
            if self._before_op:
                self._before_op(op, values)
            operands = [values[value] for value in operand_values]
            if kernel is not None:
                self._session.scope = values
                results = kernel(operands)
            elif isinstance(op, OnMeshOp):
                results = yield op, operands
            else:
                results = yield from _CONTROL_FLOW[name_of(op)](self, op, operands, values)
            for (value, shape), array in zip(result_values, results, strict=True):
                if shape not in (None, array.shape) and not compatible(array.shape, shape or ()):
                    raise MeshError(
                        f"{name_of(op)} gives a tensor of shape [{format_shape(array.shape)}], "
                        f"but its type is {value.type}",
                        op,
                    )
                if array.nbytes > self.largest_buffer:
                    self.largest_buffer = array.nbytes
                values[value] = array
            for value in dead:
                del values[value]
            if self._on_op:
                self._on_op()
        assert block.last_op is not None
        if self._before_op:
            self._before_op(block.last_op, values)
        return [values[value] for value in block.last_op.operands]

    def _run_region(self, region: Region, arguments: Arrays, values: Environment) -> Execution:
        if not region.blocks:
            return []
        if len(region.blocks) > 1:
            raise MeshError("cannot run a region of several blocks", region.parent)
        return (yield from self._run_block(region.block, arguments, values))

    def _call(self, op: Operation, operands: Arrays, values: Environment) -> Execution:
        if self._depth >= MAX_CALL_DEPTH:
            raise MeshError(f"calls nest deeper than the limit of {MAX_CALL_DEPTH}", op)
        self._depth += 1
        results = yield from self.run_function(function_named_by(op, "callee"), operands)
        self._depth -= 1
        return results

    def _for(self, op: Operation, operands: Arrays, values: Environment) -> Execution:
        start, stop, step = map(int, operands[:3])
        if step <= 0:
            raise MeshError(f"the step of scf.for must be positive, got {step}", op)
        body, carried = op.regions[0].block, operands[3:]
        as_counter = converter_to(body.args[0].type)
        for count in range(start, stop, step):
            carried = yield from self._run_block(body, [as_counter(count), *carried], values)
        return carried

    def _while(self, op: Operation, carried: Arrays, values: Environment) -> Execution:
        before, after = op.regions
        while True:
            goes_on, *passed = yield from self._run_region(before, carried, values)
            if LOOPS[op.name].forwards:
                carried = passed
            if not goes_on:
                return carried
            carried = yield from self._run_region(after, carried, values)

    def _branch(self, op: Operation, operands: Arrays, values: Environment) -> Execution:
        index = int(operands[0]) if operands else 0
        if op.name.endswith(".if"):
            index = 0 if index else 1
        elif op.name == "scf.index_switch":  # Its default comes first.
            cases = ints(op, "cases")
            index = 1 + cases.index(index) if index in cases else 0
        region = op.regions[index if 0 <= index < len(op.regions) else -1]
        return self._run_region(region, (), values)


_CONTROL_FLOW = {
    "func.call": Interpreter._call,
    **{name: Interpreter._for if LOOPS[name].is_counted else Interpreter._while for name in LOOPS},
    **dict.fromkeys(("scf.execute_region", "scf.if", "scf.index_switch"), Interpreter._branch),
    **dict.fromkeys(("stablehlo.case", "stablehlo.if"), Interpreter._branch),
}


def run_alone(execution: Execution, where: str) -> Arrays:
    """Runs to the end inside a kernel, from where no other device can be reached."""
    try:
        stop, _ = next(execution)
    except StopIteration as finished:
        return finished.value
    raise MeshError(f"{stop.name} cannot run inside {where}", stop)


def run_op_alone(op: Operation, values: Values) -> Arrays:
    """Runs a control-flow op of a scalar body."""
    with session() as current:
        outer, operands = current.scope, [values[value] for value in op.operands]
        try:
            execution = _CONTROL_FLOW[name_of(op)](Interpreter(), op, operands, dict(values))
            return run_alone(execution, "a scalar body")
        finally:
            current.scope = outer
