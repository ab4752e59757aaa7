"""How often a loop runs, where constants decide it."""

import operator
from collections.abc import Callable

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from mesh_dialect.cost.listing import LIKELY_TRIPS, UNKNOWN_TRIPS
from mesh_dialect.descriptions.control import Loop, is_loop, loop_of
from mesh_dialect.descriptions.movement import Broadcast, Reshape
from mesh_dialect.descriptions.registry import applies, describe, operands_of, scalar_function
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.elements import integer_range, is_boolean, is_float
from mesh_dialect.dialects.properties import constant_number, integer
from mesh_dialect.ir.queries import MeshShapeOp
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.sharding.tiles import ceil_div

_MAX_STEPS = 8
"""How far back a bound's definition is followed."""
_COPIES = ("sdy.sharding_constraint", "tensor.cast", "tensor.extract", "tensor.from_elements")
"""Those without a description."""
_ARITHMETIC: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("cast", "convert", "identity"), int),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}


def _source(value: SSAValue) -> SSAValue:
    """`value`, before the ops that only pass a single number on."""
    while isinstance(value := unannotated(value), OpResult):
        op = value.op
        is_single = all(size == 1 for v in (value, *op.operands) for size in shape_of(v))
        if not is_single or not (
            op.name in _COPIES or isinstance(describe(op), Broadcast | Reshape)
        ):
            break
        value = op.operands[0]
    return value


def _fits(number: int, value: SSAValue) -> bool:
    low, high = integer_range(element_of(value))
    return low <= number <= high and not is_boolean(element_of(value))


def _carry(loop: Operation, value: SSAValue) -> int | None:
    """Which of the loop's carried values `value` is, as the current trip began."""
    value = _source(value)
    if not isinstance(value, BlockArgument) or value.block.parent_op() is not loop:
        return None
    form = loop_of(loop) or Loop()
    if form.is_counted:
        return value.index - 1 if value.index else None
    if form.forwards and value.block.parent is loop.regions[1]:
        forwarded = _source(terminator_of(loop.regions[0]).operands[1 + value.index])
        is_argument = isinstance(forwarded, BlockArgument)
        return forwarded.index if is_argument and forwarded.block.parent_op() is loop else None
    return value.index


def unchanged_carry(value: SSAValue) -> SSAValue | None:
    """The loop's operand, if `value` is a block argument that every trip hands on as it is."""
    loop = value.block.parent_op() if isinstance(value, BlockArgument) else None
    if loop is None or not is_loop(loop) or (index := _carry(loop, value)) is None:
        return None
    yielded = terminator_of(loop.regions[-1]).operands
    if _carry(loop, yielded[index]) != index:
        return None
    return loop.operands[index - len(yielded)]


def _number(value: SSAValue, steps: int = _MAX_STEPS) -> int | None:
    """The integer that `value` always holds."""
    value = _source(value)
    if not steps or any(size != 1 for size in shape_of(value)):
        return None
    if not isinstance(value, OpResult):
        initial = unchanged_carry(value)
        return None if initial is None else _number(initial, steps - 1)
    op = value.op
    if isinstance(op, MeshShapeOp):
        return op.find_mesh().shape[op.asked_axes[value.index]]
    if (constant := constant_number(value)) is not None:
        return constant if type(constant) is int else None
    if (scalar := scalar_function(op)) is None or scalar.function.name not in _ARITHMETIC:
        return None
    numbers = [
        n for n in (_number(v, steps - 1) for v in op.operands[: scalar.arity]) if n is not None
    ]
    if len(numbers) < scalar.arity or not _is_integer(value):
        return None
    if scalar.signedness == "unsigned" and min(numbers) < 0:
        return None
    number = _ARITHMETIC[scalar.function.name](*numbers)
    return number if _fits(number, value) else None


def _is_integer(value: SSAValue) -> bool:
    return element_of(value).name in ("index", "integer_type")


def _step(loop: Operation, index: int) -> int | None:
    """What each trip adds to the carried value `index`."""
    following = _source(terminator_of(loop.regions[-1]).operands[index])
    if not (operands := operands_of(following, "add", "subtract")):
        return None
    (left, right) = operands
    adds = applies(following.owner, "add")
    if adds and _carry(loop, right) == index:
        left, right = right, left
    amount = _number(right)
    if amount is None or _carry(loop, left) != index:
        return None
    return amount if adds else -amount


def progression(loop: Operation, index: int) -> tuple[int, int] | None:
    """The start and the step of the carried value `index`, if it is a counter."""
    carried = len(terminator_of(loop.regions[-1]).operands)
    start = _number(loop.operands[index - carried])
    step = _step(loop, index)
    return None if start is None or step is None else (start, step)


def _count(start: int, direction: str, bound: int, step: int) -> int | None:
    """Trips of `while counter <direction> bound: counter += step`. None if it never ends."""
    if direction in ("GT", "GE"):
        return _count(-start, _MIRRORED[direction], -bound, -step)
    if direction == "EQ":
        return 0 if start != bound else 1 if step else None
    distance = bound - start + (direction == "LE")
    if direction == "NE" and distance:
        return distance // step if distance * step > 0 and distance % step == 0 else None
    if distance <= 0:
        return 0
    return ceil_div(distance, step) if step > 0 else None


def _while_trips(loop: Operation) -> int | None:
    condition = _source(terminator_of(loop.regions[0]).operands[0])
    test = scalar_function(condition.owner)
    if test is None or test.function.name != "compare" or is_float(test.source):
        return None
    (direction,) = test.parameters[0]
    (counter, limit) = operands_of(condition)
    if (bound := _number(limit)) is None:
        counter, bound, direction = limit, _number(counter), _MIRRORED[direction]
    if bound is None or (index := _carry(loop, counter)) is None:
        return None
    start = _number(loop.operands[index])
    step = _step(loop, index)
    if start is None or step is None or (trips := _count(start, direction, bound, step)) is None:
        return None
    last = start + trips * step
    wraps = not _fits(last, counter) or (
        test.signedness == "unsigned" and min(start, bound, last) < 0
    )
    return None if wraps else trips


def trip_count(loop: Operation) -> int | None:
    """How often the body of a loop runs. None if that is not known before the run."""
    if (form := loop_of(loop)) is None:
        return None
    if not form.is_counted:
        return _while_trips(loop)
    start, bound, step = map(_number, loop.operands[:3])
    if start is None or bound is None or step is None:
        return None
    return _count(start, "LT", bound, step)


def guessed_trips(loop: Operation) -> int:
    """What estimates take for a trip count that is not known."""
    return integer(loop, LIKELY_TRIPS, UNKNOWN_TRIPS)


def region_runs(op: Operation) -> list[int]:
    """How often each region of control flow runs, with a guess for an unknown trip count."""
    if not is_loop(op):
        return [1] * len(op.regions)
    trips = trip_count(op)
    if trips is None:
        trips = guessed_trips(op)
    # A while loop tests its condition once more than it runs its body.
    return [trips + 1, trips][-len(op.regions) :]
