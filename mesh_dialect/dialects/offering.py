"""What our plugin adds to xDSL's tools, so that they read all that our passes print.

xDSL raises an error if two plugins offer one dialect, and counts itself among them.
"""

from collections.abc import Callable
from functools import cached_property, partial

from xdsl.ir import Dialect, Operation
from xdsl.passes import ModulePass
from xdsl.universe import XDSL_UNIVERSE, Universe

from mesh_dialect.dialects.context import corrected_class, our_dialects
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.dialects.xdsl_internals import interfaces_of

_Factory = Callable[[], Dialect]

_CORRECTED = (
    "arith.cmpf",
    "bufferization.materialize_in_destination",
    "bufferization.to_buffer",
    "bufferization.to_tensor",
    "shard.recv",
    "shard.shift",
    "tensor.expand_shape",
    "tensor.pad",
    "tensor.reshape",
)
"""xDSL has these ops, but refuses valid forms of them that our passes write."""
_WITH_SYNTAX = ("memref.copy",)
"""xDSL reads only the generic form of these."""


def correct_classes(module: Operation) -> None:
    """Passes build ops from xDSL's classes, and an embedder verifies each op by its class."""
    for op in all_ops(module):
        if op.name in _CORRECTED:
            op.__class__ = corrected_class(type(op))


def _completed(theirs: _Factory, ours: _Factory) -> Dialect:
    """xDSL's classes stay, so what its tools read before reads and prints as it did."""
    dialect, added = theirs(), ours()
    ops = {op.name: op for op in added.operations}
    for op in dialect.operations:
        if op.name in _WITH_SYNTAX:
            ops[op.name] = type(op.__name__, (ops[op.name],), {"print": Operation.print})
        elif op.name not in _CORRECTED:
            ops[op.name] = op
    known = {attribute.name for attribute in dialect.attributes}
    attributes = [*dialect.attributes, *(a for a in added.attributes if a.name not in known)]
    return Dialect(dialect.name, [*ops.values()], attributes, interfaces_of(dialect))


class Plugin(Universe):
    """Completes xDSL's own dialects, and offers those of ours that no other plugin has."""

    def __init__(self, passes: dict[str, Callable[[], type[ModulePass]]]) -> None:
        super().__init__(all_passes=passes)
        del self.all_dialects  # Other plugins may not have loaded yet, so ask later.
        built_in = XDSL_UNIVERSE.all_dialects
        for name, ours in our_dialects().items():
            if name in built_in:
                built_in[name] = partial(_completed, built_in[name], ours)

    @cached_property
    def all_dialects(self) -> dict[str, _Factory]:  # pyright: ignore[reportIncompatibleVariableOverride]
        from importlib.metadata import entry_points

        plugins = (entry.load() for entry in entry_points(group="xdsl.universe"))
        taken = {name for other in plugins if other is not self for name in other.all_dialects}
        return {name: ours for name, ours in our_dialects().items() if name not in taken}
