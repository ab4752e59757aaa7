"""Kernels by op name, and the evaluation of one op or of a scalar body.

A kernel gets arrays (rank 0 for scalars) and must not change them. What it returns is converted
to the op's result types. It raises ValueError for operands that the op does not define.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.runtime.numbers import converter_to

Kernel = Callable[..., Any]
Values = Mapping[SSAValue, np.ndarray]
_K = TypeVar("_K", bound=Kernel)
_Key = TypeVar("_Key")
_T = TypeVar("_T")

_KERNELS: dict[str, Kernel] = {}
_MODULE_OF_PREFIX = {
    "affine": "affine",
    "arith": "arith",
    "cf": "passthrough",
    "chlo": "stablehlo",
    "linalg": "linalg",
    "math": "math",
    "mesh": "passthrough",
    "sdy": "stablehlo",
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


def has_kernel(name: str) -> bool:
    if name not in _KERNELS:
        _load_kernels_of(name)
    return name in _KERNELS


@dataclass
class _Session:
    cache: dict[tuple[object, object], Any] = field(default_factory=dict)
    scope: Values = field(default_factory=dict)
    """What the regions of the running op can see."""


_SESSION: ContextVar[_Session | None] = ContextVar("session", default=None)


@contextmanager
def session() -> Iterator[_Session]:
    """A span in which the IR does not change, and overflow and NaN raise no warning."""
    if current := _SESSION.get():
        yield current
        return
    current = _Session()
    token = _SESSION.set(current)
    try:
        with np.errstate(all="ignore"):
            yield current
    finally:
        _SESSION.reset(token)


def once_per_session(analyse: Callable[[_Key], _T]) -> Callable[[_Key], _T]:
    """Caches what `analyse` says of an op or block, for all devices and loop trips of a run."""

    @wraps(analyse)
    def cached(key: _Key) -> _T:
        current = _SESSION.get()
        if current is None:
            return analyse(key)
        try:
            return current.cache[analyse, key]
        except KeyError:
            pass
        result = current.cache[analyse, key] = analyse(key)
        return result

    return cached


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


def evaluate_op(
    op: Operation, operands: Sequence[np.ndarray], captured: Values | None = None
) -> list[np.ndarray]:
    """The results of `op`. `captured` holds the outer values that its regions use."""
    with session() as current:
        outer = current.scope
        current.scope = outer if captured is None else captured
        try:
            return bound_kernel(op)([np.asarray(operand) for operand in operands])
        finally:
            current.scope = outer


def visible_value(value: SSAValue) -> np.ndarray:
    """A value that the running op's regions use, but do not define."""
    with session() as current:
        if value in current.scope:
            return current.scope[value]
        owner = value.owner
        if isinstance(owner, Operation) and not owner.operands and not owner.regions:
            return bound_kernel(owner)(())[owner.results.index(value)]  # pyright: ignore[reportArgumentType]
    raise ValueError("its region uses a value from outside that is not known")


def evaluate_ops(ops: Sequence[Operation], values: dict[SSAValue, np.ndarray]) -> None:
    """Runs the scalar `ops` over broadcastable arrays, and adds their results to `values`."""
    with session() as current:
        for op in ops:
            if op.results and op.results[0] in values:
                continue
            operands = [values[v] if v in values else visible_value(v) for v in op.operands]
            if name_of(op) in ("scf.if", "scf.for", "scf.while", "func.call"):
                from mesh_dialect.runtime.lanes import run_per_lane

                results = run_per_lane(op, operands, ChainMap(values, current.scope))  # pyright: ignore[reportArgumentType]
            elif op.regions:
                results = evaluate_op(op, operands, ChainMap(values, current.scope))  # pyright: ignore[reportArgumentType]
            else:
                results = bound_kernel(op)(operands)
            values.update(zip(op.results, results, strict=True))


def evaluate_block(
    block: Block, arguments: Sequence[np.ndarray], known: Values | None = None
) -> list[np.ndarray]:
    """What a scalar or rank-0 body yields, for all elements of broadcastable `arguments` at once.

    A result has only the dimensions of the arguments that it depends on. `known` gives further
    values: those of ops that are then skipped, or captured ones.
    """
    values: dict[SSAValue, np.ndarray] = dict(known or ())
    values.update(zip(block.args, map(np.asarray, arguments), strict=True))
    *ops, terminator = block.ops
    evaluate_ops(ops, values)
    return [values[v] if v in values else visible_value(v) for v in terminator.operands]
