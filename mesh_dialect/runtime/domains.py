"""Guesses which values each argument may take, from what the program does with it.

An index must lie in its table, and a divisor or a radicand be positive. Such a demand travels
back towards the arguments. It is a heuristic: a wrong guess makes a run fail, or compare less.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Operation, OpResult, SSAValue

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.dialects.elements import is_float
from mesh_dialect.dialects.properties import constant_of, ints, name_of
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.runtime.program import Program


class Domain(NamedTuple):
    """The least and the greatest integer. For floats, any domain means positive."""

    low: int
    high: int | None


_POSITIVE, _NOT_NEGATIVE = Domain(1, None), Domain(0, None)
_MAX_NARROWINGS = 8
"""A counter in a loop would narrow its own domain again and again."""


def _names(text: str) -> frozenset[str]:
    """Op names without their dialect."""
    return frozenset(text.split())


_ROOTS_AND_LOGS = _names("sqrt rsqrt log log2 log10 log1p log_plus_one reciprocal")
_POWERS = _names("pow power powf ipowi")
_DIVISIONS = _names(
    "div divf divide divsi divui div_unsigned ceildivsi ceildivui floordivsi int_div intdiv "
    "remf remsi remui remainder"
)
_SHIFTS = _names(
    "shli shrsi shrui shift_left shift_right_logical shift_right_arithmetic logical_left_shift "
    "logical_right_shift arithmetic_right_shift"
)
_ADDITIONS, _PRODUCTS = _names("add addi addf"), _names("mul muli mulf multiply")
_MOVES_OF_FIRST = _names(
    "shard sharding_constraint reshape expand_shape collapse_shape transpose broadcast reverse "
    "broadcast_in_dim tile slice dynamic_slice extract_slice extract gather splat fill copy "
    "identity cast convert index_cast index_castui extsi extui trunci extf truncf sitofp uitofp "
    "pad reduce reduce_sum reduce_max reduce_min sqrt all_gather all_slice all_to_all all_reduce "
    "reduce_scatter collective_permute div divf divide"
)
_MOVES_OF_ALL = _names(
    "concat concatenate from_elements select max min maximum minimum maximumf minimumf maxsi minsi"
)


def _short_name(op: Operation) -> str:
    return name_of(op).partition(".")[2]


def _greatest_constant(value: SSAValue) -> float | None:
    while isinstance(value, OpResult) and _short_name(value.op) in ("broadcast_in_dim", "reshape"):
        value = value.op.operands[0]
    array = constant_of(value)
    return None if array is None or not array.size else float(array.max())


def _index_bounds(op: Operation, unknown_size: int) -> Iterator[tuple[SSAValue, int]]:
    """The operands that are indices, each with the greatest value that it may have."""

    def sizes(number: int) -> list[int]:
        return [unknown_size if size is None else size for size in shape_of(op.operands[number])]

    def starts(shape: Sequence[int], window: Sequence[int]) -> list[int]:
        return [size - max(length, 1) for size, length in zip(shape, window, strict=True)]

    match name_of(op):
        case "tensor.extract" | "tensor.insert" as name:
            first = int(name == "tensor.insert")
            yield from zip(op.operands[first + 1 :], (n - 1 for n in sizes(first)), strict=False)
        case "tensor.extract_slice" | "tensor.insert_slice" as name:
            first = int(name == "tensor.insert_slice")
            room = zip(
                ints(op, "static_offsets"),
                starts(sizes(first), ints(op, "static_sizes")),
                strict=True,
            )
            bounds = (bound for offset, bound in room if offset == DYNAMIC_INDEX)
            yield from zip(op.operands[first + 1 :], bounds, strict=False)
        case "tosa.gather" | "tosa.scatter":
            yield op.operands[1], sizes(0)[1] - 1
        case "stablehlo.dynamic_slice":
            yield from zip(op.operands[1:], starts(sizes(0), ints(op, "slice_sizes")), strict=True)
        case "stablehlo.dynamic_update_slice":
            yield from zip(op.operands[2:], starts(sizes(0), sizes(1)), strict=True)
        case "stablehlo.gather":
            numbers = getattr(op.get_attr_or_prop("dimension_numbers"), "data", None)
            room = starts(sizes(0), ints(op, "slice_sizes"))
            if indexed := getattr(numbers, "start_index_map", ()):
                yield op.operands[1], min(room[d] for d in indexed)


def _demands(
    program: Program, op: Operation, unknown_size: int
) -> Iterator[tuple[SSAValue, Domain]]:
    name = _short_name(op)
    if name in _ROOTS_AND_LOGS and op.operands:
        yield op.operands[0], _POSITIVE
    elif name in _DIVISIONS and len(op.operands) > 1:
        yield op.operands[1], _POSITIVE
    elif name in _SHIFTS and len(op.operands) > 1:
        yield op.operands[1], Domain(0, 7)
    elif name in _POWERS and len(op.operands) > 1:
        exponent = _greatest_constant(op.operands[1])
        if exponent is None or not exponent.is_integer():
            yield op.operands[0], _POSITIVE
        yield op.operands[1], _NOT_NEGATIVE
    elif op.name == "scf.for":
        yield op.operands[2], _POSITIVE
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
    if isinstance(value, OpResult) and _short_name(value.op) in _PRODUCTS:
        return {value, *value.op.operands[:2]}
    return {value}


def _passed_to_operands(op: Operation, domain: Domain) -> Iterator[tuple[SSAValue, Domain]]:
    name = _short_name(op)
    if name in _MOVES_OF_FIRST and op.operands:
        yield op.operands[0], domain
    elif name in _MOVES_OF_ALL:
        yield from ((operand, domain) for operand in op.operands[name == "select" :])
    elif name in _ADDITIONS | _PRODUCTS and len(op.operands) > 1:
        left, right = op.operands[:2]
        # A square is positive whatever its root.
        if name in _PRODUCTS and not _factors(left).isdisjoint(_factors(right)):
            return
        for operand, other in ((left, right), (right, left)):
            low, high = domain
            constant = (
                None if high is None or is_float(element_of(other)) else _greatest_constant(other)
            )
            if constant and high is not None:
                step = int(constant)
                if name in _ADDITIONS:
                    low, high = max(low, low - step), high - step
                elif step > 0:
                    high //= step
            yield operand, Domain(low, high)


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
