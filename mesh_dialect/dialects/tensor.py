"""xDSL's tensor, with the checks of shapes that it leaves out, and the ops that it lacks."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Self

from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IndexType,
    IntegerType,
    TensorType,
    UnitAttr,
    UnrankedTensorType,
    i64,
)
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.dialects.definitions import (
    create_parsed,
    extended,
    require,
    require_dimension,
    require_shape,
    require_types,
    show,
    sizes_of,
    total,
)
from mesh_dialect.dialects.elements import bit_width
from mesh_dialect.dialects.forall import ParallelInsertSliceOp
from mesh_dialect.dialects.packing import packing_ops
from mesh_dialect.dialects.properties import integer, ints, ints_in
from mesh_dialect.dialects.slices import static_slice_lists
from mesh_dialect.ir.syntax import parse_integers, print_parts
from mesh_dialect.ir.types import from_sentinels


def _elements_in(value: Any) -> Any:
    """Unlike `element_of`, this takes unranked tensors too."""
    return value.type.element_type


def _same_elements(op: Operation) -> None:
    require(
        _elements_in(op.operands[0]) == _elements_in(op.results[0]), "it changes the element type"
    )


def _product(sizes: Sequence[Any]) -> int | None:
    return None if None in sizes else prod(sizes)


def _check_groups(op: Any, collapsed: SSAValue, expanded: SSAValue) -> None:
    _same_elements(op)
    groups, sizes = [ints_in(group) or () for group in op.reassociation], sizes_of(expanded)
    if groups:
        listed = [dimension for group in groups for dimension in group]
        covers = all(groups) and listed == [*range(len(sizes))]
        require(covers, f"its groups must list the {len(sizes)} dimensions in order")
    else:
        require(set(sizes) <= {1}, "only dimensions of size 1 collapse to rank 0")
    merged = [_product([sizes[dimension] for dimension in group]) for group in groups]
    require_shape(collapsed, merged, "collapsed tensor")


def _check_expand(op: Any) -> None:
    _check_groups(op, op.src, op.result)
    stated = from_sentinels(ints(op, "static_output_shape"))
    require_shape(op.result, stated)
    require(stated.count(None) == len(op.dynamic_output_shape), "each ? needs a size operand")


def _check_slice(op: Operation, whole: SSAValue, part: SSAValue) -> None:
    require(_elements_in(whole) == _elements_in(part), "it changes the element type")
    shape = sizes_of(whole)
    lists = static_slice_lists(op)
    require(
        all(len(entries) == len(shape) for entries in lists),
        f"it needs {len(shape)} offsets, sizes and strides",
    )
    for dimension, (extent, offset, size, stride) in enumerate(zip(shape, *lists, strict=True)):
        require((offset or 0) >= 0 and (size or 0) >= 0, "offsets and sizes cannot be negative")
        if extent is not None and offset is not None and size and stride is not None:
            inside = offset < extent and 0 <= offset + (size - 1) * stride < extent
            require(inside, f"the slice leaves dimension {dimension}, of size {extent}")
    # The slice's type may drop dimensions of size 1.
    unmatched = list(sizes_of(part))
    for size in lists[1]:
        if unmatched and unmatched[0] == size:
            unmatched.pop(0)
        elif size != 1:
            unmatched.append(-1)
    if unmatched:
        raise VerifyException(f"a slice of sizes {show(lists[1])} cannot have type {part.type}")


def _check_body(op: Operation) -> None:
    """The body gives the element at each index."""
    block, result = op.regions[0].block, op.results[0]
    require_types(block.arg_types, [IndexType()] * len(sizes_of(result)), "the body's arguments")
    last = block.last_op
    require(isinstance(last, tensor.YieldOp), "its body must end with tensor.yield")
    require_types(last.operand_types if last else (), [_elements_in(result)], "the yielded values")


def _check_pad(op: Any) -> None:
    _same_elements(op)
    low, high = (from_sentinels(ints(op, name)) for name in ("static_low", "static_high"))
    shape = sizes_of(op.source)
    require(len(low) == len(high) == len(shape), f"it needs {len(shape)} low and high sizes")
    counts = (low.count(None), high.count(None))
    require(counts == (len(op.low), len(op.high)), "each dynamic size needs an operand")
    require_shape(op.result, [total(parts) for parts in zip(low, shape, high, strict=True)])
    _check_body(op)


def _check_reshape(op: Any) -> None:
    _same_elements(op)
    require_shape(op.shape, [len(sizes_of(op.result))], "shape")
    counts = {_product(sizes_of(op.source)), _product(sizes_of(op.result))} - {None}
    require(len(counts) < 2, "it changes the number of elements")


def _check_sizes(op: Any) -> None:
    count = op.results[0].type.get_shape().count(DYNAMIC_INDEX)
    require(count == len(op.operands), f"it needs {count} sizes, one for each ?")


def _check_indices(op: Any, whole: SSAValue) -> None:
    rank = len(sizes_of(whole))
    require(len(op.indices) == rank, f"it needs {rank} indices, but has {len(op.indices)}")


def _check_from_elements(op: Operation) -> None:
    count = _product(sizes_of(op.results[0]))
    require(count == len(op.operands), f"{len(op.operands)} elements do not fill its result")


def _checked(original: Any, check: Callable[[Any], None], *, instead: bool = False) -> Any:
    """`instead` drops xDSL's own check, where that refuses valid ops."""

    def verify_(op: Any) -> None:
        if instead:
            original.get_irdl_definition().verify(op)
        else:
            original.verify_(op)
        check(op)

    # xDSL's declarative parser looks for operands in the class itself, and not in its bases.
    fields = {key: value for key, value in vars(original).items() if not key.startswith("_")}
    fields |= {"verify_": verify_, "__module__": __name__}
    return type(original.__name__, (original,), fields)


class EmptyOp(tensor.EmptyOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        sizes = parser.parse_list(parser.Delimiter.PAREN, lambda: parser.parse_operand(IndexType()))
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls.create(operands=sizes, result_types=[parser.parse_type()], attributes=attributes)

    def print(self, printer: Printer) -> None:
        print_parts(printer, "(", self.operands, ")", self.attributes, " : ", self.tensor.type)


@irdl_op_definition
class BitcastOp(IRDLOperation):
    name = "tensor.bitcast"
    source = operand_def(TensorType)
    dest = result_def(TensorType)
    traits = traits_def(Pure())
    assembly_format = "$source attr-dict `:` type($source) `to` type($dest)"

    def verify_(self) -> None:
        require_shape(self.dest, sizes_of(self.source))
        widths = {bit_width(_elements_in(value)) for value in (self.source, self.dest)}
        require(len(widths) == 1, "it changes the width of the elements")


@irdl_op_definition
class GatherOp(IRDLOperation):
    """The last dimension of `indices` has an entry for each of `gather_dims`."""

    name = "tensor.gather"
    source = operand_def(TensorType)
    indices = operand_def(TensorType)
    result = result_def(TensorType)
    gather_dims = prop_def(DenseArrayBase.constr(i64))
    unique = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        uses = [parser.parse_unresolved_operand()]
        with parser.in_square_brackets():
            uses.append(parser.parse_unresolved_operand())
        parser.parse_keyword("gather_dims")
        with parser.in_parens():
            dimensions = DenseArrayBase.from_list(i64, parse_integers(parser))
        entries: dict[str, Any] = {"gather_dims": dimensions}
        if parser.parse_optional_keyword("unique"):
            entries["unique"] = UnitAttr()
        entries |= parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        signature = parser.parse_function_type()
        operands = parser.resolve_operands(uses, signature.inputs.data, start)
        return create_parsed(cls, operands, signature.outputs.data, entries)

    def print(self, printer: Printer) -> None:
        print_parts(printer, " ", self.source, "[", self.indices, "]")
        printer.print_string(f" gather_dims({list(ints(self, 'gather_dims'))})")
        print_parts(printer, "" if self.unique is None else " unique", self.attributes, " : ")
        printer.print_function_type(self.operand_types, self.result_types)

    def verify_(self) -> None:
        _same_elements(self)
        is_integer = isinstance(_elements_in(self.indices), IntegerType | IndexType)
        require(is_integer, "its indices must be integers")
        gathered = ints(self, "gather_dims")
        require(gathered and list(gathered) == sorted(set(gathered)), "its gather_dims must rise")
        shape, listed = sizes_of(self.source), sizes_of(self.indices)
        for dimension in gathered:
            require_dimension(dimension, len(shape))
        require(listed[-1:] == (len(gathered),), f"each index needs {len(gathered)} entries")
        if len(sizes_of(self.result)) == len(listed) - 1 + len(shape):
            piece = [1 if d in gathered else size for d, size in enumerate(shape)]
        else:
            piece = [size for d, size in enumerate(shape) if d not in gathered]
        require_shape(self.result, [*listed[:-1], *piece])


@irdl_op_definition
class GenerateOp(IRDLOperation):
    name = "tensor.generate"
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(Pure())
    assembly_format = "$sizes $body attr-dict `:` type($result)"

    def verify_(self) -> None:
        _check_sizes(self)
        _check_body(self)


@irdl_op_definition
class RankOp(IRDLOperation):
    name = "tensor.rank"
    source = operand_def(TensorType | UnrankedTensorType)
    result = result_def(IndexType)
    traits = traits_def(Pure())
    assembly_format = "$source attr-dict `:` type($source)"


Tensor = extended(
    tensor.Tensor,
    [
        BitcastOp,
        GatherOp,
        GenerateOp,
        RankOp,
        *packing_ops("tensor"),
        _checked(EmptyOp, _check_sizes),
        _checked(tensor.CastOp, _same_elements),
        _checked(tensor.CollapseShapeOp, lambda op: _check_groups(op, op.result, op.src)),
        _checked(
            tensor.ConcatOp,
            lambda op: require_dimension(integer(op, "dim"), len(sizes_of(op.result))),
        ),
        _checked(tensor.ExpandShapeOp, _check_expand, instead=True),
        _checked(tensor.ExtractOp, lambda op: _check_indices(op, op.tensor)),
        _checked(tensor.ExtractSliceOp, lambda op: _check_slice(op, op.source, op.result)),
        _checked(tensor.FromElementsOp, _check_from_elements),
        _checked(tensor.InsertOp, lambda op: _check_indices(op, op.dest)),
        _checked(tensor.InsertSliceOp, lambda op: _check_slice(op, op.dest, op.source)),
        _checked(ParallelInsertSliceOp, lambda op: _check_slice(op, op.dest, op.source)),
        _checked(tensor.PadOp, _check_pad, instead=True),
        _checked(tensor.ReshapeOp, _check_reshape, instead=True),
    ],
)
