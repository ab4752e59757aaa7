"""Choosing a stage for each op: the anchors are fixed, and a cut sends the fewest bytes."""

from collections.abc import Container, Hashable

from xdsl.dialects import tensor
from xdsl.dialects.builtin import AnyFloat, IndexType, IntegerType
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.dialects.shortcuts import clone
from mesh_dialect.ir.regions import inputs_of
from mesh_dialect.ir.types import is_dynamic, is_tensor, tensor_type
from mesh_dialect.passes.pipeline.anchors import Anchors
from mesh_dialect.passes.pipeline.barriers import join_barriers, move_pieces_to_readers
from mesh_dialect.passes.pipeline.cut import Net, cheapest_labels
from mesh_dialect.passes.pipeline.dead_work import erase_dead_work
from mesh_dialect.passes.pipeline.flattening import Flattener, why_on_one_mesh
from mesh_dialect.passes.pipeline.guesses import needless
from mesh_dialect.passes.pipeline.layout import Layout, Node, block_of, is_manual
from mesh_dialect.passes.pipeline.loops import FIRST_CARRY, end_of
from mesh_dialect.passes.pipeline.recomputing import find_cheap_ops
from mesh_dialect.passes.pipeline.stages import Stages
from mesh_dialect.passes.pipeline.strands import strands_of
from mesh_dialect.passes.pipeline.sums import join_sums, split_sums
from mesh_dialect.passes.support.carries import without_unchanged_carries
from mesh_dialect.passes.support.unused_work import remove_unused_work
from mesh_dialect.solver.annotations import producer_claim
from mesh_dialect.solver.call_graph import CallGraph

_BYTES_PER_MESSAGE = 64
_IMPOSSIBLE = 1 << 100


def _why_stuck(value: SSAValue) -> str | None:
    """What keeps `value` from leaving its stage."""
    if not is_tensor(value):
        is_number = isinstance(value.type, AnyFloat | IntegerType | IndexType)
        return None if is_number else "only tensors and numbers can cross"
    if is_manual(value):
        return "it is inside a manual region"
    return "its shape is not static" if is_dynamic([value]) else None


def _cut(layout: Layout) -> None:
    anchors = layout.anchors
    function = layout.function
    nodes = list(layout.nodes(function.body.block))
    pins: dict[Node, int] = {**anchors.pinned}
    for argument, claim in layout.claims.items():
        pins[layout.node_of(argument)] = layout.stages[claim.placement.mesh]
    numbers = {node: number for number, node in enumerate(nodes)}
    members: dict[SSAValue, dict[int, None]] = {}
    nets = []
    for node, value in layout.reads():
        if node is None:
            continue
        members.setdefault(value, {numbers[layout.node_of(value)]: None})[numbers[node]] = None
        # That another stage has a copy of a weight is no reason to update the weight there.
        if node not in pins and value in anchors.weights and value not in anchors.varying:
            home = len(nodes) + anchors.weights[value].stage
            nets.append(Net((home, numbers[node]), tensor_bytes(value)))
    for value, own in members.items():
        size = _IMPOSSIBLE if _why_stuck(value) else tensor_bytes(value) + _BYTES_PER_MESSAGE
        nets.append(Net(tuple(own), size * layout.runs(value)))
    returned = end_of(function.body.block).operands
    for argument, result in donated(function).items():
        ends = function.args[argument], returned[result]
        if all(map(is_tensor, ends)):
            pair = dict.fromkeys(numbers[layout.node_of(value)] for value in ends)
            nets.append(Net(tuple(pair), 2 * (tensor_bytes(ends[0]) + _BYTES_PER_MESSAGE)))
    # What waits for no weight, such as a random key, is made early and flows with the forward pass.
    early = {
        number
        for node, number in numbers.items()
        if not any(
            map(anchors.follows_weight, node.results if isinstance(node, Operation) else [node])
        )
    }
    order = anchors.forward_order()
    ranks = {stage: rank for rank, stage in enumerate(order)}
    stages = (*map(pins.get, nodes), *range(len(order)))
    labels = cheapest_labels([None if s is None else ranks[s] for s in stages], nets, early)
    layout.stage = {node: order[label] for node, label in zip(nodes, labels, strict=False)}


def _close_loops(layout: Layout) -> None:
    """A loop whose ops all went to one stage is an op like any other."""
    for loop in layout.loops():
        body = loop.body.block
        stages = {layout.stage[node] for node in layout.nodes(body)}
        if len(stages) < 2:
            del layout.trips[body]
            layout.stage[loop] = min(stages, default=0)


def _box(layout: Layout, scalar: SSAValue) -> None:
    """A number crosses in a tensor of rank 0."""
    box = tensor.FromElementsOp.create(
        operands=[scalar], result_types=[tensor_type((), scalar.type)]
    )
    owner = scalar.owner
    uses = [use for use in scalar.uses if use.operation is not box]
    is_result = isinstance(owner, Operation)
    Rewriter.insert_op(
        box, InsertPoint.after(owner) if is_result else InsertPoint.at_start(block_of(scalar))
    )
    Rewriter.insert_op(
        number := tensor.ExtractOp(box.results[0], [], scalar.type), InsertPoint.after(box)
    )
    layout.stage[box] = layout.stage_of(scalar)
    layout.make_cheap(number)
    for use in uses:
        user = use.operation
        value = number.result
        if (carry := _carry_fed_by(layout, user, use.index)) is not None:
            Rewriter.insert_op(copy := number.clone(), InsertPoint.before(user))
            layout.stage[copy], value = layout.stage[carry], copy.result
        if user is not end_of(layout.function.body.block):
            user.operands[use.index] = value


def _carry_fed_by(layout: Layout, user: Operation, operand: int) -> BlockArgument | None:
    if (body := layout.body_of(user)) is not None and operand >= FIRST_CARRY:
        return body.args[1 + operand - FIRST_CARRY]
    is_yield = user.next_op is None and user.parent in layout.trips
    return user.parent.args[1 + operand] if is_yield and user.parent else None


def _prepare_crossings(layout: Layout) -> None:
    scalars: dict[SSAValue, None] = {}
    for node, value in layout.reads():
        if node is None or (here := layout.stage_of(value)) == layout.stage[node]:
            continue
        if cause := _why_stuck(value):
            names = layout.stages.names
            raise MeshError(
                f"a {value.type} must move from @{names[here]} to @{names[layout.stage[node]]} "
                f"here, but {cause}",
                node if isinstance(node, Operation) else node.block.parent_op(),
            )
        if not is_tensor(value):
            scalars[value] = None
    for scalar in scalars:
        _box(layout, scalar)
    if scalars:
        layout.refresh_cheap_ops()


def _stages_read(layout: Layout, op: Operation, calls: CallGraph) -> list[int]:
    """Those of the tensors that `op` reads, if it draws together strands that lie apart."""
    inputs = [value for value in inputs_of(op) if layout.leaves(value)]
    homes = {
        frozenset(layout.stage_of(leaf) for value in strand for leaf in layout.leaves(value))
        for strand in strands_of(op, inputs, calls)
    }
    return sorted(frozenset[int]().union(*homes)) if len(homes) > 1 else []


def _warn_of_stuck(layout: Layout, flattener: Flattener) -> None:
    for op, weights_on in flattener.stuck.items():
        if op.parent is None or op not in layout.stage:  # It was dead.
            continue
        has_weights = len(weights_on) > 1
        stages = weights_on if has_weights else _stages_read(layout, op, flattener.calls)
        if stages:
            listed = ", ".join(f"@{layout.stages.names[stage]}" for stage in stages)
            read = f"the {'weights' if has_weights else 'tensors'} of {listed}"
            warn(f"this {name_of(op)} reads {read} on one mesh, since {why_on_one_mesh(op)}", op)


class _Attempt:
    """A cut of `function`, with all guesses but the `needless` ones."""

    def __init__(
        self,
        function: FuncOp,
        stages: Stages,
        calls: CallGraph,
        fast_math: bool,
        needless: Container[Hashable],
    ) -> None:
        anchors = Anchors(function, stages)
        self.flattener = Flattener(calls, anchors, needless)
        self.flattener.flatten(function)
        self.layout = layout = Layout(function, stages, anchors, self.flattener.trips)
        for argument in filter(is_tensor, function.args):
            if claim := producer_claim(argument):
                layout.claims[argument] = claim
        remove_unused_work([function])
        for loop in layout.loops():
            without_unchanged_carries(loop)
        erase_dead_work(function)
        self.sums = split_sums(layout, needless, fast_math)
        find_cheap_ops(layout)
        _cut(layout)
        move_pieces_to_readers(layout, self.flattener.barriers)
        self.guesses = self.flattener.guesses + [own.guess for own in self.sums if own.guess]


def place_ops(function: FuncOp, stages: Stages, calls: CallGraph, fast_math: bool) -> Layout:
    """Rewrites `function`, to the same values, as it goes."""
    original = clone(function)
    attempt = _Attempt(function, stages, calls, fast_math, ())
    if keys := needless(attempt.guesses, attempt.layout.stage):
        function.body.detach_block(function.body.block)
        original.body.move_blocks(function.body)
        attempt = _Attempt(function, stages, calls, fast_math, keys)
    layout = attempt.layout
    join_sums(layout, attempt.sums)
    join_barriers(layout, attempt.flattener.barriers)
    _warn_of_stuck(layout, attempt.flattener)
    _close_loops(layout)
    _prepare_crossings(layout)
    return layout
