"""Expert parallelism for a sorted mixture of experts whose weights are split by expert.

    sorted = tokens[order];  y = ragged_dot(f(ragged_dot(sorted, w1, n)), w2, n);  out = y[inverse]

Which device needs a sorted row is known only at run time, so no sharding can say it. The ragged
dots, and the ops that work on their rows one by one, become a manual region in which each device
has its own experts' rows. Lookups and scatters at its ends send each row straight to its device.
"""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.dialects.stablehlo.ragged import GROUP, einsum_of
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.mesh_to_stablehlo.builder import sizes
from mesh_dialect.passes.partitioning_pass import PartitioningPass
from mesh_dialect.passes.support.expert_regions import Layer, RegionWriter
from mesh_dialect.passes.support.expert_rows import (
    is_plain_product,
    moves_rows,
    row_operands,
    sums_rows,
)
from mesh_dialect.passes.support.inlining import inline_calls, may_inline
from mesh_dialect.sharding.mesh import Axes
from mesh_dialect.sharding.sharding import Sharding, divides
from mesh_dialect.solver.call_graph import CallGraph
from mesh_dialect.solver.problem import Problem


def _tokens_behind(rows: SSAValue) -> Iterable[SSAValue]:
    """The tables in which `rows` were looked up."""
    pending = [rows]
    for value in pending:
        op = value.owner
        if isinstance(op, Operation) and (ports := row_operands(op)):
            if moves_rows(op):
                yield op.operands[0]
            pending += [op.operands[port] for port in ports if op.operands[port] not in pending]


def _layers(problem: Problem) -> list[Layer]:
    """By plain propagation, which says how the user has split the experts and the tokens."""
    mesh = problem.costs.mesh
    shardings = {
        value.ssa: problem.costs.shardings[value.source(problem.propagated)]
        for value in problem.graph.values
    }

    def axes_of(value: SSAValue, dimension: int) -> Axes:
        axes = shardings.get(value, Sharding()).split_of(dimension)
        return () if any(axis.size for axis in axes) else axes

    groups: dict[object, dict[Operation, None]] = {}
    for op in (node.op for node in problem.graph.nodes if is_plain_product(node.op)):
        key = op.parent, op.operands[2], sizes(op.operands[0])[0]
        groups.setdefault(key, {})[op] = None
    layers = []
    for products in map(list, groups.values()):
        weights = (op for op in products if not sums_rows(op))
        splits = (axes_of(op.operands[1], einsum_of(op)[1].index(GROUP)) for op in weights)
        expert_axes = next(filter(None, splits), ())
        (experts,) = sizes(products[0].operands[2])
        if not (mesh.is_static and expert_axes and divides(mesh, expert_axes, experts)):
            continue
        tables = sorted(_tokens_behind(products[0].operands[0]), key=tensor_bytes)
        token_axes = axes_of(tables[-1], 0) if tables else ()
        axes = tuple(dict.fromkeys((*token_axes, *expert_axes)))
        layers.append(Layer(products, problem.declaration, expert_axes, axes))
    return layers


def _calls_on_rows(layer: Layer, calls: CallGraph) -> Iterable[Operation]:
    """JAX wraps a lookup or an activation in a call."""
    first = layer.products[0]
    rows = shape_of(first.operands[0])[:1]
    blocks = [first.parent] if first.parent else []
    for block in blocks:
        for op in block.ops:
            callee = callee_of(op)
            has_rows = any(shape_of(value)[:1] == rows for value in (*op.operands, *op.results))
            if callee and has_rows and may_inline(op) and not calls.is_recursive(callee):
                yield op
                if callee.body.block not in blocks:
                    blocks.append(callee.body.block)


def has_split_experts(problem: Problem) -> bool:
    return bool(_layers(problem))


def route_experts(module: ModuleOp, options: PartitioningPass) -> bool:
    """Returns whether there were any."""

    def layers() -> Iterable[Layer]:
        found = (layer for problem in options.problems(module) for layer in _layers(problem))
        return {layer.products[0]: layer for layer in found}.values()

    unopened = layers()
    calls = CallGraph(module)
    inline_calls({call: None for layer in unopened for call in _calls_on_rows(layer, calls)})
    opened = [*layers()]
    for layer in opened:
        RegionWriter(layer).rewrite()
    return bool(opened)
