"""A module's functions, and which of them a function reaches through calls."""

from collections.abc import Container, Iterator

from xdsl.dialects.builtin import ArrayAttr, ModuleOp, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.symbols import functions_of, lookup_function
from mesh_dialect.limits import MAX_CALL_DEPTH, MAX_OPS_THROUGH_CALLS


def defined_functions(module: Operation) -> dict[str, FuncOp]:
    """Those that have a body."""
    return {name: f for name, f in functions_of(module).items() if f.body.blocks}


def callee_of(op: Operation) -> FuncOp | None:
    """None unless `op` calls a function that has a body here."""
    if op.name != "func.call" or not isinstance(op, CallOp):  # The name is quicker to test.
        return None
    callee = lookup_function(op, op.callee.string_value())
    return callee if callee is not None and callee.body.blocks else None


def calls_in(function: FuncOp) -> list[Operation]:
    return [op for op in all_ops(function) if op.name == "func.call"]


def _callees(caller: FuncOp) -> Iterator[FuncOp]:
    return filter(None, map(callee_of, calls_in(caller)))


def callees_first(entry: FuncOp, known: Container[FuncOp] = ()) -> list[FuncOp]:
    """What `entry` reaches, and last itself. Only a recursive call points down the list."""
    if entry in known:
        return []
    order = []
    seen = {entry}
    stack = [(entry, _callees(entry))]
    while stack:
        function, callees = stack[-1]
        callee = next((f for f in callees if f not in seen and f not in known), None)
        if callee is None:
            order.append(function)
            stack.pop()
        else:
            seen.add(callee)
            stack.append((callee, _callees(callee)))
    return order


def find_function(module: ModuleOp, name: str) -> FuncOp:
    functions = functions_of(module)
    if name not in functions:
        known = ", ".join(f"@{known}" for known in list(functions)[:20]) or "none"
        raise MeshError(f"unknown function @{name}; the module has {known}", module)
    return functions[name]


def entry_functions(module: ModuleOp) -> list[FuncOp]:
    """What the outside may call. That excludes a custom call's comparator, public or not."""
    named: set[str] = set()
    for op in all_ops(module):
        if isinstance(listed := op.properties.get("called_computations"), ArrayAttr):
            named.update(item.string_value() for item in listed if isinstance(item, SymbolRefAttr))
    return [
        function
        for name, function in defined_functions(module).items()
        if not is_private(function) and name not in named
    ]


def is_private(function: FuncOp) -> bool:
    return function.sym_visibility is not None and function.sym_visibility.data == "private"


def reachable_ops(entry: FuncOp) -> list[Operation]:
    """Every op of `entry` and of what it calls, once."""
    ops: list[Operation] = []
    counts: dict[FuncOp, int] = {}

    def count(function: FuncOp, depth: int) -> int:
        if function not in counts:
            if depth > MAX_CALL_DEPTH:
                raise MeshError(f"calls nest deeper than the limit of {MAX_CALL_DEPTH}", function)
            counts[function] = 0
            own = all_ops(function)
            ops.extend(own)
            callees = filter(None, map(callee_of, own))
            counts[function] = len(own) + sum(count(callee, depth + 1) for callee in callees)
        return counts[function]

    total = count(entry, 0)
    if total > MAX_OPS_THROUGH_CALLS:
        raise MeshError(
            f"@{entry.sym_name.data} runs {total} ops through its calls; "
            f"the limit is {MAX_OPS_THROUGH_CALLS}",
            entry,
        )
    return ops


def symbols_used_by(root: Operation, skipped: Container[Operation] = ()) -> set[str]:
    """What the ops in `root` name, as a callee or in any other way."""
    names = set()
    for op in all_ops(root):
        if op not in skipped:
            for attribute in (*op.properties.values(), *op.attributes.values()):
                entries = attribute.data if isinstance(attribute, ArrayAttr) else (attribute,)
                names.update(e.root_reference.data for e in entries if isinstance(e, SymbolRefAttr))
    return names
