"""Reductions: as one NumPy call for a known combiner, else by running the body on whole arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation

from mesh_dialect.descriptions.arithmetic import ArgMax, Reduce
from mesh_dialect.descriptions.elementwise.description import (
    Elementwise,
    combining,
    neutral_element,
)
from mesh_dialect.descriptions.elementwise.scalar_functions import ScalarFunction
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.kernels.evaluation import evaluate_block
from mesh_dialect.runtime.kernels.registry import computes
from mesh_dialect.runtime.kernels.session import once_per_session
from mesh_dialect.runtime.numbers import Arrays, is_float, is_inexact, widened
from mesh_dialect.sharding.reduction import Reduction

_EXTREMES = {
    "maximum": np.maximum,
    "maximum_number": np.fmax,
    "minimum": np.minimum,
    "minimum_number": np.fmin,
}


def _ufunc(function: ScalarFunction) -> np.ufunc:
    return getattr(np, function.numpy) if function.numpy else _EXTREMES[function.name]


def _with_ordered_zeros(
    function: ScalarFunction, result: np.ndarray, met: Callable[[Callable[..., Any]], np.ndarray]
) -> np.ndarray:
    """NumPy's extremes give either zero. `met(test)` says which results met one that passes."""
    if function.name not in _EXTREMES or not is_float(result.dtype) or result.all():
        return result
    winner = result.dtype.type(0.0 if function.combiner == Reduction.MAX else -0.0)
    found = met(lambda array: (array == 0) & (np.signbit(array) == np.signbit(winner)))
    return np.where((result == 0) & found, winner, result)


def reduce_by(
    function: ScalarFunction, value: np.ndarray, dimensions: tuple[int, ...], start: Any = None
) -> np.ndarray:
    """The result keeps the dimensions, and is `widened`. An empty value needs a `start`."""
    value = widened(value)
    dtype = value.dtype
    start = None if start is None else np.asarray(start).astype(dtype)[()]
    if is_inexact(dtype) and function.name not in _EXTREMES:
        # NumPy adds in order along all but the last dimension, so f32 would drift.
        dtype = np.promote_types(dtype, np.float64)
    total = _ufunc(function).reduce(value, dimensions, dtype, keepdims=True, initial=start)
    return _with_ordered_zeros(
        function,
        np.asarray(total, value.dtype),
        lambda test: (
            test(value).any(dimensions, keepdims=True) | (start is not None and test(start))
        ),
    )


@once_per_session
def _function_of(body: Block) -> ScalarFunction | None:
    """The combiner, if the body is that one op and reads integers as their type says."""
    first, *rest = body.ops
    if len(rest) != 1 or len(body.args) != 2 or set(first.operands) != set(body.args):
        return None
    applied = describe(first) if tuple(rest[0].operands) == tuple(first.results) else None
    if isinstance(applied, Elementwise) and applied.function.combiner and not applied.signedness:
        return applied.function
    return None


def _promoted(body: Block, arrays: Arrays) -> list[np.ndarray]:
    """A body may be wider than its inputs."""
    pairs = zip(arrays, body.args, strict=False)
    return [array.astype(dtype_of(element_of(argument)), copy=False) for array, argument in pairs]


def _combine(body: Block, firsts: Arrays, seconds: Arrays) -> list[np.ndarray]:
    shape = np.broadcast_shapes(firsts[0].shape, seconds[0].shape)
    return [np.broadcast_to(result, shape) for result in evaluate_block(body, [*firsts, *seconds])]


def _reduce_over(
    body: Block, inputs: Arrays, initials: Arrays, dimensions: tuple[int, ...]
) -> list[np.ndarray]:
    """Each initial value enters once, and first."""
    inputs, initials = _promoted(body, inputs), _promoted(body, initials)
    if function := _function_of(body):
        return [reduce_by(function, inputs[0], dimensions, initials[0]).squeeze(dimensions)]
    shape = inputs[0].shape
    kept = [d for d in range(len(shape)) if d not in dimensions]
    length, rest = math.prod(shape[d] for d in dimensions), [shape[d] for d in kept]
    rows = [array.transpose(*sorted(dimensions), *kept).reshape(length, *rest) for array in inputs]
    if length == 0:
        return [np.broadcast_to(initial, rest) for initial in initials]
    # A tree that joins neighbours, so that the body need only be associative.
    while (length := len(rows[0])) > 1:
        even = length - length % 2
        joined = _combine(body, [r[0:even:2] for r in rows], [r[1:even:2] for r in rows])
        rows = [np.concatenate([j, r[even:]]) for j, r in zip(joined, rows, strict=True)]
    return _combine(body, initials, [row[0, ...] for row in rows])


@computes(Reduce)
def reduce(
    op: Operation,
    reduction: Reduce,
    *operands: np.ndarray,
    cut: Callable[[np.ndarray, Any], np.ndarray] = lambda value, fill: value,
) -> Any:
    """`cut` makes windows of an operand."""
    dimensions, count = reduction.dimensions, len(op.results)
    if isinstance(reduction.combiner, Block):
        views = list(map(cut, operands[:count], operands[count:]))
        return _reduce_over(reduction.combiner, views, operands[count:], dimensions)
    element = element_of(op.operands[0])
    function = combining(reduction.combiner, element, reduction.ignores_nan)
    start = neutral_element(function, element)
    total = reduce_by(function, cut(widened(operands[0]), start), dimensions, start)
    return total if reduction.keeps_dimensions else total.squeeze(dimensions)


@computes(ArgMax)
def _argmax(op: Operation, argmax: ArgMax, value: np.ndarray) -> np.ndarray:
    value = widened(value)
    if argmax.ignores_nan and is_float(value.dtype):
        value = np.where(np.isnan(value), -np.inf, value)
    return value.argmax(argmax.dimension)


def combine_at(
    body: Block, inputs: Arrays, places: np.ndarray, updates: Arrays
) -> list[np.ndarray]:
    """Folds the flat `updates` into copies of `inputs` at the flat `places`, in order."""
    flat = [array.flatten() for array in _promoted(body, inputs)]
    updates = _promoted(body, updates)
    if function := _function_of(body):
        start, update = widened(flat[0]), widened(updates[0])
        _ufunc(function).at(total := start.copy(), places, update)

        def met(test: Callable[..., Any]) -> np.ndarray:
            return test(start) | (np.bincount(places[test(update)], minlength=total.size) > 0)

        flat = [_with_ordered_zeros(function, total, met)]
    elif places.size:
        # Round r applies the r-th update of every place.
        order = np.argsort(places, kind="stable")
        rounds = np.arange(len(order)) - np.searchsorted(places[order], places[order])
        order = order[np.argsort(rounds, kind="stable")]
        for chosen in np.split(order, np.cumsum(np.bincount(rounds))[:-1]):
            at = places[chosen]
            combined = _combine(body, [f[at] for f in flat], [u[chosen] for u in updates])
            for array, values in zip(flat, combined, strict=True):
                array[at] = values
    return [array.reshape(inputs[0].shape) for array in flat]
