"""Applies the body of a reduce or scatter: as one NumPy call if it is a single known op."""

import math

import numpy as np
from xdsl.ir import Block

from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.kernels.evaluation import evaluate_block
from mesh_dialect.runtime.kernels.session import once_per_session
from mesh_dialect.runtime.numbers import Arrays, is_float, widened

_UFUNCS = {
    "stablehlo.add": np.add,
    "stablehlo.and": np.bitwise_and,
    "stablehlo.maximum": np.maximum,
    "stablehlo.minimum": np.minimum,
    "stablehlo.multiply": np.multiply,
    "stablehlo.or": np.bitwise_or,
    "stablehlo.xor": np.bitwise_xor,
}


@once_per_session
def _ufunc_of(body: Block) -> np.ufunc | None:
    first, *rest = body.ops
    if len(rest) != 1 or len(body.args) != 2 or set(first.operands) != set(body.args):
        return None
    return _UFUNCS.get(first.name) if tuple(rest[0].operands) == tuple(first.results) else None


def _promoted(body: Block, arrays: Arrays) -> list[np.ndarray]:
    """A body may be wider than its inputs."""
    pairs = zip(arrays, body.args, strict=False)
    return [array.astype(dtype_of(element_of(argument)), copy=False) for array, argument in pairs]


def _combine(body: Block, firsts: Arrays, seconds: Arrays) -> list[np.ndarray]:
    shape = np.broadcast_shapes(firsts[0].shape, seconds[0].shape)
    return [np.broadcast_to(result, shape) for result in evaluate_block(body, [*firsts, *seconds])]


def _reduce_by_ufunc(
    ufunc: np.ufunc, value: np.ndarray, initial: np.ndarray, dimensions: tuple[int, ...]
) -> np.ndarray:
    if ufunc not in (np.maximum, np.minimum):
        # NumPy adds in order along all but the last dimension, so f32 would drift.
        dtype = np.dtype(np.float64) if is_float(value.dtype) else value.dtype
        total = ufunc.reduce(value, dimensions, dtype, initial=initial.astype(dtype)[()])
        return total.astype(widened(initial).dtype)
    value, initial = widened(value), widened(initial)
    result = ufunc.reduce(value, dimensions, initial=initial[()])
    if not is_float(value.dtype) or result.all():
        return result
    winner = value.dtype.type(0.0 if ufunc is np.maximum else -0.0)  # NumPy picks either zero.

    def is_winner(array: np.ndarray) -> np.ndarray:
        return (array == 0) & (np.signbit(array) == np.signbit(winner))

    found = is_winner(value).any(dimensions) | is_winner(initial)
    return np.where((result == 0) & found, winner, result)


def reduce_over(
    body: Block, inputs: Arrays, initials: Arrays, dimensions: tuple[int, ...]
) -> list[np.ndarray]:
    """Each initial value enters once, and first."""
    inputs, initials = _promoted(body, inputs), _promoted(body, initials)
    if ufunc := _ufunc_of(body):
        return [_reduce_by_ufunc(ufunc, inputs[0], initials[0], dimensions)]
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


def combine_at(
    body: Block, inputs: Arrays, places: np.ndarray, updates: Arrays
) -> list[np.ndarray]:
    """Folds the flat `updates` into copies of `inputs` at the flat `places`, in order."""
    flat = [array.flatten() for array in _promoted(body, inputs)]
    updates = _promoted(body, updates)
    if ufunc := _ufunc_of(body):
        flat = [widened(flat[0])]
        ufunc.at(flat[0], places, widened(updates[0]))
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
