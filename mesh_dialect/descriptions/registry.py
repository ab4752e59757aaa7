"""The table of decoders. A dialect's are loaded when one of its ops is first described."""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import NoneType
from typing import Any, TypeVar, cast

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from mesh_dialect.descriptions.base import Description
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.properties import name_of

Decoder = Callable[[Operation], Description | None]
_D = TypeVar("_D", bound=Decoder)

_DECODERS: dict[str, Decoder] = {}
_KINDS: dict[str, type] = {UnregisteredOp.name: NoneType}
_MODULES: dict[str, tuple[str, ...]] = {
    "arith": ("elementwise.arith",),
    "aten": ("decoders.aten", "elementwise.aten"),
    "chlo": ("elementwise.stablehlo",),
    "complex": ("elementwise.complex",),
    "linalg": ("decoders.linalg",),
    "math": ("elementwise.math",),
    "stablehlo": ("decoders.stablehlo", "elementwise.stablehlo"),
    "tensor": ("decoders.tensor",),
    "tosa": ("decoders.tosa", "elementwise.tosa"),
}


def decodes(*names: str) -> Callable[[_D], _D]:
    """Makes `decoder(op)` describe the ops called `names`. `dialect.*` stands for all others."""

    def register(decoder: _D) -> _D:
        _DECODERS.update(dict.fromkeys(names, decoder))
        return decoder

    return register


def _load(dialect: str) -> None:
    for module in _MODULES.get(dialect, ()):
        import_module(f"{__package__}.{module}")


def decoder_of(name: str) -> Decoder | None:
    if name not in _DECODERS:
        dialect = name.partition(".")[0]
        _load(dialect)
        return _DECODERS.get(name) or _DECODERS.get(f"{dialect}.*")
    return _DECODERS[name]


class _UnderOwnName:
    """An unregistered op, as a decoder expects it. Plain xDSL reads all of StableHLO that way."""

    def __init__(self, op: UnregisteredOp) -> None:
        self.name, self._op = op.op_name.data, op

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


def describe(op: Operation) -> Description | None:
    """What a verified op computes, or None if it has no decoder."""
    name = name_of(op)
    if (decoder := decoder_of(name)) is None:
        return None
    if name == op.name or not isinstance(op, UnregisteredOp):
        return decoder(op)
    if name.startswith("aten."):  # Of someone else's dialect: ours are never unregistered.
        return None
    try:
        return decoder(cast(Operation, _UnderOwnName(op)))
    except (AttributeError, LookupError, ValueError, MeshError):
        return None  # Nothing has verified it, and its attributes may be opaque.


def kind_of(op: Operation) -> type:
    """The type of description that ops of this name get, to pass most of them by undescribed.

    It is `NoneType` for an unregistered op. Only its maps tell the three kinds of linalg op apart.
    """
    if op.name not in _KINDS:
        description = describe(op)
        if description is None and decoder_of(op.name):  # Another op of this name may have one.
            return NoneType
        _KINDS[op.name] = type(description)
    return _KINDS[op.name]


def scalar_function(op: Operation | Block) -> Elementwise | None:
    """The description of an elementwise op. It takes any value's `owner`."""
    description = describe(op) if isinstance(op, Operation) else None
    return description if isinstance(description, Elementwise) else None


def applies(op: Operation | Block, *functions: str) -> bool:
    """Whether `op` is elementwise, with one of the scalar functions of these names."""
    return (scalar := scalar_function(op)) is not None and scalar.function.name in functions


def operands_of(value: SSAValue, *functions: str) -> Sequence[SSAValue]:
    """Of the op that defines `value`. Nothing if `functions` are given, and it applies none."""
    fits = not functions or applies(value.owner, *functions)
    return value.op.operands if isinstance(value, OpResult) and fits else ()


def all_decoders() -> dict[str, Decoder]:
    """Without ATen's, whose ops come from no file and run on PyTorch's own kernels."""
    for dialect in _MODULES.keys() - {"aten"}:
        _load(dialect)
    return {name: _DECODERS[name] for name in sorted(_DECODERS) if not name.startswith("aten.")}
