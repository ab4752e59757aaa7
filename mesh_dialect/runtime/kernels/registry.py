"""Kernels by op name.

A kernel gets arrays (rank 0 for scalars) and must not change them. What it returns is converted
to the op's result types. It raises ValueError for operands that the op does not define.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.runtime.kernels.session import once_per_session
from mesh_dialect.runtime.numbers import Function, converter_to

Kernel = Callable[..., Any]
_K = TypeVar("_K", bound=Kernel)

_KERNELS: dict[str, Kernel] = {}
_MODULE_OF_PREFIX = {
    "affine": "affine",
    "arith": "arith",
    "cf": "passthrough",
    "chlo": "stablehlo",
    "linalg": "linalg",
    "math": "math",
    "mesh": "passthrough",
    "sdy": "passthrough",
    "stablehlo": "stablehlo",
    "tensor": "tensor",
    "tosa": "tosa",
}


def _load_kernels_of(name: str) -> None:
    if module := _MODULE_OF_PREFIX.get(name.partition(".")[0]):
        import_module(f"{__package__}.{module}")


def register_kernel(*names: str) -> Callable[[_K], _K]:
    """Makes `kernel(op, *operands)` compute the ops called `names`, in place of any of ours."""

    def register(kernel: _K) -> _K:
        for name in names:
            _load_kernels_of(name)
            _KERNELS[name] = kernel
        return kernel

    return register


def register_functions(functions: Mapping[str, Function], prefix: str = "") -> None:
    """For ops whose operands alone decide the result."""
    for name, function in functions.items():
        register_kernel(prefix + name)(lambda op, *operands, f=function: f(*operands))


def has_kernel(name: str) -> bool:
    if name not in _KERNELS:
        _load_kernels_of(name)
    return name in _KERNELS


@once_per_session
def bound_kernel(op: Operation) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """The kernel of `op`, with results of the op's types and errors at the op's position."""
    name = name_of(op)
    if not has_kernel(name):
        raise MeshError(f"cannot run {name}: it has no kernel; add one with register_kernel", op)
    kernel = _KERNELS[name]
    try:
        converters = [converter_to(result.type) for result in op.results]
    except ValueError as error:
        raise MeshError(f"cannot run {name}: {error}", op) from None

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            results = kernel(op, *operands)
            if not isinstance(results, list | tuple):
                results = () if results is None else (results,)
            if len(results) != len(converters):
                raise ValueError(f"its kernel gave {len(results)} of {len(converters)} results")
            return [convert(result) for convert, result in zip(converters, results, strict=True)]
        except (ValueError, IndexError, OverflowError) as error:
            raise MeshError(f"{name}: {error}", op) from error
        except MemoryError as error:
            raise MeshError(f"{name}: out of memory", op) from error

    return run
