"""Every tosa op that we know: its operands, its properties, and its result."""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import Operation

from mesh_dialect.dialects.tosa import result_shapes


class Spelling(NamedTuple):
    operands: str
    """A letter for each. `x`: the element type is the op's own, and all are alike. `b`: i1.
    `i`: integers. `1`: one element. `s`: a !tosa.shape. `t`: any tensor. `x+`: one or more."""
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


class OpSpec(NamedTuple):
    result_shape: Callable[[Operation], result_shapes.Sizes]
    result_element: str
    """One of the letters above."""
    spellings: tuple[Spelling, ...]
    """LLVM 19's first, where 22's differs."""
    elements: str = "any"
    """What `x` may be: "any", "float" or "integer"."""


_NAN = ("nan_mode",)
_QUANT = ("quantization_info",)
_UNSIGNED = ("input_unsigned", "output_unsigned")
_WINDOW = ("kernel", "pad", "stride")
_CONVOLUTION = (
    Spelling("xtt", ("dilation", "pad", "stride"), (*_QUANT, "local_bound")),
    Spelling("xtt11", ("acc_type", "dilation", "pad", "stride"), ("local_bound",)),
)


def _elementwise(names: str, spelling: Spelling, result: str, elements: str) -> dict[str, OpSpec]:
    return dict.fromkeys(
        names.split(), OpSpec(result_shapes.broadcast, result, (spelling,), elements)
    )


def _along_axis(names: str, operand: str, optional: tuple[str, ...] = ()) -> dict[str, OpSpec]:
    spec = OpSpec(result_shapes.reduce, operand, (Spelling(operand, ("axis",), optional),))
    return dict.fromkeys(names.split(), spec)


OPS: dict[str, OpSpec] = {
    **_elementwise("abs identity", Spelling("x"), "x", "any"),
    **_elementwise(
        "ceil cos erf exp floor log reciprocal rsqrt sigmoid sin tanh", Spelling("x"), "x", "float"
    ),
    **_elementwise("bitwise_not clz", Spelling("x"), "x", "integer"),
    **_elementwise("cast", Spelling("x"), "t", "any"),
    **_elementwise("add sub", Spelling("xx"), "x", "any"),
    **_elementwise("pow", Spelling("xx"), "x", "float"),
    **_elementwise("maximum minimum", Spelling("xx", (), _NAN), "x", "any"),
    **_elementwise("bitwise_and bitwise_or bitwise_xor", Spelling("xx"), "x", "integer"),
    **_elementwise("int_div intdiv", Spelling("xx"), "x", "integer"),
    **_elementwise("logical_left_shift logical_right_shift", Spelling("xx"), "x", "integer"),
    **_elementwise("arithmetic_right_shift", Spelling("xx", ("round",)), "x", "integer"),
    **_elementwise("equal greater greater_equal", Spelling("xx"), "b", "any"),
    **_elementwise("logical_not", Spelling("b"), "b", "any"),
    **_elementwise("logical_and logical_or logical_xor", Spelling("bb"), "b", "any"),
    **_elementwise("select", Spelling("bxx"), "x", "any"),
    "mul": OpSpec(result_shapes.broadcast, "t", (Spelling("xx", ("shift",)), Spelling("xx1"))),
    "negate": OpSpec(result_shapes.same, "x", (Spelling("x", (), _QUANT), Spelling("x11"))),
    "clamp": OpSpec(
        result_shapes.same,
        "x",
        (
            Spelling("x", ("max_fp", "max_int", "min_fp", "min_int")),
            Spelling("x", ("max_val", "min_val"), _NAN),
        ),
    ),
    **_along_axis("reduce_prod reduce_product reduce_sum", "x"),
    **_along_axis("reduce_max reduce_min", "x", _NAN),
    **_along_axis("reduce_all reduce_any", "b"),
    "argmax": OpSpec(result_shapes.argmax, "i", (Spelling("x", ("axis",), _NAN),)),
    "concat": OpSpec(result_shapes.concat, "x", (Spelling("x+", ("axis",)),)),
    "reverse": OpSpec(result_shapes.reverse, "x", (Spelling("x", ("axis",)),)),
    "reshape": OpSpec(result_shapes.reshape, "x", (Spelling("x", ("new_shape",)), Spelling("xs"))),
    "transpose": OpSpec(result_shapes.transpose, "x", (Spelling("xi"), Spelling("x", ("perms",)))),
    "slice": OpSpec(result_shapes.slice_, "x", (Spelling("x", ("size", "start")), Spelling("xss"))),
    "tile": OpSpec(result_shapes.tile, "x", (Spelling("x", ("multiples",)), Spelling("xs"))),
    "pad": OpSpec(
        result_shapes.pad,
        "x",
        (Spelling("xi", (), _QUANT), Spelling("xi1", (), _QUANT), Spelling("xs1")),
    ),
    "gather": OpSpec(result_shapes.gather, "x", (Spelling("xi"),)),
    "scatter": OpSpec(result_shapes.scatter, "x", (Spelling("xix"),)),
    "matmul": OpSpec(result_shapes.matmul, "t", (Spelling("xt", (), _QUANT), Spelling("xt11"))),
    "fully_connected": OpSpec(result_shapes.fully_connected, "t", (Spelling("xtt", (), _QUANT),)),
    "conv2d": OpSpec(result_shapes.convolution, "t", _CONVOLUTION),
    "conv3d": OpSpec(result_shapes.convolution, "t", _CONVOLUTION),
    "depthwise_conv2d": OpSpec(result_shapes.depthwise_convolution, "t", _CONVOLUTION),
    "transpose_conv2d": OpSpec(
        result_shapes.transposed_convolution,
        "t",
        (
            Spelling("xtt", ("out_pad", "out_shape", "stride"), (*_QUANT, "local_bound")),
            Spelling("xtt11", ("acc_type", "out_pad", "stride"), ("local_bound",)),
        ),
    ),
    "rescale": OpSpec(
        result_shapes.rescale,
        "i",
        (
            Spelling(
                "i",
                (
                    "double_round",
                    "input_zp",
                    "multiplier",
                    "output_zp",
                    "per_channel",
                    "scale32",
                    "shift",
                ),
                _UNSIGNED,
            ),
            Spelling("iii11", (*_UNSIGNED, "per_channel", "rounding_mode", "scale32")),
        ),
    ),
    "table": OpSpec(result_shapes.table, "i", (Spelling("ii"),)),
    "resize": OpSpec(
        result_shapes.resize,
        "t",
        (Spelling("x", ("border", "mode", "offset", "scale")), Spelling("xsss", ("mode",))),
    ),
    "max_pool2d": OpSpec(result_shapes.pool, "x", (Spelling("x", _WINDOW, _NAN),)),
    "avg_pool2d": OpSpec(
        result_shapes.pool,
        "x",
        (Spelling("x", ("acc_type", *_WINDOW), _QUANT), Spelling("x11", ("acc_type", *_WINDOW))),
    ),
}
