"""Seeded tosa programs on integers, in LLVM 19's or LLVM 22's spelling."""

from typing import NamedTuple

import numpy as np
from partitioning import tensor

from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of, shape_of


class Value(NamedTuple):
    name: str
    shape: tuple
    element: str

    @property
    def type(self):
        return tensor(self.shape, self.element) if self.element else f"!tosa.shape<{self.shape[0]}>"


def array(values, element="i64"):
    return f"array<{element}: {', '.join(map(str, values))}>"


def boolean(value):
    return str(bool(value)).lower()


def full_range_inputs(function, seed=0):
    """Integers from all over their type's range."""
    rng = np.random.default_rng(seed)
    inputs = []
    for value in function.args:
        dtype = dtype_of(element_of(value))
        shape = [6 if size is None else size for size in shape_of(value)]
        if dtype.kind in "iu":
            inputs.append(
                rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
            )
        else:
            inputs.append(rng.normal(0, 4, shape).astype(dtype))
    return inputs


class Writer:
    """One seed gives programs that compute the same in both versions."""

    def __init__(self, version, seed):
        self.is_old = version == 19
        self.rng = np.random.default_rng(seed)
        self.lines = []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def op(self, name, operands, shape, element, attributes=""):
        result = Value(f"%{len(self.lines)}", tuple(shape), element)
        names = ", ".join(value.name for value in operands)
        types = ", ".join(value.type for value in operands)
        self.lines.append(
            f"{result.name} = tosa.{name} {names} {{{attributes}}} : ({types}) -> {result.type}"
        )
        return result

    def const(self, values, element, typed=None):
        values = np.asarray(values)
        result = Value(f"%{len(self.lines)}", values.shape, typed or element)
        literal = f"dense<{values.tolist()}> : {tensor(values.shape, element)}"
        key = "value" if self.is_old else "values"
        self.lines.append(
            f'{result.name} = "tosa.const"() <{{{key} = {literal}}}> : () -> {result.type}'
        )
        return result

    def shape(self, sizes):
        literal = f"values = dense<{list(map(int, sizes))}> : tensor<{len(sizes)}xindex>"
        return self.op("const_shape", [], [len(sizes)], "", literal)

    def rescale(self, x, element, shifts, points=(0, 0), per_channel=False, wide=True, twice=True):
        count = x.shape[-1] if per_channel else 1
        top = 31 if wide else 15
        multipliers = self.rng.integers(2 ** (top - 1), 2**top, count)
        shifts = self.rng.integers(*shifts, count)
        common = f"per_channel = {boolean(per_channel)}, scale32 = {boolean(wide)}"
        if self.is_old:
            attributes = (
                f"{common}, double_round = {boolean(twice)}, input_zp = {points[0]} : i32, "
                f"output_zp = {points[1]} : i32, multiplier = {array(multipliers, 'i32')}, "
                f"shift = {array(shifts, 'i8')}"
            )
            return self.op("rescale", [x], x.shape, element, attributes)
        operands = [x, self.const(multipliers, f"i{top + 1}"), self.const(shifts, "i8")]
        operands += [self.point(points[0], x.element), self.point(points[1], element)]
        attributes = (
            f"{common}, rounding_mode = {'DOUBLE' if twice else 'SINGLE'}_ROUND, "
            f"input_unsigned = {boolean(x.element[0] == 'u')}, "
            f"output_unsigned = {boolean(element[0] == 'u')}"
        )
        return self.op("rescale", operands, x.shape, element, attributes)

    def point(self, value, element):
        return self.const([value], element.removeprefix("!quant.uniform<").partition(":")[0])

    def table(self, x):
        if x.element == "i16":
            entries = self.const(self.rng.integers(-(2**15), 2**15, 513), "i16")
            return self.op("table", [x, entries], x.shape, "i32")
        entries = self.const(self.rng.integers(-128, 128, 256), "i8")
        return self.op("table", [x, entries], x.shape, x.element)

    def resize(self, x, element, mode, scale, offset, counts):
        border = [
            (counts[i] - 1) * scale[2 * i + 1] + offset[i] - (x.shape[i + 1] - 1) * scale[2 * i]
            for i in range(2)
        ]
        shape = x.shape[0], *counts, x.shape[3]
        if self.is_old:
            lists = f"scale = {array(scale)}, offset = {array(offset)}, border = {array(border)}"
            return self.op("resize", [x], shape, element, f'{lists}, mode = "{mode}"')
        lists = map(self.shape, (scale, offset, border))
        return self.op("resize", [x, *lists], shape, element, f"mode = {mode}")

    def reshape(self, x, shape):
        sizes = [-1 if size == "?" else size for size in shape]
        if self.is_old:
            return self.op("reshape", [x], shape, x.element, f"new_shape = {array(sizes)}")
        return self.op("reshape", [x, self.shape(sizes)], shape, x.element)

    def convolution(self, name, x, kernel, channels, stride, point, typed=None, total="i32"):
        """With TensorFlow's SAME padding."""
        taps = kernel[:2] if name == "depthwise_conv2d" else kernel[1:3]
        counts = [-(-size // stride) for size in x.shape[1:3]]
        margins = [
            (n - 1) * stride + k - size
            for n, k, size in zip(counts, taps, x.shape[1:3], strict=True)
        ]
        pad = [part for margin in margins for part in (margin // 2, margin - margin // 2)]
        weights = self.const(self.rng.integers(-127, 128, kernel), "i8", typed)
        operands = [x, weights, self.const(self.rng.integers(-999, 999, channels), total)]
        attributes = (
            f"dilation = {array([1, 1])}, pad = {array(pad)}, stride = {array([stride] * 2)}"
        )
        if self.is_old:
            attributes += (
                f", quantization_info = #tosa.conv_quant<input_zp = {point}, weight_zp = 0>"
            )
        else:
            attributes += f", acc_type = {total}"
            operands += [self.point(point, x.element), self.point(0, "i8")]
        return self.op(name, operands, (x.shape[0], *counts, channels), total, attributes)

    def clamp(self, x, low, high):
        bounds = f"min_val = {low} : i8, max_val = {high} : i8"
        if self.is_old:
            bounds = f"min_int = {low} : i64, max_int = {high} : i64, min_fp = 0.0 : f32, max_fp = 0.0 : f32"
        return self.op("clamp", [x], x.shape, x.element, bounds)

    def pool(self, name, x, point=None):
        attributes = f"kernel = {array([2, 2])}, pad = {array([0] * 4)}, stride = {array([2, 2])}"
        operands = [x]
        if point is not None:
            attributes += ", acc_type = i32"
            if self.is_old:
                attributes += f", quantization_info = #tosa.unary_quant<input_zp = {point}, output_zp = {point}>"
            else:
                operands += [self.point(point, "i8")] * 2
        batch, height, width, channels = x.shape
        return self.op(
            name, operands, (batch, height // 2, width // 2, channels), x.element, attributes
        )

    def function(self, name, x, result):
        body = "\n  ".join([*self.lines, f"return {result.name} : {result.type}"])
        return f"func.func @{name}({x.name}: {x.type}) -> {result.type} {{\n  {body}\n}}\n"


def random_rescale(version, seed, name="main"):
    w = Writer(version, seed)
    source = w.pick("i8", "i16", "i32", "i32", "ui8")
    target = w.pick("i8", "i16", "ui8") if source in ("i8", "i16") else w.pick("i8", "i16")
    target = w.pick(target, target, "i32") if source != "ui8" else target
    ranges = {"i8": (-128, 128), "ui8": (0, 256)}
    points = [w.rng.integers(*ranges.get(element, (0, 1))) for element in (source, target)]
    wide = w.pick(True, True, False)
    bits = [int(element.lstrip("ui")) for element in (source, target)]
    middle = (31 if wide else 15) + bits[0] - min(bits[1], 20)
    x = Value("%x", (5, 3, 7), source)
    shifts = max(middle - 2, 2), middle + 4
    y = w.rescale(
        x, target, shifts, points, w.pick(True, False), wide, wide and w.pick(True, False)
    )
    return w.function(name, x, y)


def random_table(version, seed, name="main"):
    w = Writer(version, seed)
    x = Value("%x", (5, 9, 7), ("i8", "i16")[seed % 2])
    return w.function(name, x, w.table(x))


def random_resize(version, seed, name="main"):
    w = Writer(version, seed)
    element = w.pick("f32", "f32", "f16", "i8", "i8")
    mode = w.pick("BILINEAR", "BILINEAR", "NEAREST_NEIGHBOR")
    x = Value("%x", (2, w.pick(1, 4, 7, 12), w.pick(1, 5, 6), 3), element)
    scale = w.rng.integers(1, 8, 4).tolist()
    offset = [int(w.rng.integers(-scale[2 * i] + 1, 2)) for i in range(2)]
    counts = [max(x.shape[i + 1] * scale[2 * i] // scale[2 * i + 1], 1) for i in range(2)]
    result = "i32" if (element, mode) == ("i8", "BILINEAR") else element
    return w.function(name, x, w.resize(x, result, mode, scale, offset, counts))


def wide_sums(version, seed, name="main"):
    """With activations of 16 bits, tosa sums and interpolates in 48."""
    w = Writer(version, seed)
    x = Value("%x", (2, 6, 5, 12), "i16")
    y = w.resize(x, "i48", "BILINEAR", [2, 1, 2, 1], [0, 0], [11, 9])
    y = w.rescale(y, "i16", (17, 18), wide=False, twice=False)
    y = w.convolution("conv2d", y, (4, 3, 3, 12), 4, 1, 0, total="i48")
    return w.function(name, x, w.rescale(y, "i16", (24, 27), (0, 0), True, False, False))


def cnn(version, batch=6, quantized_types=False, name="main"):
    """A MobileNet block with a residual, pools and an upsampling head, as TFLite's converter
    writes them. It ends by stripping the quantized types, unless it is asked to keep them."""
    w = Writer(version, 0)

    def int8(point):
        return f"!quant.uniform<i8:f32, 0.05:{point}>" if quantized_types else "i8"

    def layer(name, x, kernel, stride, points):
        axis, channels = (2, kernel[2]) if name == "depthwise_conv2d" else (0, kernel[0])
        scales = ", ".join(f"0.0{i + 1}" for i in range(channels))
        typed = (
            f"!quant.uniform<i8<-127:127>:f32:{axis}, {{{scales}}}>" if quantized_types else None
        )
        total = w.convolution(name, x, kernel, channels, stride, points[0], typed)
        return w.rescale(total, int8(points[1]), (38, 41), (0, points[1]), per_channel=True)

    x = Value("%x", (batch, 96, 8, 3), int8(-1))
    stem = w.clamp(layer("conv2d", x, (8, 3, 3, 3), 2, (-1, -28)), -28, 127)
    deep = w.clamp(layer("depthwise_conv2d", stem, (3, 3, 8, 1), 1, (-28, -9)), -9, 100)
    mixed = layer("conv2d", deep, (8, 1, 1, 8), 1, (-9, 4))
    terms = [w.rescale(y, "i32", (11, 12), (point, 0)) for y, point in ((stem, -28), (mixed, 4))]
    y = w.rescale(w.op("add", terms, stem.shape, "i32"), int8(-5), (51, 52), (0, -5))
    y = w.pool("max_pool2d", w.table(y))
    y = w.resize(y, "i32", "BILINEAR", [4, 2, 4, 2], [-1, -1], [48, 4])
    y = w.pool("avg_pool2d", w.rescale(y, int8(3), (35, 36), (0, 3)), 3)
    y = w.resize(y, y.element, "NEAREST_NEIGHBOR", [4, 2, 4, 2], [-1, -1], [48, 4])
    return w.function(name, x, layer("conv2d", y, (5, 3, 3, 8), 1, (3, 0)))


def split(text, devices, axes, result_axes=None):
    """One function whose first argument `%x` and whose one result are split alike."""
    head, body = text.split("{\n", 1)
    body, end = body.rsplit("return ", 1)
    result, result_type = end.split("\n")[0].split(" : ", 1)
    type_ = head.split("%x: ")[1].split(", %")[0].split(") ->")[0]
    return f"""mesh.mesh @m(shape = {devices})
{head.replace("%x:", "%whole:")}{{
  %x = mesh.shard %whole to <@m, {axes}> : {type_}
{body}%split = mesh.shard {result} to <@m, {result_axes or axes}> annotate_for_users : {result_type}
  return %split : {result_type}
}}
"""
