"""Letting the terms of a sum meet before they are reduced across devices.

With explicit axes JAX writes a constraint behind every op, and it transposes a `shard_map` into
one that ends in a `psum`. Taken literally, both reduce each term of a gradient on its own. So the
constraint on a term becomes `open_sums`, and a term leaves its region unreduced:

    %s = mesh.all_reduce %g on @m mesh_axes = [0]
    %t = mesh.to_global %s <@m, [[]]>    ->    %t = mesh.to_global %g <@m, [[]], partial = sum[0]>

The solver then decides where the sum is reduced, under the rules on floats.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from xdsl.dialects.builtin import DenseArrayBase, ModuleOp, i64
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.analysis.reaching import reached
from mesh_dialect.descriptions.arithmetic import Contraction, Reduce, Window
from mesh_dialect.descriptions.control import Link, Use, is_loop, links_of
from mesh_dialect.descriptions.movement import Scatter
from mesh_dialect.descriptions.registry import applies, describe
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.attributes import Placement, ShardingAttr
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.collectives import AllReduceOp, ReduceScatterOp
from mesh_dialect.ir.manual import ToGlobalOp, manual_axes
from mesh_dialect.ir.shard_op import OPEN_SUMS, ShardOp, unannotated
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.support.linearity import adds_up, linear_operands, single_number
from mesh_dialect.runtime.constants import Evaluator
from mesh_dialect.sharding.mesh import Axis
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding


def may_stay_open(op: ShardOp) -> ShardOp:
    """Marks `op` for `open_sums`, which keeps the mark only on the terms of sums."""
    op.attributes[OPEN_SUMS] = DenseArrayBase.from_list(i64, [])
    return op


def _is_psum(op: object) -> bool:
    return isinstance(op, AllReduceOp | ReduceScatterOp) and op.kind == Reduction.SUM


def _adds(op: Operation | Block) -> bool:
    is_scatter = isinstance(op, Operation) and isinstance(describe(op), Scatter)
    return is_scatter or applies(op, "add", "subtract")


def _makes_sum(op: Operation) -> bool:
    description = describe(op)
    inner = description.inner if isinstance(description, Window) else description
    if isinstance(inner, Reduce | Scatter):
        return adds_up(inner.combiner)
    return isinstance(inner, Contraction) or op.name == "chlo.ragged_dot" or _is_psum(op)


def _links_across(op: Operation) -> Sequence[Link]:
    """Into and out of a call, a loop or a branch."""
    if (callee := callee_of(op)) is None:
        return links_of(op) or ()
    ends = [block.last_op for block in callee.body.blocks if block.last_op]
    returns = [end for end in ends if end.name == "func.return"]
    return [
        *(Link([(op, i)], [argument]) for i, argument in enumerate(callee.args)),
        *(Link([(end, i) for end in returns], [own]) for i, own in enumerate(op.results)),
    ]


class _LinearFlow:
    """Which values are linear in which. It looks at an op only when it is asked about it."""

    def __init__(self, ops: Sequence[Operation], constants: Evaluator) -> None:
        def ports(op: Operation) -> Sequence[int]:
            return (0,) if isinstance(op, ShardOp | ToGlobalOp) else linear_operands(op, constants)

        self._ports = cache(ports)
        self._targets: dict[Use, list[SSAValue]] = defaultdict(list)
        self._sources: dict[SSAValue, list[SSAValue]] = defaultdict(list)
        for uses, targets in (link for op in ops for link in _links_across(op)):
            for user, i in uses:
                self._targets[user, i] += targets
                for target in targets:
                    self._sources[target].append(user.operands[i])

    def sources(self, value: SSAValue) -> list[SSAValue]:
        if value in self._sources or not isinstance(value, OpResult):
            return self._sources.get(value, [])
        return [value.op.operands[port] for port in self._ports(value.op)]

    def targets(self, value: SSAValue) -> list[SSAValue]:
        """Nothing if any op needs `value` reduced."""
        found: list[SSAValue] = []
        for use in value.uses:
            user = use.operation
            if (user, use.index) in self._targets:
                found += self._targets[user, use.index]
            elif use.index in self._ports(user):
                found += user.results
            else:
                return []
        return found


def _terms(candidates: Iterable[SSAValue], flow: _LinearFlow) -> set[SSAValue]:
    """The sums that are only read on their way into an addition with another such sum."""

    def unread_sources(value: SSAValue) -> Iterator[SSAValue]:
        return filter(flow.targets, flow.sources(value))

    ahead = reached(candidates, flow.targets)
    totals = [value for value in ahead if _adds(value.owner) and [*unread_sources(value)][1:]]
    behind = reached(totals, unread_sources)
    makers = (value for value in behind if isinstance(value, OpResult) and _makes_sum(value.op))

    def targets_behind(value: SSAValue) -> set[SSAValue]:
        return behind & set(flow.targets(value))

    sums = reached(makers, targets_behind)

    def terms_behind(value: SSAValue) -> list[SSAValue]:
        return [source for source in unread_sources(value) if source in sums]

    added = (own for own in map(terms_behind, totals) if len(own) > 1)
    return set(reached((term for own in added for term in own), terms_behind))


def _all_reduces_behind(value: SSAValue, constants: Evaluator) -> list[AllReduceOp]:
    """Those of which `value` alone is a linear function, with no other variable. Or nothing."""
    found = []
    pending = [value]
    for each in pending:
        if not isinstance(each, OpResult) or not each.has_one_use():
            return []
        op = each.op
        if isinstance(op, AllReduceOp) and _is_psum(op):
            found.append(op)
            continue
        if not (ports := linear_operands(op, constants)):
            return []
        for port, operand in enumerate(op.operands):
            number = single_number(operand, constants)
            if port in ports and number != 0:
                pending.append(operand)
            elif number is None:
                return []
    return found if len({(op.mesh_name, frozenset(op.axes)) for op in found}) == 1 else []


def _without(collective: CollectiveOp, exit_: ToGlobalOp) -> Placement | None:
    """What would leave by `exit_` if `collective` were not there. None if no sharding says it."""
    name, sharding = exit_.shard.placement
    own_axes = set(manual_axes(exit_.src)) - set(manual_axes(exit_))
    is_own = collective.mesh_name == name and own_axes.issuperset(collective.axes)
    if not is_own or sharding.kind != Reduction.SUM:
        return None
    summed = tuple(map(Axis, collective.axes))
    split = [sharding.split_of(d) for d in range(len(shape_of(exit_.src)))]
    if (d := collective.cut_dimension) is not None:
        if split[d][-len(summed) :] != summed:
            return None
        split[d] = split[d][: -len(summed)]
    if any(axis.number in collective.axes for axis in Sharding(split, sharding.partial).axes):
        return None
    return Placement(name, Sharding(split, sharding.partial + summed))


def _leave_unreduced(exit_: ToGlobalOp, constants: Evaluator) -> None:
    while True:
        last = exit_.src.owner
        if isinstance(last, ReduceScatterOp) and _is_psum(last) and exit_.src.has_one_use():
            psums: Sequence[CollectiveOp] = [last]
        else:
            psums = _all_reduces_behind(exit_.src, constants)
        if not psums or (placement := _without(psums[0], exit_)) is None:
            return
        exit_.shard = ShardingAttr.of(placement)
        for psum in psums:
            Rewriter.replace_op(psum, [], [psum.input])


def _restates_carry(op: ShardOp, body: Block) -> bool:
    """Whether it is on a loop's carried value, and repeats the constraint on the next one."""
    loop = body.parent_op()
    links = links_of(loop) if loop is not None and is_loop(loop) else None
    uses = (use for link in links or () if op.src in link.targets for use in link.sources)
    for user, i in uses:
        following = user.operands[i].owner
        if user is loop or not isinstance(following, ShardOp):
            continue
        is_computed = isinstance(unannotated(following.src), OpResult)
        if is_computed and following.placement == op.placement:
            return _only_restates_type(following)
    return False


def _only_restates_type(op: ShardOp) -> bool:
    """Whether it ends a manual region, or is one of the constraints that follow every op."""
    producer = op.src.owner
    if isinstance(producer, ShardOp):
        return _only_restates_type(producer)
    if isinstance(producer, ToGlobalOp):
        return True
    if not isinstance(producer, Operation):
        return _restates_carry(op, producer)
    makers = (value.op for value in producer.operands if isinstance(value, OpResult))
    computing = (maker for maker in makers if maker.operands and describe(maker))
    return not any(shape_of(maker.results[0]) for maker in computing)


def _open_axes(op: ShardOp) -> list[int]:
    """A split that the user asked for saves memory, so no sum stays open along its axes."""
    name, sharding = op.placement
    if sharding.partial:
        return []
    kept = () if _only_restates_type(op) else {axis.number for axis in sharding.axes}
    return [number for number in range(find_mesh(op, name).rank) if number not in kept]


def open_sums(module: ModuleOp) -> None:
    """Call it once the annotations are ours, and the regions are flat."""
    ops = all_ops(module)
    marked = [op for op in ops if isinstance(op, ShardOp) and OPEN_SUMS in op.attributes]
    marked = [op for op in marked if not op.open_sums]
    if not marked:
        return
    constants = Evaluator()
    terms = _terms((op.result for op in marked), _LinearFlow(ops, constants))
    for op in marked:
        del op.attributes[OPEN_SUMS]
        if op.result in terms and (axes := _open_axes(op)):
            op.attributes[OPEN_SUMS] = DenseArrayBase.from_list(i64, axes)
            if isinstance(exit_ := op.src.owner, ToGlobalOp):
                _leave_unreduced(exit_, constants)
