"""tosa ops in LLVM 19's spelling become LLVM 22's. Mostly, attributes turn into operands."""

from collections.abc import Callable, Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import (
    AnyFloat,
    BoolAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    IndexType,
    IntegerType,
    ModuleOp,
    TensorType,
    f32,
    i8,
    i16,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.dense import from_array, scalar_attr, splat, splat_value
from mesh_dialect.dialects.elements import bit_width, integer_range, stored_element
from mesh_dialect.dialects.properties import constant_of, integer, ints, keyword_of
from mesh_dialect.dialects.tosa import result_shapes
from mesh_dialect.dialects.tosa.dialect import KEYWORDS, ShapeType
from mesh_dialect.dialects.tosa.parameters import rescaling_of, rounds_twice, zero_points
from mesh_dialect.dialects.tosa.table import OPS
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import element_of, shape_of, tensor_type, with_shape
from mesh_dialect.sharding.sharding import REPLICATED

_RENAMED = {"tosa.int_div": "tosa.intdiv", "tosa.reduce_prod": "tosa.reduce_product"}
_BROADCASTING = {
    f"tosa.{name}" for name, op in OPS.items() if op.result_shape is result_shapes.broadcast
}


class _Upgrade:
    """One op's new name, operands and properties, and the ops that they need before it."""

    def __init__(self, ctx: Context, op: Operation) -> None:
        self.ctx, self.op = ctx, op
        self.name = _RENAMED.get(op.name, op.name)
        self.operands, self.properties = list(op.operands), dict(op.properties)

    def emit(
        self, name: str, operands: Sequence[SSAValue], type_: Attribute, **properties: Attribute
    ) -> SSAValue:
        create = self.ctx.get_op(name).create
        return self.insert(create(operands=operands, result_types=[type_], properties=properties))

    def insert(self, new: Operation) -> SSAValue:
        new.location = self.op.location
        Rewriter.insert_op(new, InsertPoint.before(self.op))
        return new.results[0]

    def number(self, value: int, element: Attribute) -> SSAValue:
        return self.constant(splat(value, tensor_type((1,), stored_element(element))))

    def constant(self, values: DenseIntOrFPElementsAttr) -> SSAValue:
        number = self.emit("tosa.const", [], values.type, values=values)
        users = (use.operation for use in self.op.results[0].uses)
        if annotation := next((op for op in users if isinstance(op, ShardOp)), None):
            # Upstream's partitioner crashes unless all of an annotated op's tensors are annotated.
            for for_users in (False, True):
                whole = ShardOp(number, Placement(annotation.placement.mesh, REPLICATED), for_users)
                number = self.insert(whole)
        return number

    def shape(self, sizes: Sequence[int | None]) -> SSAValue:
        return self.listed([-1 if size is None else max(size, -1) for size in sizes])

    def listed(self, known: Sequence[int]) -> SSAValue:
        values = from_array(known, TensorType(IndexType(), [len(known)]))
        return self.emit("tosa.const_shape", [], ShapeType(len(known)), values=values)

    def reshape(self, value: SSAValue, shape: Sequence[int | None]) -> SSAValue:
        if list(shape).count(None) > 1:
            message = f"LLVM 22 needs a reshape for this {self.op.name}, which allows one `?` size"
            raise MeshError(message, self.op)
        type_ = with_shape(value.type, tuple(shape))
        return self.emit("tosa.reshape", [value, self.shape(shape)], type_)

    def zero_points(self) -> list[int]:
        """Takes them out of the properties. They are 0 if the op has none."""
        self.properties.pop("quantization_info", None)
        first = zero_points(self.op, (), "input_zp", "a_zp")
        second = zero_points(self.op, (), "weight_zp", "b_zp", "output_zp")
        return [sum(first), sum(second)]  # An op has one name of each list.

    def constant_list(self, value: SSAValue) -> list[int]:
        if (array := constant_of(value)) is None:
            raise MeshError(f"LLVM 22's {self.op.name} takes a constant list only", self.op)
        return array.ravel().tolist()

    def finish(self) -> None:
        op = self.op
        if (self.name, self.operands, self.properties) == (op.name, [*op.operands], op.properties):
            return
        type_ = op.results[0].type
        if op.name == "tosa.fully_connected":
            rows, columns = shape_of(type_)
            image_type = with_shape(type_, (rows, 1, 1, columns))
            result = self.emit(self.name, self.operands, image_type, **self.properties)
            result = self.reshape(result, (rows, columns))
        else:
            result = self.emit(self.name, self.operands, type_, **self.properties)
        assert isinstance(result.owner, Operation)
        result.owner.attributes, result.name_hint = op.attributes, op.results[0].name_hint
        former = dict.fromkeys(value.owner for value in op.operands)
        Rewriter.replace_op(op, [], [result])
        for owner in former:
            if (
                isinstance(owner, Operation)
                and owner.name == "tosa.const"
                and not owner.results[0].uses
            ):
                Rewriter.erase_op(owner)


def _const(new: _Upgrade) -> None:
    if "value" in new.properties:
        new.properties["values"] = new.properties.pop("value")


def _mul(new: _Upgrade) -> None:
    if len(new.operands) == 2:
        new.properties.pop("shift", None)
        new.operands.append(new.number(integer(new.op, "shift", 0), i8))


def _unary_zero_points(new: _Upgrade) -> None:
    if len(new.operands) == 1:
        element = element_of(new.operands[0])
        new.operands += [new.number(zero, element) for zero in new.zero_points()]


def _binary_zero_points(new: _Upgrade) -> None:
    elements = map(element_of, new.operands[:2])
    new.operands += list(map(new.number, new.zero_points(), elements))


def _matmul(new: _Upgrade) -> None:
    if len(new.operands) == 2:
        _binary_zero_points(new)


def _convolution(new: _Upgrade) -> None:
    if len(new.operands) == 3:
        _binary_zero_points(new)
        result = stored_element(new.op.results[0])
        is_narrow_float = (
            isinstance(result, AnyFloat) and bit_width(element_of(new.operands[0])) == 16
        )
        new.properties["acc_type"] = f32 if is_narrow_float else result


def _fully_connected(new: _Upgrade) -> None:
    """LLVM 22 has none. It is a convolution of one pixel."""
    new.name = "tosa.conv2d"
    for number, value in enumerate(new.operands[:2]):
        rows, columns = shape_of(value)
        new.operands[number] = new.reshape(value, (rows, 1, 1, columns))
    for name, values in {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1]}.items():
        new.properties[name] = DenseArrayBase.from_list(i64, values)
    _convolution(new)


def _clamp(new: _Upgrade) -> None:
    element = stored_element(new.operands[0])
    for end in ("min", "max") if "min_int" in new.properties else ():
        whole, real = (splat_value(new.properties.pop(f"{end}_{kind}")) for kind in ("int", "fp"))
        bound = real
        if isinstance(element, IntegerType):
            lowest, highest = integer_range(element)
            bound = min(max(whole, lowest), highest)
        new.properties[f"{end}_val"] = scalar_attr(bound, element)


def _lists_as_shapes(new: _Upgrade) -> None:
    for name in ("new_shape", "start", "size", "multiples"):
        if new.properties.pop(name, None) is not None:
            new.operands.append(new.shape(ints(new.op, name)))


def _transpose(new: _Upgrade) -> None:
    if len(new.operands) == 2:
        order = new.constant_list(new.operands.pop())
        new.properties["perms"] = DenseArrayBase.from_list(i32, order)


def _pad(new: _Upgrade) -> None:
    source, margins, *given = new.operands
    if isinstance(margins.type, ShapeType):
        return
    zero = new.zero_points()[0]
    fill = new.reshape(given[0], (1,)) if given else new.number(zero, element_of(source))
    new.operands = [source, new.shape(new.constant_list(margins)), fill]


def _keywords(new: _Upgrade) -> None:
    for key in KEYWORDS.keys() & new.properties.keys():
        new.properties[key] = KEYWORDS[key][keyword_of(new.properties[key])]


def _rounding(new: _Upgrade) -> None:
    if new.properties.pop("double_round", None) is not None:
        mode = "DOUBLE_ROUND" if rounds_twice(new.op) else "SINGLE_ROUND"
        new.properties["rounding_mode"] = KEYWORDS["rounding_mode"][mode]
    _keywords(new)


def _rescale(new: _Upgrade) -> None:
    op = new.op
    _rounding(new)
    if len(new.operands) > 1:
        return
    for name, element in (("multiplier", i32 if integer(op, "scale32") else i16), ("shift", i8)):
        del new.properties[name]
        values = ints(op, name)
        new.operands.append(new.constant(from_array(values, tensor_type((len(values),), element))))
    for name, value in (("input_zp", op.operands[0]), ("output_zp", op.results[0])):
        del new.properties[name]
        new.operands.append(new.number(integer(op, name), element_of(value)))
    scaling = rescaling_of(op)
    new.properties["input_unsigned"] = BoolAttr.from_bool(scaling.reads_unsigned)
    new.properties["output_unsigned"] = BoolAttr.from_bool(scaling.writes_unsigned)


def _resize(new: _Upgrade) -> None:
    _keywords(new)
    if len(new.operands) > 1:
        return
    op = new.op
    scale, offset, border = (list(ints(op, name)) for name in ("scale", "offset", "border"))
    sizes = zip(shape_of(op.operands[0])[1:3], shape_of(op.results[0])[1:3], strict=True)
    for i, (size, count) in enumerate(sizes):
        if size and count:  # LLVM 22 demands the border that gives the result's size exactly.
            border[i] = (count - 1) * scale[2 * i + 1] + offset[i] - (size - 1) * scale[2 * i]
    for name, values in {"scale": scale, "offset": offset, "border": border}.items():
        del new.properties[name]
        new.operands.append(new.listed(values))


def _equalize_ranks(new: _Upgrade) -> None:
    rank = len(shape_of(new.op.results[0]))
    for number, value in enumerate(new.operands[: 2 if new.name == "tosa.mul" else 3]):
        if missing := rank - len(shape_of(value)):
            new.operands[number] = new.reshape(value, (1,) * missing + shape_of(value))


_UPGRADES: dict[str, Callable[[_Upgrade], None]] = {
    "tosa.apply_scale": _rounding,
    "tosa.avg_pool2d": _unary_zero_points,
    "tosa.clamp": _clamp,
    "tosa.const": _const,
    "tosa.conv2d": _convolution,
    "tosa.conv3d": _convolution,
    "tosa.depthwise_conv2d": _convolution,
    "tosa.fully_connected": _fully_connected,
    "tosa.matmul": _matmul,
    "tosa.mul": _mul,
    "tosa.negate": _unary_zero_points,
    "tosa.pad": _pad,
    "tosa.rescale": _rescale,
    "tosa.resize": _resize,
    "tosa.reshape": _lists_as_shapes,
    "tosa.slice": _lists_as_shapes,
    "tosa.tile": _lists_as_shapes,
    "tosa.transpose": _transpose,
}


def upgrade_tosa(ctx: Context, module: ModuleOp) -> None:
    for op in [op for op in module.walk() if op.name.startswith("tosa.")]:
        new = _Upgrade(ctx, op)
        if op.name in _BROADCASTING:
            _equalize_ranks(new)
        if op.name in _UPGRADES:
            _UPGRADES[op.name](new)
        new.finish()
