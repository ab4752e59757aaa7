"""Running sums, products and extremes, which JAX writes as a window as long as the dimension."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.descriptions.arithmetic import Reduce, Window
from mesh_dialect.descriptions.base import plain
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.stablehlo.windows import Slide
from mesh_dialect.ir.types import element_of, is_dynamic, shape_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.scalars import neutral_element
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.reductions import body_kinds
from mesh_dialect.rules.registry import Constants
from mesh_dialect.rules.rule import Mask, Rule, Statistic


def _running(size: int, backwards: bool, beyond: int = 0) -> Slide:
    """With `beyond` = 1, there is one more result, in which no row counts."""
    margin = size - 1 + beyond
    return Slide(size, 1, 0 if backwards else margin, margin if backwards else 0, 1, 1)


def running_rule(op: Operation, window: Window, constants: Constants) -> Rule | None:
    """Each device scans its tile, and combines it with the totals of the devices before it."""
    body = window.inner.combiner if isinstance(window.inner, Reduce) else None
    if (
        not isinstance(body, Block)
        or len(window.slides) != 1
        or is_dynamic((*op.operands, *op.results))
    ):
        return None
    ((d, slide),), shape = window.slides.items(), static_shape(op.operands[0])
    backwards, element, kinds = slide.low == 0, element_of(op.results[0]), body_kinds(body)
    if (
        slide != _running(shape[d], backwards)
        or len(kinds) != 1
        or element_of(op.operands[0]) != element
    ):
        return None
    if not kinds[0].is_idempotent:  # Then the start counts once for each row of padding.
        start = constants.of(op.operands[1])
        if start is None or start != neutral_element(kinds[0], element):
            return None

    def scan(local: LocalOp, value: SSAValue, beyond: int = 0) -> SSAValue:
        sizes = list(shape_of(value))
        rows = sizes[d] or 0
        slides, sizes[d] = {d: _running(rows, backwards, beyond)}, rows + beyond
        inner = local.on([value, local.operands[1]], tuple(sizes))
        return inner.encoded(replace(window, slides=slides))[0]

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, axes = local.build, local.shares[d]
        if not axes:
            return local.clone()
        own = scan(local, local.operands[0])
        total = build.slice(own, {d: (0 if backwards else (shape_of(own)[d] or 0) - 1, 1)})
        earlier = scan(local, build.all_gather(total, axes, d), beyond=1)
        offset = build.slice(earlier, {d: (build.plus(build.position(axes), int(backwards)), 1)})
        spread = build.map([own, offset], lambda _, number: number)
        return [build.elementwise(body, spread, own)]

    dimensions = plain(range(len(shape)))
    return Rule(
        (dimensions,),
        (dimensions,),
        masks=(Mask(0, kinds[0], reduced_only=False),) if backwards else (),
        in_blocks=frozenset([d]),
        exchanges=(Statistic("all_gather", (d,), 0, byte_size(element)),),
        whole=frozenset(range(len(shape)) if 0 in shape else ()),
        static=frozenset([d]),
        localize=localize,
    )
