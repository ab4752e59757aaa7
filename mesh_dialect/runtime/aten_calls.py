"""From an ATen op of the IR back to a call of PyTorch, and between its tensors and NumPy's."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from xdsl.ir import Attribute, Operation

from mesh_dialect.descriptions.decoders.aten_routines import ATTENTION
from mesh_dialect.dialects.aten import DENSE, OVERLOAD, Operand, argument, kept_results
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.aten_tiles import torch

_dispatch: Any = import_module("torch.utils._python_dispatch")

DEVICE = "torch.device"
"""Stands for the device that runs the op."""
CLOSURE = "closure"
CLOSURES: list[Callable[..., Any]] = []
"""For ops whose arguments no attribute can hold, such as the branches of `torch.cond`. Such an op
has the number of its function as the property `closure`."""


def torch_dtype(type_: Attribute) -> Any:
    return getattr(torch, dtype_of(element_of(type_)).name)


def to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if extended := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(extended)
    return tensor.numpy()


def to_torch(array: np.ndarray, dtype: Any = None) -> Any:
    """A copy with the same bits, since PyTorch does not know the types of `ml_dtypes`."""
    dtype = dtype or getattr(torch, array.dtype.name)
    result = torch.empty(array.shape, dtype=dtype, device="cpu")
    result.view(-1).view(torch.uint8).numpy()[:] = np.ravel(array).view(np.uint8)
    return result


def with_dense_rows(tensor: Any) -> Any:
    """Fused attention takes the last stride for 1, and does not check that."""
    return tensor if tensor.dim() == 0 or tensor.stride(-1) == 1 else tensor.contiguous()


def preparations(op: Operation) -> dict[int, Callable[[Any], Any]]:
    """By operand, what restores a layout in memory that resharding may have changed."""
    if op.name in ATTENTION:
        given = (argument(op, name) for name in ("query", "key", "value", "out"))
        return {each.number: with_dense_rows for each in given if each is not None}
    return dict.fromkeys(argument(op, DENSE) or (), torch.ops.aten.contiguous.default)


class TorchCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _overload(op: Operation) -> Any:
    namespace, name = op.name.split(".")[-2:]
    return getattr(getattr(getattr(torch.ops, namespace), name), argument(op, OVERLOAD))


def may_alias(op: Operation) -> bool:
    """Whether a result may share an operand's memory, as that of a view does."""
    if argument(op, CLOSURE) is not None:
        return True
    return any(result.alias_info for result in _overload(op)._schema.returns)


def call_of(op: Operation, operands: Sequence[Any], device: Any) -> TorchCall:
    """The `operands` may be tensors, or nodes of a graph."""

    def value_of(given: Any, is_text: bool) -> Any:
        if isinstance(given, Operand):
            return operands[given.number]
        if isinstance(given, list):
            return [value_of(each, is_text) for each in given]
        if isinstance(given, str) and not is_text:
            return device if given == DEVICE else getattr(torch, given.removeprefix("torch."))
        return given

    if (number := argument(op, CLOSURE)) is not None:
        return TorchCall(CLOSURES[number], tuple(operands), {})
    function = _overload(op)
    args = []
    kwargs = {}
    for formal in function._schema.arguments:
        value = value_of(argument(op, formal.name), "str" in str(formal.type))
        if formal.name not in op.properties:  # It keeps its default.
            continue
        if formal.kwarg_only:
            kwargs[formal.name] = value
        else:
            args.append(value)
    return TorchCall(function, tuple(args), kwargs)


def run(op: Operation, operands: Sequence[Any], device: Any) -> list[Any]:
    prepare = preparations(op)
    prepared = [prepare[i](each) if i in prepare else each for i, each in enumerate(operands)]
    function, args, kwargs = call_of(op, prepared, device)
    results = function(*args, **kwargs)
    listed = [results] if torch.is_tensor(results) else results
    return [listed[position] for position in kept_results(op)]


def run_on_arrays(op: Operation, *arrays: np.ndarray) -> list[np.ndarray]:
    """The simulator's kernel."""
    with _dispatch._disable_current_modes(), torch.autocast("cpu", enabled=False):
        operands = [
            int(array) if value.type.name == "index" else to_torch(array)
            for value, array in zip(op.operands, arrays, strict=True)
        ]
        try:
            return [to_numpy(result) for result in run(op, operands, torch.device("cpu"))]
        except RuntimeError as error:
            raise ValueError(str(error)) from error
