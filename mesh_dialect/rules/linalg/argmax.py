"""argmax and argmin as PyTorch exports them: a running best value, and its index beside it."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineMap

from mesh_dialect.descriptions.registry import scalar_function
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.linalg.structured import Structured, projection
from mesh_dialect.dialects.properties import integer
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.rules.linalg.body import combiner_kind, yielded
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.rule import Mask, Rule, Statistic
from mesh_dialect.sharding.reduction import Reduction

_STRICTLY_BETTER = {"GT": Reduction.MAX, "LT": Reduction.MIN}


def _producer(value: SSAValue, name: str) -> Operation | None:
    return value.owner if isinstance(value.owner, Operation) and value.owner.name == name else None


def _match(nest: Structured, loop: int) -> tuple[Operation, Operation, Operation] | None:
    """The combiner, the comparison and the cast of the index."""
    if len(nest.inputs) != 1 or len(nest.outputs) != 2 or len(nest.body.ops) != 6:
        return None
    (element, best, index), (new_best, new_index) = nest.body.args, yielded(nest.body)
    select, combiner = _producer(new_index, "arith.select"), new_best.owner
    if select is None or select.operands[2] is not index or not isinstance(combiner, Operation):
        return None
    compare, cast = select.operands[0].owner, _producer(select.operands[1], "arith.index_cast")
    counter = cast and _producer(cast.operands[0], "linalg.index")
    if not cast or not counter or integer(counter, "dim") != loop:
        return None
    if not isinstance(compare, Operation) or list(compare.operands) != [element, best]:
        return None
    test = scalar_function(compare)
    if test is None or test.function.name != "compare" or test.signedness == "unsigned":
        return None
    directions, *negated = test.parameters
    kind = None if any(negated) else _STRICTLY_BETTER.get("".join(directions))
    combines = set(combiner.operands) == {element, best} and combiner_kind(combiner) == kind
    return (combiner, compare, cast) if kind and combines else None


def with_argmax(rule: Rule, nest: Structured) -> Rule | None:
    """`rule`, with devices gathering their candidates along the one reduced loop."""
    loops = [loop for loop, kind in enumerate(nest.iterators) if kind == "reduction"]
    rank = len(nest.iterators)
    if len(loops) != 1 or (found := _match(nest, loops[0])) is None:
        return None
    (loop,), (combiner, compare, cast) = loops, found
    if nest.maps[0] != AffineMap.identity(rank) or None in shape_of(nest.inputs[0]):
        return None
    rows = projection(rank, tuple(d for d in range(rank) if d != loop))
    if nest.maps[1:] != (rows, rows):
        return None

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, axes, (tile, start, first) = local.build, local.shares[loop], local.operands
        if not axes:
            return local.clone()

        # After a NaN the best value is NaN and the index stays, so the value at it goes along.
        offset = local.offset(loop, static_shape(tile)[loop])
        own = Block(arg_types=[*map(element_of, (tile, start, start, first))])
        with build.inside(own):
            element, best, at_index, index = own.args
            better = build.like(compare, element, best)
            here = build.like(cast, build.index(build.plus(build.loop_index(loop), offset)))
            chosen = build.select(better, element, at_index), build.select(better, here, index)
            build.add(YieldOp(build.like(combiner, element, best), *chosen))
        maps = [nest.maps[0], rows, rows, rows]
        results = build.generic([tile], [start, start, first], maps, nest.iterators, own).results
        candidates = [build.all_stack(result, axes, loop) for result in results]
        joint = Block(arg_types=[*map(element_of, (*candidates, start, first))])
        with build.inside(joint):
            their_best, at_index, their_index, best, index = joint.args
            index = build.select(build.like(compare, at_index, best), their_index, index)
            build.add(YieldOp(build.like(combiner, their_best, best), index))
        maps = [nest.maps[0]] * 3 + [rows] * 2
        return build.generic(candidates, [start, first], maps, nest.iterators, joint).results

    sizes = (byte_size(element_of(nest.outputs[i])) for i in (0, 0, 1))
    return replace(
        rule,
        reduced=frozenset(loops),
        masks=(Mask(0, combiner_kind(combiner) or Reduction.MAX),),
        exchanges=tuple(Statistic("all_gather", (loop,), 0, size) for size in sizes),
        static_hook=True,
        localize=localize,
    )
