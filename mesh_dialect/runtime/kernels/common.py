"""What the kernels of several dialects share."""

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.dialects.dense import to_array
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.runtime.guards import check_size
from mesh_dialect.runtime.kernels.session import once_per_session


def result_dtype(op: Operation, index: int = 0) -> np.dtype:
    return dtype_of(element_of(op.results[index]))


def result_shape(op: Operation, index: int = 0) -> tuple[int, ...]:
    shape = shape_of(op.results[index])
    if None in shape:
        raise ValueError("its result must have a static shape")
    sizes = tuple(size or 0 for size in shape)
    check_size(sizes, result_dtype(op, index))
    return sizes


@once_per_session
def constant(op: Operation) -> np.ndarray:
    attribute = constant_attr(op.results[0])
    assert attribute is not None
    return to_array(attribute)


def bitcast(op: Operation, value: np.ndarray) -> np.ndarray:
    return value.view(result_dtype(op))


def padded(
    value: np.ndarray, fill: np.ndarray | float, edges: Sequence[Sequence[int]]
) -> np.ndarray:
    """`edges` has (low, high, interior) for each dimension. A negative edge cuts."""
    shape, sources, targets = [], [], []
    for size, (low, high, interior) in zip(value.shape, edges, strict=True):
        step = interior + 1
        length = max(low + size + max(size - 1, 0) * interior + high, 0)
        first = max(-(low // step), 0)
        count = max(min(size, -((low - length) // step)) - first, 0)
        shape.append(length)
        sources.append(slice(first, first + count))
        targets.append(slice(low + first * step, low + (first + count) * step, step))
    check_size(shape, value.dtype)
    result = np.full(shape, fill, value.dtype)
    result[tuple(targets)] = value[tuple(sources)]
    return result


def grouped(value: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """One dimension for each group of dimensions."""
    sizes = [math.prod(value.shape[d] for d in group) for group in groups]
    return value.transpose([d for group in groups for d in group]).reshape(sizes)
