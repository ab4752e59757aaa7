"""The arrays that a run starts from: the caller's, once checked, or seeded random ones."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike
from xdsl.dialects.builtin import IndexType
from xdsl.ir import Attribute

from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.definitions import compatible
from mesh_dialect.dialects.dense import to_array
from mesh_dialect.dialects.elements import dtype_of, integer_range, real_part
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.domains import Domain, argument_domains
from mesh_dialect.runtime.dynamic_sizes import argument_shapes
from mesh_dialect.runtime.guards import check_size
from mesh_dialect.runtime.numbers import (
    generator,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    widened,
)
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.sharding.mesh import Shape, format_shape

_SMALL = 8
"""The largest magnitude of a random integer whose uses do not bound it."""


def prepared_inputs(
    program: Program,
    inputs: Sequence[ArrayLike] | None,
    seed: int = 0,
    original: Program | None = None,
) -> list[np.ndarray]:
    """Arrays of the arguments' types. Random ones suit `original`, if there is one."""
    if seed < 0:
        raise ValueError(f"the seed must not be negative, got {seed}")
    required = len(program.arguments) - len(program.defaults)
    if inputs is None:
        inputs = random_inputs(original or program, seed, program.mesh.size)[:required]
    if len(inputs) == required:
        with errors_at(program.function):
            inputs = [*inputs, *map(to_array, program.defaults)]
    if len(inputs) != len(program.arguments):
        raise MeshError(
            f"@{program.name} takes {len(program.arguments)} arguments, got {len(inputs)}",
            program.function,
        )
    arrays = []
    for number, (given, argument) in enumerate(zip(inputs, program.arguments, strict=True)):
        with errors_at(program.function, f"arg{number} of @{program.name}: "):
            shape = program.argument_shape(number)
            arrays.append(_converted(np.asarray(given), shape, element_of(argument)))
    return arrays


def _generality(dtype: np.dtype) -> int:
    """Integers convert to floats, and those to complex numbers. Nothing else converts."""
    is_real = is_float(dtype) and dtype.type is not np.void
    return [dtype.kind == "b" or is_integer(dtype), is_real, is_complex(dtype), True].index(True)


def _converted(array: np.ndarray, shape: Shape, element: Attribute) -> np.ndarray:
    dtype = dtype_of(element)
    if not compatible(array.shape, shape):
        raise ValueError(
            f"expected the shape [{format_shape(shape)}], got [{format_shape(array.shape)}]"
        )
    if array.dtype == dtype:
        return array
    # A .npz file keeps only the size of a type that NumPy lacks. Of two bytes, that is bf16.
    if array.dtype == np.dtype("V2"):
        array = array.view(ml_dtypes.bfloat16)
    elif array.dtype == np.dtype("V1") and dtype.itemsize == 1 and dtype.isbuiltin == 2:
        array = array.view(dtype)
    if _generality(array.dtype) > _generality(dtype):
        raise ValueError(f"expected elements of {element}, got {array.dtype}")
    array = widened(array)
    if not is_inexact(dtype) and array.size:
        low, high = integer_range(element)
        for extreme in (int(array.min()), int(array.max())):
            if not low <= extreme <= high:
                raise ValueError(f"the value {extreme} does not fit into {element}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if is_inexact(dtype):
            for part in (np.real, np.imag) if is_complex(array.dtype) else (np.real,):
                _check_range(part(array), part(widened(converted)), element)
    return converted


def _check_range(given: np.ndarray, rounded: np.ndarray, element: Attribute) -> None:
    """Too large a float becomes inf or NaN, or in a type that has neither, its largest number."""
    info = ml_dtypes.finfo(dtype_of(real_part(element)))
    is_lost = (np.isinf(given) != np.isinf(rounded)) | (np.isnan(given) != np.isnan(rounded))
    if info.bits < 8:
        is_lost |= np.abs(given.astype(float)) > float(info.max) * (1 + float(info.eps) / 2)
    if is_lost.any():
        raise ValueError(f"the value {given[is_lost].flat[0]} does not fit into {element}")


def random_inputs(program: Program, seed: int = 0, devices: int = 1) -> list[np.ndarray]:
    """Inputs that suit their uses. `devices` divides the sizes chosen for `?`."""
    shapes = argument_shapes(program, devices)
    smallest = min((size for shape in shapes for size in shape), default=1)
    domains = argument_domains(program, max(smallest, 1))
    arrays = []
    for number, (argument, shape) in enumerate(zip(program.arguments, shapes, strict=True)):
        element = element_of(argument)
        with errors_at(program.function, f"arg{number} of @{program.name}: "):
            check_size(shape, dtype_of(element))
        rng = generator("inputs", seed, number)
        draw = _random_floats if is_inexact(dtype_of(element)) else _random_integers
        arrays.append(np.asarray(draw(rng, shape, element, domains[number])))
    return arrays


def _random_floats(
    rng: np.random.Generator, shape: Sequence[int], element: Attribute, domain: Domain | None
) -> np.ndarray:
    dtype = dtype_of(element)
    if is_complex(dtype):
        real, imaginary = (_random_floats(rng, shape, real_part(element), domain) for _ in range(2))
        return np.asarray(real + 1j * imaginary, dtype)
    values = np.asarray(rng.random(shape, np.float64 if dtype == np.float64 else np.float32))
    if domain is not None:
        return (values + 0.5).astype(dtype, copy=False)
    # Large matrices are scaled as weights are, so that a product of several stays near 1.
    fan_in = max(min(shape[-2:]), 4) if len(shape) > 1 else 4
    return ((values - 0.5) * (4 / math.sqrt(fan_in))).astype(dtype, copy=False)


def _random_integers(
    rng: np.random.Generator, shape: Sequence[int], element: Attribute, domain: Domain | None
) -> np.ndarray:
    least, greatest = integer_range(element)
    low, high = domain or (0 if isinstance(element, IndexType) else -_SMALL, _SMALL)
    high = low + _SMALL if high is None else high
    low, high = (min(max(bound, least), greatest) for bound in (low, high))
    dtype = dtype_of(element)
    drawn = rng.integers(low, high, shape, widened(np.empty(0, dtype)).dtype, endpoint=True)
    return drawn.astype(dtype, copy=False)
