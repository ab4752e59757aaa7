"""The rewrites. Each looks at one collective, and returns the collectives to look at again."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.elements import is_float, is_tiny_float
from mesh_dialect.ir import collectives as ops
from mesh_dialect.ir.canonicalization import moves_nothing
from mesh_dialect.ir.cause import read_cause
from mesh_dialect.ir.collective_base import CollectiveOp, FieldValue
from mesh_dialect.ir.regions import captured_values
from mesh_dialect.ir.syntax import axes_attr
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.passes.optimize.halos import share_halos
from mesh_dialect.passes.optimize.own_slices import own_slice_dimension
from mesh_dialect.rules.local.replacing import building_before, replace
from mesh_dialect.rules.registry import rule_for
from mesh_dialect.runtime.constants import Evaluator
from mesh_dialect.sharding.reduction import Reduction

Revisit = list[Operation] | None
"""None if the rewrite does not apply."""

_MERGEABLE = (ops.AllReduceOp, ops.AllGatherOp, ops.ReduceScatterOp, ops.AllSliceOp)


def _users(op: CollectiveOp) -> list[Operation]:
    return list(dict.fromkeys(use.operation for use in op.result.uses))


def _make(
    kind: type[CollectiveOp],
    like: CollectiveOp,
    value: SSAValue,
    axes: Sequence[int],
    **fields: FieldValue,
) -> CollectiveOp:
    """With the mesh, reduction, result elements and cause of `like`, and right before it."""
    if "reduction" in kind.FIELDS:
        fields["reduction"] = like.kind or Reduction.SUM
    draft = kind.get(value, like.mesh_name, axes, (), **fields)
    assert like.parent is not None
    like.parent.insert_op_before(draft, like)
    type_ = with_shape(like.result.type, draft.inferred_shape())
    op = kind.create(
        operands=[value], result_types=[type_], properties=draft.properties, location=like.location
    )
    op.attributes.update(like.attributes)
    like.parent.erase_op(draft)
    like.parent.insert_op_before(op, like)
    return op


def _stand_in(old: Operation, value: SSAValue, like: CollectiveOp) -> list[Operation]:
    """Replaces `old` by `value`, whose type may know more or less about its shape."""
    with building_before(old, like) as build:
        cast = build.cast(value, old.results[0].type)
    replace(old, cast)
    return [value.owner] if isinstance(value.owner, Operation) else []


def _erase_if_unused(op: CollectiveOp) -> None:
    if op.result.first_use is None and op.parent is not None:
        op.parent.erase_op(op)


def drop_unit_axes(op: CollectiveOp) -> Revisit:
    """A collective over axes of size 1 -> the same without them, or nothing."""
    if not isinstance(op, ops.PureCollectiveOp):
        return None
    if moves_nothing(op):
        return _stand_in(op, op.input, op)
    axes = [axis for axis in op.axes if op.find_mesh().shape[axis] != 1]
    if not isinstance(op, (*_MERGEABLE, ops.AllToAllOp)) or len(axes) == len(op.axes):
        return None
    if not axes and op.kind is None:
        return _stand_in(op, op.input, op)
    op.mesh_axes = axes_attr(axes)
    return [op]


def scatter_the_sum(op: CollectiveOp) -> Revisit:
    """all_reduce, then each device takes its own slice -> reduce_scatter."""
    if not isinstance(op, ops.AllReduceOp):
        return None
    queries = [user for user in _users(op) if user.name == "tensor.dim"]
    slices = [user for user in _users(op) if user not in queries]
    dimensions = {own_slice_dimension(user, op) for user in slices}
    if len(dimensions) != 1 or (dimension := dimensions.pop()) is None:
        return None
    scattered = _make(ops.ReduceScatterOp, op, op.input, op.axes, scatter_axis=dimension)
    for query in queries:
        query.operands[0] = op.input
    for user in slices:
        _stand_in(user, scattered.result, op)
    _erase_if_unused(op)
    return [scattered]


def keep_own_piece(op: CollectiveOp) -> Revisit:
    """all_gather, then the same slice -> nothing. Along another dimension -> all_to_all."""
    if not isinstance(op, ops.AllGatherOp):
        return None
    users = _users(op)
    joined = op.gather_axis.value.data
    for user in users:
        dimension = own_slice_dimension(user, op)
        if dimension == joined:
            revisit = _stand_in(user, op.input, op)
        elif dimension is not None and len(users) == 1:
            moved = _make(
                ops.AllToAllOp, op, op.input, op.axes, split_axis=dimension, concat_axis=joined
            )
            revisit = _stand_in(user, moved.result, op)
        else:
            continue
        _erase_if_unused(op)
        return [op, *revisit]
    return None


def _only_collective_user(op: CollectiveOp) -> CollectiveOp | None:
    user, *others = _users(op) or [None]
    if others or not isinstance(user, CollectiveOp) or user.mesh_name != op.mesh_name:
        return None
    return user if user.parent is op.parent else None


def gather_the_scattered(op: CollectiveOp) -> Revisit:
    """reduce_scatter, then the same all_gather -> all_reduce."""
    user = _only_collective_user(op)
    if not isinstance(op, ops.ReduceScatterOp) or not isinstance(user, ops.AllGatherOp):
        return None
    if (user.axes, user.joined_dimension) != (op.axes, op.cut_dimension):
        return None
    revisit = _stand_in(user, _make(ops.AllReduceOp, op, op.input, op.axes).result, op)
    _erase_if_unused(op)
    return revisit


def merge_groups(op: CollectiveOp) -> Revisit:
    """Two like collectives over disjoint axes -> one over both."""
    user = _only_collective_user(op)
    if user is None or not isinstance(op, _MERGEABLE) or user.name != op.name:
        return None
    if op.location == user.location and read_cause(op):
        return None  # The planner chose these steps, perhaps for a machine.
    described = [
        (c.kind, c.cut_dimension, c.joined_dimension, element_of(c.result)) for c in (op, user)
    ]
    if described[0] != described[1] or set(op.axes) & set(user.axes):
        return None
    if op.kind == Reduction.GENERIC or (
        op.kind == Reduction.AVERAGE and not is_float(element_of(op.result))
    ):
        return None
    axes = user.axes + op.axes if isinstance(op, ops.AllGatherOp) else op.axes + user.axes
    bandwidths = op.find_mesh().bandwidths
    if (
        bandwidths
        and len({bandwidths[axis] for axis in axes}) > 1
        and not isinstance(op, ops.AllSliceOp)
    ):
        return None  # Together, all of it would go at the slower axis's pace.
    fields = {op.CUT_FIELD: op.cut_dimension, op.JOIN_FIELD: op.joined_dimension}
    merged = _make(
        type(op), user, op.input, axes, **{k: d for k, d in fields.items() if d is not None}
    )
    revisit = _stand_in(user, merged.result, op)
    _erase_if_unused(op)
    return revisit


def _reduces_alike(op: CollectiveOp, other: object, user: Operation) -> bool:
    if (
        not isinstance(other, CollectiveOp)
        or other.name != op.name
        or other.parent is not user.parent
    ):
        return False
    described = [
        (c.mesh_name, c.kind, c.cut_dimension, c.input.type, c.result.type) for c in (op, other)
    ]
    axes = [sorted(c.axes) if c.cut_dimension is None else c.axes for c in (op, other)]
    return described[0] == described[1] and axes[0] == axes[1] and _users(other) == [user]


def combine_before_reducing(op: CollectiveOp) -> Revisit:
    """add(all_reduce(a), all_reduce(b)) -> all_reduce(add(a, b)), for any op that is linear so."""
    if not isinstance(op, ops.AllReduceOp | ops.ReduceScatterOp) or len(users := _users(op)) != 1:
        return None
    user = users[0]
    element = element_of(op.result)
    if element_of(op.input) != element or [r.type for r in user.results] != [op.result.type]:
        return None
    if op.kind == Reduction.AVERAGE and not is_float(element):
        return None
    if is_tiny_float(element) and op.kind not in (Reduction.MAX, Reduction.MIN):
        return None  # One device's terms may overflow where the totals do not.
    if (rule := rule_for(user, Evaluator())) is None or captured_values(user):
        return None
    read = tuple(i for i in range(len(user.operands)) if i not in rule.unread)
    if not any(op.kind in way.kinds and way.operands == read for way in rule.linear):
        return None
    sources = [user.operands[i].owner for i in read]
    if len(set(sources)) < 2 or not all(_reduces_alike(op, source, user) for source in sources):
        return None
    if op.cut_dimension is not None and (rule.localize or None in shape_of(op.input)):
        return None  # Only a plain elementwise op may simply grow.
    reductions = [source for source in dict.fromkeys(sources) if isinstance(source, CollectiveOp)]
    values: dict[SSAValue, SSAValue] = {source.result: source.input for source in reductions}
    draft = user.clone(values)
    combined = type(user).create(
        operands=draft.operands,
        result_types=[op.input.type],
        properties=draft.properties,
        attributes=draft.attributes,
        regions=[draft.detach_region(region) for region in draft.regions],
        location=user.location,
    )
    draft.erase()
    reduced = op.clone({op.input: combined.results[0]})
    assert user.parent is not None
    user.parent.insert_ops_before([combined, reduced], user)
    replace(user, reduced.result)
    for source in reductions:
        _erase_if_unused(source)
    return [reduced]


REWRITES = (
    drop_unit_axes,
    scatter_the_sum,
    keep_own_piece,
    gather_the_scattered,
    merge_groups,
    combine_before_reducing,
    share_halos,
)
