"""Which functions a function reaches through calls."""

from collections.abc import Container, Iterator

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation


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
            functions = (op for op in module.regions[0].block.ops if isinstance(op, FuncOp))
            self._tables[module] = {f.sym_name.data: f for f in functions if f.body.blocks}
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
