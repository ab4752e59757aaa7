"""Which dialects our tools know: all of xDSL's, with ours in place of some."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.ir import Operation
from xdsl.universe import Universe

from mesh_dialect.dialects.xdsl_internals import replace_dialect

# A dialect's name, its module below `mesh_dialect`, and its name there.
_DIALECTS = {
    "affine": ("dialects.affine_bounds", "Affine"),
    "arith": ("dialects.arith", "Arith"),
    "bufferization": ("dialects.memrefs", "Bufferization"),
    "func": ("dialects.func", "Func"),
    "gpu": ("dialects.gpu_mapping", "GPU"),
    "index": ("dialects.index", "Index"),
    "linalg": ("dialects.linalg.dialect", "Linalg"),
    "math": ("dialects.math", "Math"),
    "memref": ("dialects.memrefs", "MemRef"),
    "quant": ("dialects.quant", "Quant"),
    "scf": ("dialects.scf", "Scf"),
    "tensor": ("dialects.tensor", "Tensor"),
    "tosa": ("dialects.tosa.dialect", "Tosa"),
    "vector": ("dialects.vector", "Vector"),
    "chlo": ("dialects.stablehlo.ops", "Chlo"),
    "mesh": ("ir.dialect", "MeshDialect"),
    "sdy": ("dialects.stablehlo.sdy", "Sdy"),
    "shape": ("dialects.shape", "Shape"),
    "shard": ("dialects.shard", "ShardDialect"),
    "stablehlo": ("dialects.stablehlo.ops", "StableHLO"),
    "tm_tensor": ("dialects.tm_tensor", "TMTensor"),
}


def loader(module: str, name: str) -> Callable[[], Any]:
    """Gives a name of one of our modules, which is imported only then."""
    return lambda: getattr(import_module(f"mesh_dialect.{module}"), name)


def our_dialects() -> dict[str, Callable[[], Any]]:
    return {name: loader(*place) for name, place in _DIALECTS.items()}


@cache
def multiverse() -> Universe:
    """The dialects and passes of xDSL and of every installed plugin."""
    return Universe.get_multiverse()


def load_dialects(ctx: Context) -> None:
    """Teaches `ctx` every dialect that mesh-opt reads. Each is imported on first use.

    Ours replace any of the same name, even if `ctx` has loaded them already.
    """
    for name, factory in our_dialects().items():
        replace_dialect(ctx, name, factory)
    for name, factory in multiverse().all_dialects.items():
        if name not in ctx.registered_dialect_names:
            ctx.register_dialect(name, factory)
    ctx.get_dialect(Builtin.name)


def make_context(allow_unregistered: bool = False) -> Context:
    ctx = Context(allow_unregistered=allow_unregistered)
    load_dialects(ctx)
    return ctx


@cache
def corrected_class(op_class: type[Operation]) -> type[Operation]:
    """Our subclass of one of xDSL's op classes, or the class itself.

    Passes build ops from xDSL's classes. Those too must print and verify by our corrections.
    """
    entry = _DIALECTS.get(op_class.name.partition(".")[0])
    for ours in loader(*entry)().operations if entry else ():
        if ours.name == op_class.name and issubclass(ours, op_class):
            return op_class if hasattr(ours, "has_own_fields") else ours
    return op_class
