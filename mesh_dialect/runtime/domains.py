"""Guesses which values each argument may take, from what the program does with it.

An index must lie in its table, and a divisor or a radicand be positive. Such a demand travels
back towards the arguments. It is a heuristic: a wrong guess makes a run fail, or compare less.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.descriptions import movement
from mesh_dialect.descriptions.arithmetic import Reduce
from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.elementwise.scalar_functions import (
    FUNCTIONS,
    POSITIVE,
    Domain,
    ScalarFunction,
)
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.elements import is_inexact
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, structured
from mesh_dialect.dialects.properties import constant_of, name_of
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.runtime.runnable import Program

_MAX_NARROWINGS = 8
"""A counter in a loop would narrow its own domain again and again."""

_RESHAPES = movement.Broadcast | movement.Reshape
_KEEPS_DOMAIN = (
    _RESHAPES | movement.Movement | movement.Transpose | movement.Tile | movement.Gather | Reduce
)
_UNDESCRIBED_MOVES = (
    *("mesh.reshard", "mesh.shard", "mesh.transfer", "sdy.sharding_constraint"),
    *(f"tensor.{name}" for name in ("cast", "extract", "reshape", "splat")),
)


def _applied(op: Operation) -> tuple[ScalarFunction | None, Sequence[SSAValue]]:
    """The function that gives each element of the result, and its operands."""
    if op.name in STRUCTURED_OPS and not op.regions:
        # Named ops share their bodies, so a demand must not travel through one.
        body = structured(op).body
        assert body.last_op is not None
        last = body.last_op.operands[0]
        function, operands = (
            _applied(last.op) if isinstance(last, OpResult) else (FUNCTIONS["identity"], [last])
        )
        return function, [
            op.operands[v.index] if isinstance(v, BlockArgument) else v for v in operands
        ]
    description = describe(op)
    return description.function if isinstance(description, Elementwise) else None, op.operands


def _greatest_constant(value: SSAValue) -> float | None:
    while isinstance(value, OpResult) and isinstance(describe(value.op), _RESHAPES):
        value = value.op.operands[0]
    array = constant_of(value)
    return None if array is None or not array.size else float(array.real.max())


def _index_bounds(op: Operation, unknown_size: int) -> Iterator[tuple[SSAValue, int]]:
    """The operands that are indices, each with the greatest value that it may have."""

    def sizes(number: int) -> list[int]:
        return [unknown_size if size is None else size for size in shape_of(op.operands[number])]

    match moved := describe(op):
        case movement.Slice() | movement.Update():
            whole, piece = (
                (moved.into, moved.piece) if isinstance(moved, movement.Update) else (0, 0)
            )
            for d, (start, size, _) in enumerate(moved.ranges):
                if isinstance(start, FromOperand):
                    size = sizes(piece)[d] if size == -1 else size if isinstance(size, int) else 1
                    yield op.operands[start.operand], sizes(whole)[d] - max(size, 1)
        case movement.Gather(numbers=numbers) if numbers.start_index_map:
            room = (sizes(0)[d] - (moved.sizes[d] or 1) for d in numbers.start_index_map)
            yield op.operands[1], min(room)
        case movement.Scatter(numbers=numbers, drops=False):
            yield op.operands[1], min(sizes(0)[d] - 1 for d in numbers.start_index_map)
        case None if op.name in ("tensor.extract", "tensor.insert"):
            first = int(op.name == "tensor.insert")
            yield from zip(op.operands[first + 1 :], (n - 1 for n in sizes(first)), strict=False)


def _demands(
    program: Program, op: Operation, unknown_size: int
) -> Iterator[tuple[SSAValue, Domain]]:
    function, operands = _applied(op)
    if function:
        demands = [
            (v, domain) for v, domain in zip(operands, function.domains, strict=False) if domain
        ]
        is_power = function.name.endswith("power")
        exponent = _greatest_constant(operands[1]) if is_power else None
        # Any base has a whole power.
        yield from demands[1:] if exponent is not None and exponent.is_integer() else demands
    elif op.name == "scf.for":
        yield op.operands[2], POSITIVE
    elif isinstance(op, CollectiveOp):
        shape = program.meshes[op.mesh_name].static_shape
        for axis, coordinate in zip(op.axes, op.device_coordinates or (), strict=False):
            if isinstance(coordinate, SSAValue):
                yield coordinate, Domain(0, shape[axis] - 1)
    else:
        for index, bound in _index_bounds(op, unknown_size):
            yield index, Domain(0, bound)


def _links_across_regions(ops: Sequence[Operation]) -> dict[SSAValue, list[SSAValue]]:
    """For block arguments and the results of calls and of ops with regions, what they stand for."""
    links: dict[SSAValue, list[SSAValue]] = defaultdict(list)

    def link(values: Sequence[SSAValue], sources: Sequence[SSAValue]) -> None:
        # From the end, which skips a loop's bounds and counter, and a condition.
        for value, source in zip(reversed(values), reversed(sources), strict=False):
            if element_of(value) == element_of(source):
                links[value].append(source)

    for op in ops:
        regions = (callee_of(op) or op).regions
        if op.name == "func.func" or name_of(op) == "stablehlo.reduce":
            continue
        for block in (block for region in regions for block in region.blocks):
            arguments = block.args[1:] if op.name == "scf.for" else block.args
            link(
                arguments, op.operands[: len(arguments)] if op.name == "linalg.map" else op.operands
            )
            if block.last_op is not None:
                link(op.results, block.last_op.operands)
    return links


def _factors(value: SSAValue) -> set[SSAValue]:
    function, operands = _applied(value.op) if isinstance(value, OpResult) else (None, ())
    return {value, *operands[:2]} if function is FUNCTIONS["multiply"] else {value}


def _preimage(name: str, other: SSAValue, domain: Domain) -> Domain:
    """The domain of x, such that "add" or "multiply" of x and `other` lies in `domain`."""
    low, high = domain
    if high is None or is_inexact(element_of(other)):
        return domain
    step = int(_greatest_constant(other) or 0)
    if name == "add":
        return Domain(max(low, low - step), high - step)
    return Domain(low, high // max(step, 1))


def _passed_to_operands(op: Operation, domain: Domain) -> list[tuple[SSAValue, Domain]]:
    function, operands = _applied(op)
    if function is None:
        description = describe(op)
        if isinstance(description, movement.Concat) or op.name == "tensor.from_elements":
            return [(operand, domain) for operand in operands]
        moves = isinstance(op, CollectiveOp) or name_of(op) in _UNDESCRIBED_MOVES
        return [(operands[0], domain)] if moves or isinstance(description, _KEEPS_DOMAIN) else []
    if function.name not in ("add", "multiply"):
        return [(operands[i], domain) for i in function.inherits_domain]
    left, right = operands[:2]
    if function.name == "multiply" and not _factors(left).isdisjoint(_factors(right)):
        return []  # A square is positive whatever its root.
    return [
        (x, _preimage(function.name, other, domain)) for x, other in ((left, right), (right, left))
    ]


def argument_domains(program: Program, unknown_size: int) -> list[Domain | None]:
    """None where nothing is demanded. A dimension that is `?` counts as `unknown_size`."""
    pending = [demand for op in program.ops for demand in _demands(program, op, unknown_size)]
    links = _links_across_regions(program.ops) if pending else {}
    domains: dict[SSAValue, Domain] = {}
    narrowings: Counter[SSAValue] = Counter()
    while pending:
        value, wanted = pending.pop()
        known = domains.get(value, wanted)
        highs = [high for high in (known.high, wanted.high) if high is not None]
        domain = Domain(max(known.low, wanted.low), min(highs, default=None))
        is_empty = domain.high is not None and domain.high < domain.low
        is_settled = narrowings[value] >= _MAX_NARROWINGS and value not in program.arguments
        if is_empty or is_settled or domain == domains.get(value):
            continue
        domains[value] = domain
        narrowings[value] += 1
        if value in links:
            pending.extend((source, domain) for source in links[value])
        elif isinstance(value, OpResult):
            pending.extend(_passed_to_operands(value.op, domain))
    return [domains.get(argument) for argument in program.arguments]
