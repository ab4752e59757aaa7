"""From a module to MLIR text that reads back bit for bit."""

import re
from collections.abc import Callable, Container, Iterable
from itertools import groupby
from typing import Any, ClassVar

from xdsl.dialects.builtin import (
    AnyFloat,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    UnregisteredOp,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove

from mesh_dialect.dialects.context import corrected_class
from mesh_dialect.dialects.dense import splat_bytes
from mesh_dialect.dialects.elements import float_to_bits
from mesh_dialect.dialects.forms import SELF_CONTAINED, ByForm, Form, form_of
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.dialects.resources import blob_text
from mesh_dialect.dialects.text import literals
from mesh_dialect.dialects.text.locations import position_and_written
from mesh_dialect.ir.cause import read_cause

_PRINTED_BY_FORM = (*SELF_CONTAINED, "tensor.", "mesh.all_", "mesh.reduce_scatter")
_PLAIN_STRING = re.compile(r"[ !#-\[\]-~]*")


def print_module(module: Operation, generic: bool = False, *, debuginfo: bool = False) -> str:
    """`debuginfo` prints every location. That of a collective with a cause is always printed."""
    return ExactPrinter(generic, debuginfo).text_of(module)


class ExactPrinter(Printer):
    GENERIC_OPS: ClassVar[Container[str]] = ("memref.extract_aligned_pointer_as_index",)
    """convert-mesh-to-mpi emits these, and plain xDSL cannot read their custom form."""
    PRINTS_CAUSES: ClassVar[bool] = True

    def __init__(self, generic: bool, debuginfo: bool, most_elements: int | None = None) -> None:
        """The data of constants with over `most_elements` is left out, unless they are splats."""
        super().__init__(print_generic_format=generic, print_debuginfo=debuginfo)
        self._most_elements = most_elements
        self.parts: list[str] = []
        self._write = self.parts.append  # pyright: ignore[reportAttributeAccessIssue]
        # By identity, as hashing an attribute takes longer than printing it. Holding the
        # attribute keeps its id from being used again.
        self._texts: dict[int, tuple[str, Attribute]] = {}
        self._lines: ByForm[list[Any]] = ByForm()
        """Pieces of text, with the number of an operand in place of its name."""
        self._handles: dict[str, None] = {}
        self._lossy_forms: set[tuple[object, ...]] = set()

    def text_of(self, module: Operation) -> str:
        self.print_op(module)
        self.print_string("\n")
        self.print_blobs()
        return "".join(self.parts)

    def print_string(self, text: str, *, indent: int | None = None) -> None:
        if "\n" in text:
            super().print_string(text, indent=indent)
        else:
            self.parts.append(text)

    def print_list(
        self, elems: Iterable[Any], print_fn: Callable[[Any], Any], delimiter: str = ", "
    ) -> None:
        for index, element in enumerate(elems):
            if index:
                self.print_string(delimiter)
            print_fn(element)

    def print_ssa_value(self, value: SSAValue) -> str:
        if (name := self._ssa_values.get(value)) is None:
            if not (hint := value.name_hint):
                return super().print_ssa_value(value)
            name = self._ssa_values[value] = self._unique_name(hint)
        self.parts.append("%" + name)
        return name

    def _unique_name(self, hint: str) -> str:
        """xDSL would give a second `x` and a first `x_1` the same name."""
        counts = self.ssa_names
        count, (stem, _, suffix) = counts.get(hint, 0), hint.rpartition("_")
        if not count and suffix.isdecimal() and 0 < int(suffix[:18]) < counts.get(stem, 0):
            count = 1
        while count and f"{hint}_{count}" in counts:
            count += 1
        counts[hint] = count + 1
        return f"{hint}_{count}" if count else hint

    def print_string_literal(self, string: str) -> None:
        if _PLAIN_STRING.fullmatch(string):
            self.parts.append(f'"{string}"')
        else:
            self.print_bytes_literal(string.encode(errors="surrogateescape"))

    def print_float(self, value: float, type: AnyFloat) -> None:
        if type.bitwidth > 64:
            return super().print_float(value, type)
        text = literals.float_text(float_to_bits(value, type), type)
        self.parts.append(self.spell_numbers(text, type))

    def spell_numbers(self, text: str, element: Attribute) -> str:
        """For a subclass to write the same numbers in another way."""
        return text

    def print_elements(self, attribute: Any) -> None:
        """`dense<...>` or `dense_resource<...>`, without the type."""
        is_dense, limit = isinstance(attribute, DenseIntOrFPElementsAttr), self._most_elements
        is_large = limit is not None and attribute.type.element_count() > limit
        if is_large and not (is_dense and splat_bytes(attribute)):
            self.parts.append("dense_resource<__elided__>")
        elif is_dense:
            text = self.spell_numbers(literals.dense_text(attribute), attribute.type.element_type)
            self.parts.append(f"dense<{text}>")
        else:
            self.parts.append("dense_resource<")
            self.print_resource_handle("builtin", attribute.resource_handle.data)
            self.parts.append(">")

    def print_attribute(self, attribute: Attribute) -> None:
        if self.printing_location:
            return super().print_attribute(position_and_written(attribute)[0])
        if known := self._texts.get(id(attribute)):
            return self.parts.append(known[0])
        start = len(self.parts)
        if isinstance(attribute, DenseIntOrFPElementsAttr | DenseResourceAttr):
            self.print_elements(attribute)
            self.parts.append(" : ")
            self.print_attribute(attribute.type)
        elif isinstance(attribute, DenseArrayBase) and len(attribute):
            texts = literals.element_texts(attribute.data.data, attribute.elt_type)
            text = self.spell_numbers(", ".join(texts), attribute.elt_type)
            self.parts.append(f"array<{attribute.elt_type}: {text}>")
        else:
            super().print_attribute(attribute)
        self._texts[id(attribute)] = ("".join(self.parts[start:]), attribute)

    def print_op(self, op: Operation) -> None:
        self.print_results(op)
        form = form_of(op) if op.name.startswith(_PRINTED_BY_FORM) else None
        if (pieces := self._lines.get(form)) is not None:
            operands = [*op._operands]
            for piece in pieces:
                if type(piece) is int:
                    self.print_ssa_value(operands[piece])
                else:
                    self.parts.append(piece)
        else:
            start = len(self.parts)
            self._print_anew(op)
            if form is not None:
                self._remember_line(form, op, start)
        if self.print_debuginfo or (self.PRINTS_CAUSES and read_cause(op)):
            self.parts.append(" ")
            self.print_attribute(position_and_written(op.location)[1])

    def _print_anew(self, op: Operation) -> None:
        isolated = bool(op.regions) and op.has_trait(IsolatedFromAbove, value_if_unregistered=False)
        if isolated:
            self.enter_scope()
        if self.print_generic_format or not self._try_custom_form(op):
            self._print_generic_form(op)
        if isolated:
            self.exit_scope()

    def _remember_line(self, form: Form, op: Operation, start: int) -> None:
        """If it is one line, in which only the operands have names, each its own."""
        names = {f"%{self._ssa_values.get(value)}": i for i, value in enumerate(op._operands)}
        pieces: list[Any] = []
        for operand, parts in groupby(self.parts[start:], names.get):
            pieces.append("".join(parts) if operand is None else operand)
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        if len(names) == len(op._operands) and "%" not in text and "\n" not in text:
            self._lines.add(form, op, pieces)

    def print_results(self, op: Operation) -> None:
        for result in op.results:
            self.print_ssa_value(result)
            self.parts.append(", " if result.index + 1 < len(op.results) else " = ")

    def print_custom_form(self, op: Operation, op_class: Any) -> None:
        self.parts.append(op.name)
        op_class.print(op, self)

    def _try_custom_form(self, op: Operation) -> bool:
        """Prints nothing and gives False if the op has none, or one that drops an attribute."""
        op_class: Any = corrected_class(type(op))
        if op_class.print is Operation.print or (op_class, *op.attributes) in self._lossy_forms:
            return False
        if op.name in self.GENERIC_OPS:
            return False
        if hasattr(op_class, "has_custom_form") and not op_class.has_custom_form(op):
            return False
        start = len(self.parts)
        self.print_custom_form(op, op_class)
        if op.attributes and isinstance(op, IRDLOperation):
            extra = op.attributes.keys() - op.get_irdl_definition().attributes.keys()
            text = "".join(self.parts[start:])
            if any(name not in text for name in extra):
                self._lossy_forms.add((op_class, *op.attributes))
                del self.parts[start:]
                return False
        return True

    def _print_generic_form(self, op: Operation) -> None:
        attributes = op.attributes
        if isinstance(op, UnregisteredOp):
            attributes = {key: value for key, value in attributes.items() if key != "op_name__"}
        self.print_string_literal(name_of(op))
        self.parts.append("(")
        self.print_list(op._operands, self.print_ssa_value)
        self.parts.append(")")
        self.print_successors(op.successors)
        self._print_op_properties(op.properties)
        self.print_regions(op.regions)
        self.print_op_attributes(attributes)
        self.parts.append(" : ")
        self.print_operation_type(op)

    def print_operation_type(self, op: Operation) -> None:
        self.print_function_type(op.operand_types, op.result_types)

    def print_resource_handle(self, dialect: str, handle: str) -> None:
        self._handles[handle] = None
        self.print_identifier_or_string_literal(handle)

    def print_blobs(self) -> None:
        def print_blob(handle: str) -> None:
            self.parts.append("      ")
            self.print_identifier_or_string_literal(handle)
            self.parts.append(f': "{blob_text(handle)}"')

        if handles := list(filter(blob_text, self._handles)):
            self.parts.append("\n{-#\n  dialect_resources: {\n    builtin: {\n")
            self.print_list(handles, print_blob, ",\n")
            self.parts.append("\n    }\n  }\n#-}\n")
