"""The tensors that a user can ask about, by the names that the file gives them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue

from mesh_dialect.analysis.calls import defined_functions
from mesh_dialect.diagnostics import position_of
from mesh_dialect.ir.interface import GlobalTensor, read_interface
from mesh_dialect.ir.tasks import is_driver
from mesh_dialect.ir.types import element_of
from mesh_dialect.tools.report.model import Value
from mesh_dialect.tools.report.source import SourceText

Tensors = dict[SSAValue, list[GlobalTensor]]
"""Each sharding in which a value is produced."""


class Named(NamedTuple):
    function: str
    value: SSAValue
    name: str
    line: int
    argument: int | None
    """Its number, if it is an argument of the function."""


def named_values(source: SourceText, module: ModuleOp) -> list[Named]:
    named = []
    for function in defined_functions(module).values():
        caused = source.lines_of_caused(function)
        for op in function.walk():
            found = source.names(op, source.line_of(op) or caused.get(op))
            named += (
                Named(function.sym_name.data, *entry, number if op is function else None)
                for number, entry in enumerate(found)
            )
    return named


def placed_values(
    named: Iterable[Named], tensors: Tensors
) -> tuple[list[Value], list[tuple[str, int]]]:
    values = []
    unplaced = []
    for function, value, name, line, _ in named:
        for shape, placement in tensors.get(value, ()):
            values.append(Value(function, name, line, shape, str(element_of(value)), placement))
        if value not in tensors:
            unplaced.append((name, line))
    return values, unplaced


def _origin(value: SSAValue) -> Hashable | None:
    """The same for a result and its copies."""
    if not isinstance(value, OpResult) or position_of(value.op) is None:
        return None
    return value.op.name, value.op.location, value.index


def tensors_in_stages(named: Iterable[Named], tensors: Tensors, module: ModuleOp) -> Tensors:
    """The stages of a function are partitioned as copies, so the file's own values are missing."""
    drivers = {name: f for name, f in defined_functions(module).items() if is_driver(f)}
    copies: dict[Hashable, dict[GlobalTensor, None]] = defaultdict(dict)
    for value, own in tensors.items() if drivers else ():
        copies[_origin(value)].update(dict.fromkeys(own))
    found: Tensors = {}
    for function, value, _, _, argument in named if drivers else ():
        if (origin := _origin(value)) and origin in copies:
            found[value] = list(copies[origin])
        elif function in drivers and argument is not None:
            interface = read_interface(drivers[function])
            found[value] = list(filter(None, [interface and interface.arguments[argument]]))
    return {value: own for value, own in found.items() if own} | tensors


def recorded_tensors(function: FuncOp) -> dict[SSAValue, GlobalTensor]:
    """What a partitioned function still knows of its values: its arguments and its results."""
    interface = read_interface(function)
    returned = function.get_return_op()
    if interface is None:
        return {}
    values = (*function.args, *(returned.operands if returned else ()))
    tensors = zip(values, interface.arguments + interface.results, strict=False)
    return {value: tensor for value, tensor in tensors if tensor}
