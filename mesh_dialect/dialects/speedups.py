"""Changes to xDSL's own classes that make it faster. Only our commands apply them.

An embedder may hold IR already, whose hashes must not change.
"""

from functools import cached_property
from typing import Any

from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import IRDLOperation, OpDef
from xdsl.irdl.declarative_assembly_format import FormatProgram

_read_format = FormatProgram.from_str


class _LazyFormat:
    """A dialect has dozens of ops, and a file uses few of them."""

    def __init__(self, text: str, definition: OpDef) -> None:
        self._text = text
        self._definition = definition

    @cached_property
    def _program(self) -> FormatProgram:
        return _read_format(self._text, self._definition)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)


def speed_up_xdsl() -> None:
    """Call it before any IR is made, and before dialects are loaded."""
    FormatProgram.from_str = _LazyFormat  # pyright: ignore[reportAttributeAccessIssue]
    # xDSL goes by identity too, but in Python, and every pass keys on ops and values.
    for kind in (Operation, IRDLOperation, SSAValue, Block):
        kind.__hash__ = object.__hash__
        kind.__eq__ = object.__eq__  # pyright: ignore[reportAttributeAccessIssue]
