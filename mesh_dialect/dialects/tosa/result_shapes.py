"""What each tosa op demands of its operands, and the shape of its result."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.definitions import (
    require,
    require_dimension,
    require_permutation,
    require_shape,
    show,
    sizes_of,
    total,
)
from mesh_dialect.dialects.elements import bit_width, is_float, stored_element
from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.tosa.parameters import is_bilinear, known_list, rescaling_of, resized
from mesh_dialect.ir.types import element_of, known_product

Sizes = Sequence[int | None]


def _agreed(sizes: Sizes, what: str) -> int | None:
    known = set(sizes) - {None}
    require(len(known) < 2, f"its operands disagree on {what}: {show(sizes)}")
    return known.pop() if known else None


def _ranked(value: SSAValue, rank: int, role: str) -> Sizes:
    require_shape(value, [None] * rank, role)
    return sizes_of(value)


def _axis(op: Operation) -> tuple[list[int | None], int]:
    shape, axis = list(sizes_of(op.operands[0])), integer(op, "axis")
    require_dimension(axis, len(shape))
    return shape, axis


def _sized_list(op: Operation, name: str, operand: int, length: int) -> Sizes:
    values = known_list(op, name, op.operands[operand:])
    if values is None:
        return [None] * length
    require(len(values) == length, f"its {name} must be {length} integers")
    return values


def _or_unknown(sizes: Sizes) -> Sizes:
    """-1 stands for a size that is inferred, and LLVM 19 also writes MLIR's own sentinel."""
    return [None if size in (-1, -(2**63)) else size for size in sizes]


def same(op: Operation) -> Sizes:
    return sizes_of(op.operands[0])


def broadcast(op: Operation) -> Sizes:
    shapes = [sizes_of(value) for value in op.operands[: 2 if op.name == "tosa.mul" else 3]]
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return [
        1 if set(sizes) == {1} else _agreed([s for s in sizes if s != 1], f"dimension {dimension}")
        for dimension, sizes in enumerate(columns)
    ]


def reduce(op: Operation) -> Sizes:
    shape, axis = _axis(op)
    shape[axis] = 1
    return shape


def argmax(op: Operation) -> Sizes:
    shape, axis = _axis(op)
    del shape[axis]
    return shape


def reverse(op: Operation) -> Sizes:
    return _axis(op)[0]


def concat(op: Operation) -> Sizes:
    first, axis = _axis(op)
    shapes = [_ranked(value, len(first), "operand") for value in op.operands]
    return [
        total(sizes) if dimension == axis else _agreed(sizes, f"dimension {dimension}")
        for dimension, sizes in enumerate(zip(*shapes, strict=True))
    ]


def reshape(op: Operation) -> Sizes:
    source, result = sizes_of(op.operands[0]), sizes_of(op.results[0])
    stated = _or_unknown(_sized_list(op, "new_shape", 1, len(result)))
    if None not in source:
        target = [r if s is None else s for s, r in zip(stated, result, strict=True)]
        count, known = known_product(source), known_product(target)
        fits = count % known == 0 if None in target and known else count == known
        require(fits, f"{count} elements do not make shape {show(target)}")
    return stated


def transpose(op: Operation) -> Sizes:
    shape = sizes_of(op.operands[0])
    order = [entry for entry in _sized_list(op, "perms", 1, len(shape)) if entry is not None]
    require(len(order) == len(shape), "its permutation must be a constant")
    require_permutation(order, len(shape))
    return [shape[dimension] for dimension in order]


def slice_(op: Operation) -> Sizes:
    shape = sizes_of(op.operands[0])
    starts = _sized_list(op, "start", 1, len(shape))
    sizes = _or_unknown(_sized_list(op, "size", 2, len(shape)))
    for dimension, (extent, start, size) in enumerate(zip(shape, starts, sizes, strict=True)):
        inside = (start or 0) >= 0 and (extent is None or (start or 0) + (size or 0) <= extent)
        require(inside, f"the slice leaves dimension {dimension}, of size {extent}")
    return sizes


def tile(op: Operation) -> Sizes:
    shape = sizes_of(op.operands[0])
    multiples = _or_unknown(_sized_list(op, "multiples", 1, len(shape)))
    return [
        None if size is None or times is None else size * times
        for size, times in zip(shape, multiples, strict=True)
    ]


def pad(op: Operation) -> Sizes:
    shape = sizes_of(op.operands[0])
    margins = _or_unknown(_sized_list(op, "padding", 1, 2 * len(shape)))
    require(all((margin or 0) >= 0 for margin in margins), "its padding cannot be negative")
    return [total(parts) for parts in zip(margins[::2], shape, margins[1::2], strict=True)]


def gather(op: Operation) -> Sizes:
    batch, _, channels = _ranked(op.operands[0], 3, "table")
    index_batch, width = _ranked(op.operands[1], 2, "indices")
    return _agreed([batch, index_batch], "the batch"), width, channels


def scatter(op: Operation) -> Sizes:
    require_shape(op.operands[2], gather(op), "update")
    return same(op)


def matmul(op: Operation) -> Sizes:
    left, right = (_ranked(value, 3, "operand") for value in op.operands[:2])
    _agreed([left[2], right[1]], "the contracted size")
    return _agreed([left[0], right[0]], "the batch"), left[1], right[2]


def _biased(op: Operation, channels: int | None) -> int | None:
    (count,) = _ranked(op.operands[2], 1, "bias")
    return channels if count == 1 else _agreed([channels, count], "the output channels")


def fully_connected(op: Operation) -> Sizes:
    left, weights = (_ranked(value, 2, "operand") for value in op.operands[:2])
    _agreed([left[1], weights[1]], "the input channels")
    return left[0], _biased(op, weights[0])


def _slide(op: Operation, image: Sizes, window: Sizes) -> list[int | None]:
    """How many places a window takes in each spatial dimension."""
    count = len(image)
    margins, strides = ints(op, "pad"), ints(op, "stride")
    dilations = ints(op, "dilation", (1,) * count)
    require(len(margins) == 2 * count and min(margins) >= 0, f"it needs {2 * count} pads from 0 up")
    for name, values in (("strides", strides), ("dilations", dilations), ("window sizes", window)):
        positive = all(value is None or value > 0 for value in values)
        require(len(values) == count and positive, f"it needs {count} {name} above 0")
    return [
        None
        if size is None or (width := window[d]) is None
        else (size + sum(margins[2 * d : 2 * d + 2]) - (width - 1) * dilations[d] - 1) // strides[d]
        + 1
        for d, size in enumerate(image)
    ]


def convolution(op: Operation) -> Sizes:
    rank = 5 if op.name == "tosa.conv3d" else 4
    image, weights = _ranked(op.operands[0], rank, "input"), _ranked(op.operands[1], rank, "weight")
    _agreed([image[-1], weights[-1]], "the input channels")
    return image[0], *_slide(op, image[1:-1], weights[1:-1]), _biased(op, weights[0])


def depthwise_convolution(op: Operation) -> Sizes:
    image, weights = _ranked(op.operands[0], 4, "input"), _ranked(op.operands[1], 4, "weight")
    channels, multiplier = _agreed([image[3], weights[2]], "the input channels"), weights[3]
    outputs = None if channels is None or multiplier is None else channels * multiplier
    return image[0], *_slide(op, image[1:3], weights[:2]), _biased(op, outputs)


def transposed_convolution(op: Operation) -> Sizes:
    image, weights = _ranked(op.operands[0], 4, "input"), _ranked(op.operands[1], 4, "weight")
    _agreed([image[3], weights[3]], "the input channels")
    margins, strides, taps = ints(op, "out_pad"), ints(op, "stride"), weights[1:3]
    require(len(margins) == 4, "its out_pad must be 4 integers")
    require(len(strides) == 2 and min(strides) > 0, "it needs 2 strides above 0")
    require(all(taps), "its weights need a known height and width above 0")
    spatial = [
        size and total([(size - 1) * strides[d], taps[d], *margins[2 * d : 2 * d + 2]])
        for d, size in enumerate(image[1:3])
    ]
    stated = _or_unknown(ints(op, "out_shape", (-1,) * 4))
    require_shape(op.results[0], stated)
    return image[0], *spatial, _biased(op, weights[0])


def pool(op: Operation) -> Sizes:
    image = _ranked(op.operands[0], 4, "input")
    return image[0], *_slide(op, image[1:3], ints(op, "kernel")), image[3]


def rescale(op: Operation) -> Sizes:
    shape, scaling = same(op), rescaling_of(op)
    source, result = (bit_width(element_of(value)) for value in (op.operands[0], op.results[0]))
    require(source <= 48 and result <= 32, "it takes up to 48 bits, and gives up to 32")
    require(result < 32 or not scaling.writes_unsigned, "an unsigned result has at most 16 bits")
    require(integer(op, "scale32") or not scaling.rounds_twice, "double rounding needs scale32")
    require(shape or not scaling.per_channel, "per_channel needs a dimension of channels")
    channels = shape[-1] if scaling.per_channel else 1
    for number, name in enumerate(("multiplier", "shift"), 1):
        if op.operands[1:]:
            require_shape(op.operands[number], [channels], name)
        else:
            require(channels in (None, len(ints(op, name))), f"its {name} must list {channels}")
    return shape


def table(op: Operation) -> Sizes:
    widths = [bit_width(element_of(value)) for value in (*op.operands, *op.results)]
    require(widths in ([8, 8, 8], [16, 16, 32]), "it maps i8 to i8, or i16 to i32 by i16 entries")
    require_shape(op.operands[1], [256 if widths[0] == 8 else 513], "table")
    return same(op)


def resize(op: Operation) -> Sizes:
    image = _ranked(op.operands[0], 4, "input")
    source, result = stored_element(op.operands[0]), stored_element(op.results[0])
    if is_bilinear(op) and not is_float(source):
        widens = not is_float(result) and bit_width(source) < bit_width(result)
        require(widens, "interpolating integers gives wider integers")
    else:
        require(source == result, "it changes the element type")
    scale = _sized_list(op, "scale", 1, 4)
    offset = _sized_list(op, "offset", 2, 2)
    border = _sized_list(op, "border", 3, 2)
    require(all(entry is None or entry > 0 for entry in scale), "its scale must be above 0")
    require(0 not in image[1:3], "its image is empty")
    lists: Any = zip(image[1:3], scale[::2], scale[1::2], offset, border, strict=True)
    spatial = [None if None in own else resized(*own) for own in lists]
    # LLVM 19 does not hold the result to the border, and its lowering reads only the result's type.
    stated = _ranked(op.results[0], 4, "result")[1:3]
    return image[0], *(spatial if op.operands[1:] and 1 not in image[1:3] else stated), image[3]
