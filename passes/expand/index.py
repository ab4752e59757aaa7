"""The index dialect as arith, with indices of 64 bits."""

from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.arith import Arith
from mesh_dialect.dialects.index import BINARY
from mesh_dialect.dialects.properties import data_of, integer
from mesh_dialect.passes.expand.builder import Expander, expansion

_ARITH: dict[str, Any] = {op.name.removeprefix("arith."): op for op in Arith.operations}
_NAMES = BINARY | {"casts": "index_cast", "castu": "index_castui"}


@expansion
def _as_arith(b: Expander, op: Operation, *operands: SSAValue) -> SSAValue:
    name = op.name.removeprefix("index.")
    if name == "cmp":
        return b.compare(data_of(op, "pred"), *operands)
    if not operands:
        number = 64 if name == "sizeof" else integer(op, "value")
        return b.scalar(number, op.results[0].type)
    return b.value(_ARITH[_NAMES[name]].create(operands=operands, result_types=op.result_types))


def __getattr__(name: str) -> Callable[[Operation], None]:
    """One function expands every op. Some, like `and`, could not name one."""
    if name not in (*_NAMES, "bool.constant", "cmp", "constant", "sizeof"):
        raise AttributeError(name)
    return _as_arith
