"""A module's functions, and which of them a function reaches through calls."""

from collections.abc import Container, Iterator

from xdsl.dialects.builtin import ArrayAttr, ModuleOp, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.limits import MAX_CALL_DEPTH, MAX_OPS_THROUGH_CALLS


class Functions:
    """Finds callees in constant time, where a symbol lookup would scan the module."""

    def __init__(self) -> None:
        self._tables: dict[Operation, dict[str, FuncOp]] = {}
        self._calls: dict[FuncOp, list[CallOp]] = {}

    def callee(self, caller: FuncOp, call: CallOp) -> FuncOp | None:
        """None if the callee has no body here."""
        module = caller.parent_op()
        if module is None:
            return None
        if module not in self._tables:
            self._tables[module] = defined_functions(module)
        return self._tables[module].get(call.callee.string_value())

    def _callees(self, caller: FuncOp) -> Iterator[FuncOp]:
        if caller not in self._calls:
            self._calls[caller] = [op for op in caller.walk() if isinstance(op, CallOp)]
        return filter(None, (self.callee(caller, call) for call in self._calls[caller]))

    def callees_first(self, entry: FuncOp, known: Container[FuncOp] = ()) -> list[FuncOp]:
        """What `entry` reaches, and last itself. Only a recursive call points down the list."""
        if entry in known:
            return []
        order, seen, stack = [], {entry}, [(entry, self._callees(entry))]
        while stack:
            function, callees = stack[-1]
            callee = next((f for f in callees if f not in seen and f not in known), None)
            if callee is None:
                order.append(function)
                stack.pop()
            else:
                seen.add(callee)
                stack.append((callee, self._callees(callee)))
        return order


def functions_of(module: ModuleOp) -> dict[str, FuncOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}


def defined_functions(module: Operation) -> dict[str, FuncOp]:
    """Those that have a body."""
    ops = module.regions[0].block.ops
    return {op.sym_name.data: op for op in ops if isinstance(op, FuncOp) and op.body.blocks}


def find_function(module: ModuleOp, name: str) -> FuncOp:
    functions = functions_of(module)
    if name not in functions:
        known = ", ".join(f"@{known}" for known in list(functions)[:20]) or "none"
        raise MeshError(f"unknown function @{name}; the module has {known}", module)
    return functions[name]


def entry_functions(module: ModuleOp) -> list[FuncOp]:
    """What the outside may call. That excludes a custom call's comparator, public or not."""
    named: set[str] = set()
    for op in module.walk():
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
    functions = Functions()

    def count(function: FuncOp, depth: int) -> int:
        if function not in counts:
            if depth > MAX_CALL_DEPTH:
                raise MeshError(f"calls nest deeper than the limit of {MAX_CALL_DEPTH}", function)
            counts[function] = 0
            own = list(function.walk())
            ops.extend(own)
            calls = (op for op in own if isinstance(op, CallOp))
            callees = filter(None, (functions.callee(function, call) for call in calls))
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
