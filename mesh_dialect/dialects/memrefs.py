"""xDSL's memref and bufferization, with the ops and the syntax that bufferized files have."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self, cast

from xdsl.dialects import bufferization, memref
from xdsl.dialects.builtin import (
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    UnitAttr,
    UnrankedMemRefType,
    UnrankedTensorType,
    i1,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.irdl.declarative_assembly_format import FormatProgram
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoMemoryEffect, SymbolOpInterface

from mesh_dialect.dialects.definitions import (
    compatible,
    create_parsed,
    define_op,
    extended,
    require,
    require_types,
    sizes_of,
)
from mesh_dialect.dialects.printer import ExactPrinter
from mesh_dialect.dialects.text.constant_parser import ConstantParser
from mesh_dialect.ir.syntax import print_parts

_BUFFER = MemRefType | UnrankedMemRefType
_tensor_like = bufferization.TensorFromMemRefConstraint.memref_to_tensor


def _with_syntax(original: Any, syntax: str, **members: Any) -> Any:
    program = FormatProgram.from_str(syntax, original.get_irdl_definition())
    members["parse"] = staticmethod(lambda parser: program.parse(parser, original))
    members["print"] = lambda op, printer: program.print(printer, op)
    return type(original.__name__, (original,), {"__module__": __name__, **members})


def _verify_copy(op: Any) -> None:
    """xDSL refuses a copy between a `?` and a static size."""
    op.get_irdl_definition().verify(op)
    source, target = op.operands
    require(source.type.element_type == target.type.element_type, "it changes the element type")
    require(compatible(sizes_of(source), sizes_of(target)), "it changes the shape")


def _parse_contents(parser: Parser, type_: Any) -> Attribute:
    """A global's value is written without its type."""
    keyword = parser.parse_keyword_in(("uninitialized", "dense", "dense_resource"))
    if keyword == "dense":
        return parser.parse_dense_int_or_fp_elements_attr(type_)
    if keyword == "dense_resource":
        return cast(ConstantParser, parser).parse_dense_resource(type_)
    return UnitAttr()


class _Global(IRDLOperation):
    sym_name = prop_def(StringAttr)
    sym_visibility = opt_prop_def(StringAttr)
    type = prop_def(MemRefType)
    initial_value = opt_prop_def()
    constant = opt_prop_def(UnitAttr)
    alignment = opt_prop_def(IntegerAttr)

    traits = traits_def(SymbolOpInterface())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries: dict[str, Any] = {}
        if (visibility := parser.parse_optional_str_literal()) is not None:
            entries["sym_visibility"] = StringAttr(visibility)
        if parser.parse_optional_keyword("constant"):
            entries["constant"] = UnitAttr()
        entries["sym_name"] = parser.parse_symbol_name()
        parser.parse_punctuation(":")
        entries["type"] = type_ = parser.parse_type()
        if not isinstance(type_, MemRefType):
            parser.raise_error("expected a memref type")
        if parser.parse_optional_punctuation("="):
            entries["initial_value"] = _parse_contents(parser, _tensor_like(type_))
        return create_parsed(cls, [], [], entries | parser.parse_optional_attr_dict())

    def print(self, printer: Printer) -> None:
        if self.sym_visibility is not None:
            printer.print_string(f" {self.sym_visibility}")
        printer.print_string(" constant " if self.constant else " ")
        printer.print_symbol_name(self.sym_name)
        print_parts(printer, " : ", self.type)
        if isinstance(self.initial_value, UnitAttr):
            printer.print_string(" = uninitialized")
        elif self.initial_value is not None:
            printer.print_string(" = ")
            exact = printer if isinstance(printer, ExactPrinter) else ExactPrinter(False, False)
            exact.print_elements(self.initial_value)
            if exact is not printer:
                printer.print_string("".join(exact.parts))
        alignment = {"alignment": self.alignment} if self.alignment else {}
        printer.print_op_attributes(alignment | self.attributes)


@irdl_op_definition
class ReshapeOp(IRDLOperation):
    name = "memref.reshape"
    source = operand_def(_BUFFER)
    shape = operand_def(MemRefType)
    result = result_def(_BUFFER)
    traits = traits_def(NoMemoryEffect())
    assembly_format = "$source `(` $shape `)` attr-dict `:` functional-type(operands, results)"


def _parse_typed_operands(parser: Parser) -> Sequence[SSAValue]:
    """Nothing, or `(%a, %b : t1, t2)`."""
    if not parser.parse_optional_punctuation("("):
        return []
    uses = parser.parse_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
    parser.parse_punctuation(":")
    types = parser.parse_list(parser.Delimiter.NONE, parser.parse_type)
    parser.parse_punctuation(")")
    return parser.resolve_operands(uses, types, parser.pos)


@irdl_op_definition
class DeallocOp(IRDLOperation):
    name = "bufferization.dealloc"
    memrefs = var_operand_def(_BUFFER)
    conditions = var_operand_def(i1)
    retained = var_operand_def(_BUFFER)
    ownerships = var_result_def(i1)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        memrefs, conditions = _parse_typed_operands(parser), []
        if memrefs:
            parser.parse_keyword("if")
            conditions = parser.parse_list(parser.Delimiter.PAREN, lambda: parser.parse_operand(i1))
        retained = _parse_typed_operands(parser) if parser.parse_optional_keyword("retain") else []
        return cls.build(
            operands=[memrefs, conditions, retained],
            result_types=[[i1] * len(retained)],
            attributes=parser.parse_optional_attr_dict(),
        )

    def print(self, printer: Printer) -> None:
        if self.memrefs:
            print_parts(printer, " (", self.memrefs, " : ", self.memrefs.types, ")")
            print_parts(printer, " if (", self.conditions, ")")
        if self.retained:
            print_parts(printer, " retain (", self.retained, " : ", self.retained.types, ")")
        printer.print_op_attributes(self.attributes)


class _Clone(IRDLOperation):
    """xDSL's cannot change the layout."""

    input = operand_def(_BUFFER)
    output = result_def(_BUFFER)
    assembly_format = "$input attr-dict `:` type($input) `to` type($output)"


def _require_contents(tensor: SSAValue, holder: SSAValue) -> None:
    """xDSL's checks refuse a buffer that has a layout or a memory space."""
    type_: Any = holder.type
    expected = _tensor_like(type_) if isinstance(type_, _BUFFER) else type_
    require(isinstance(tensor.type, TensorType | UnrankedTensorType), "expected a tensor")
    require(tensor.type == expected, f"expected {expected}, but got {tensor.type}")


def _parse_flags(parser: Parser) -> dict[str, Attribute]:
    return {w: UnitAttr() for w in ("restrict", "writable") if parser.parse_optional_keyword(w)}


class MaterializeInDestinationOp(bufferization.MaterializeInDestinationOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parser.parse_unresolved_operand()
        parser.parse_keyword("in")
        flags = _parse_flags(parser)
        uses = source, parser.parse_unresolved_operand()
        entries = flags | parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        signature = parser.parse_function_type()
        operands = parser.resolve_operands(uses, signature.inputs.data, parser.pos)
        return create_parsed(cls, operands, signature.outputs.data, entries)

    def verify_(self) -> None:
        require(len(self.operands) == 2, "expected a source and a destination")
        source, destination = self.operands
        _require_contents(source, destination)
        types = [] if isinstance(destination.type, _BUFFER) else [destination.type]
        require_types(self.result_types, types, "its results")


class ToTensorOp(bufferization.ToTensorOp):
    def verify_(self) -> None:
        require(len(self.operands) == len(self.results) == 1, "expected one operand and one result")
        require(isinstance(self.operands[0].type, _BUFFER), "its operand must be a memref")
        _require_contents(self.results[0], self.operands[0])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        """LLVM 19 leaves the result's type out."""
        operand = parser.parse_unresolved_operand()
        entries = _parse_flags(parser) | parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        buffer: Any = parser.parse_type()
        type_ = parser.parse_type() if parser.parse_optional_keyword("to") else _tensor_like(buffer)
        return create_parsed(cls, [parser.resolve_operand(operand, buffer)], [type_], entries)


class _ToBuffer(IRDLOperation):
    """xDSL's refuses a buffer that has a layout."""

    tensor = operand_def(TensorType | UnrankedTensorType)
    memref = result_def(_BUFFER)
    read_only = opt_prop_def(UnitAttr)
    assembly_format = (
        "$tensor (`read_only` $read_only^)? attr-dict `:` type($tensor) `to` type($memref)"
    )


class _LikeBuffer(bufferization.TensorFromMemRefConstraint):
    """Infers the tensor's type from the buffer's, without ruling out a layout."""

    def verify(self, attr: Attribute, constraint_context: Any) -> None:
        require(isinstance(attr, TensorType), f"expected a tensor, but got {attr}")


@irdl_op_definition
class ToMemRefOp(IRDLOperation):
    """LLVM 19's name for `to_buffer`."""

    name = "bufferization.to_memref"
    T: ClassVar = VarConstraint("T", MemRefType.constr())
    tensor = operand_def(_LikeBuffer(T))
    memref = result_def(T)
    read_only = opt_prop_def(UnitAttr)
    assembly_format = "$tensor (`read_only` $read_only^)? attr-dict `:` type($memref)"


ToBufferOp = define_op("bufferization.to_buffer", _ToBuffer, bufferization.Bufferization)
MemRef = extended(
    memref.MemRef,
    [
        ReshapeOp,
        define_op("memref.global", _Global, memref.MemRef),
        _with_syntax(memref.CastOp, "$source attr-dict `:` type($source) `to` type($dest)"),
        _with_syntax(
            memref.CopyOp,
            "$source `,` $destination attr-dict `:` type($source) `to` type($destination)",
            verify_=_verify_copy,
        ),
        _with_syntax(
            memref.ExtractAlignedPointerAsIndexOp,
            "$source `:` type($source) `->` type($aligned_pointer) attr-dict",
        ),
    ],
)
Bufferization = extended(
    bufferization.Bufferization,
    [
        DeallocOp,
        ToMemRefOp,
        ToTensorOp,
        ToBufferOp,
        MaterializeInDestinationOp,
        define_op("bufferization.clone", _Clone, bufferization.Bufferization),
    ],
)
