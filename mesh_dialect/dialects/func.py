"""xDSL's func. Declarations keep their attributes, and a call finds its callee at once."""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, SymbolRefAttr
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.traits import SymbolTable

from mesh_dialect.dialects.definitions import extended, require, require_types

_functions: WeakKeyDictionary[Operation, WeakValueDictionary[str, func.FuncOp]] = (
    WeakKeyDictionary()
)


def _find_function(user: Operation, name: str) -> func.FuncOp | None:
    """The index is checked on each use, and built anew when the module has changed."""
    table = user.parent_op()
    while table is not None and not table.has_trait(SymbolTable, value_if_unregistered=False):
        table = table.parent_op()
    if table is None:
        return None
    found = _functions.get(table, {}).get(name)
    if found is None or found.parent_op() is not table or found.sym_name.data != name:
        ops = table.regions[0].block.ops
        _functions[table] = WeakValueDictionary(
            {op.sym_name.data: op for op in ops if isinstance(op, func.FuncOp)}
        )
        found = _functions[table].get(name)
    return found


def _parse_argument_attributes(parser: Parser) -> DictionaryAttr:
    if parser.parse_optional_argument() is None:
        parser.parse_type()
    attributes = DictionaryAttr(parser.parse_optional_attr_dict())
    parser.parse_optional_location()
    return attributes


class FuncOp(func.FuncOp):
    @classmethod
    def parse(cls, parser: Parser) -> func.FuncOp:
        start = parser.pos
        op = func.FuncOp.parse(parser)
        if op.is_declaration:
            end = parser.pos
            parser._resume_from(start)
            parser.parse_optional_visibility_keyword()
            parser.parse_symbol_name()
            attributes = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: _parse_argument_attributes(parser)
            )
            parser._resume_from(end)
            if any(entry.data for entry in attributes):
                op.arg_attrs = ArrayAttr(attributes)
        return op

    def has_custom_form(self) -> bool:
        return not (self.is_declaration and (self.arg_attrs or self.res_attrs))

    def verify_(self) -> None:
        func.FuncOp.verify_(self)
        for name, types in (
            ("arg", self.function_type.inputs),
            ("res", self.function_type.outputs),
        ):
            entries: Any = self.properties.get(f"{name}_attrs", types)
            require(len(entries) == len(types), f"{name}_attrs must have {len(types)} entries")
        visibility = self.sym_visibility.data if self.sym_visibility else "public"
        require(visibility in ("public", "private", "nested"), f"{visibility} is no visibility")


class CallOp(func.CallOp):
    def verify_(self) -> None:
        callee = self.properties.get("callee")
        is_flat = isinstance(callee, SymbolRefAttr) and not callee.nested_references
        require(is_flat and len(self.properties) == 1, "its one property must be a callee")
        require(not self.regions and not self.successors, "it takes no region or successor")
        name = self.callee.root_reference.data
        function = _find_function(self, name)
        require(function, f"there is no function @{name}")
        assert function is not None
        signature = function.function_type
        require_types(self.operand_types, signature.inputs, f"the arguments of @{name}")
        require_types(self.result_types, signature.outputs, f"the results of @{name}")


Func = extended(func.Func, [FuncOp, CallOp])
