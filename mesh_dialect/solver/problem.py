"""The solver's problem as a value: what may be chosen, and what an assignment of choices costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import inf, prod

from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.listings import Lister
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.sharding.mesh import Axis
from mesh_dialect.solver import tuning
from mesh_dialect.solver.call_graph import CallGraph
from mesh_dialect.solver.carries import bypass_unchanged_carries
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import CostModel
from mesh_dialect.solver.decoding import decoding_ops
from mesh_dialect.solver.exactness import constrain_partial_floats
from mesh_dialect.solver.fragments import Fragments
from mesh_dialect.solver.graph import Assignment, Graph, Node, NodeRole
from mesh_dialect.solver.options import Options
from mesh_dialect.solver.reading import GraphReader
from mesh_dialect.solver.restating import home_mesh
from mesh_dialect.solver.seeding import propagate
from mesh_dialect.solver.sketching import account_for_buffers, items_of, time_kernels
from mesh_dialect.solver.weights import keep_weights_in_place


@dataclass(frozen=True)
class Problem:
    """Choose one of its `choices` for each node, for the least cost within two limits."""

    graph: Graph
    costs: CostModel
    calls: CallGraph
    fragments: Fragments
    declaration: MeshOp
    meshes: tuple[str, ...]
    """The name of `declaration`, then the other meshes that annotations name."""
    propagated: Assignment
    """Plain propagation of the annotations. It meets every constraint but that on memory."""
    work_limit: float
    memory_limit: float | None
    """None leaves it to the search, which knows the leanest solution."""
    has_wide_moves: bool = True
    """Whether the search may offer an op each of its choices, which takes most of its time."""

    def choices(self, node: Node) -> Iterator[Choice]:
        """Those made of whole mesh axes, and the one of plain propagation."""
        yield (first := self.propagated[node])
        if node.fixed is None:
            yield from (c for c in node.signature.choices if c is not first and node.allows(c))

    def without_machine(self) -> "Problem":
        """The same function, for the fewest bytes. The nodes of the two correspond."""
        options = self.costs.options._replace(machine=None)
        return build_problem(self.calls, self.graph.root.function, options, self.fragments.lister)

    def summed_cost(self, assignment: Assignment) -> int:
        """What moves go by: the costs of all ops and reshards, as if none overlapped."""
        total = sum([value.cost(assignment) for value in self.graph.values])
        for node, choice in assignment.items():
            if choice.cost or node.kernel_cost:
                total += choice.cost * node.trips + node.compute(choice)
        return total

    def least_bytes(self) -> int:
        """Less than any solution holds: what annotations leave open is split over all devices."""
        costs = self.costs
        changes = [0] * (self.graph.steps + 2)
        devices = costs.parts(tuple(map(Axis, range(costs.mesh.rank))))
        for value in self.graph.values:
            if value.is_alias or value.is_fused:
                continue
            size = value.tensor.tile_bytes(costs.replicated) // devices
            if value.kept_until and value.producer and value.producer.fixed:
                size = value.tensor.tile_bytes(value.source(self.propagated))
            changes[value.born] += size
            changes[value.last_use + 1] -= size
        return max(accumulate(changes))


def work_of(assignment: Assignment) -> int:
    return sum(node.work(choice) for node, choice in assignment.items())


def build_problem(
    calls: CallGraph, root: FuncOp, options: Options, lister: Lister | None = None
) -> Problem:
    """It tidies the IR first: what a loop hands on unchanged is read from outside of it."""
    if (declaration := options.mesh) is None:
        declaration, meshes = home_mesh(calls.annotations(root))
    else:
        meshes = (declaration.sym_name.data,)
    for function in calls.reached_from(root):
        for loop in calls.summaries[function].loops:
            bypass_unchanged_carries(loop)
    costs = CostModel(declaration.value, options)
    reader = GraphReader(calls, root, costs)
    graph = reader.read()
    if not options.fast_math:
        constrain_partial_floats(graph, reader.instances.constants)
    propagated = propagate(graph, reader.claims)
    lister = lister or Lister()
    limit = options.memory_limit or (options.machine.usable_bytes if options.machine else None)
    if limit is None and _most_bytes(graph, costs) <= tuning.MEMORY_ALLOWANCE:
        limit = inf
    if limit != inf:
        items = items_of(graph, lister)
        account_for_buffers(graph, items)
        if options.machine:
            time_kernels(graph, items)
    for node in decoding_ops(graph, propagated):
        node.work_port = None
    work_limit = inf if options.machine else _keep_the_point_of_splits(graph, propagated)
    fragments = Fragments(declaration, costs, lister)
    return Problem(
        graph, costs, calls, fragments, declaration, meshes, propagated, work_limit, limit
    )


def _most_bytes(graph: Graph, costs: CostModel) -> int:
    """More than any solution holds."""
    return sum(v.tensor.tile_bytes(costs.replicated) * (1 + len(v.readers)) for v in graph.values)


def _keep_the_point_of_splits(graph: Graph, propagated: Assignment) -> float:
    """Bytes alone are fewest if every device does everything. Returns the limit on work."""
    matmuls = [node for node in graph.nodes if node.signature.rule.heavy]
    for node in matmuls:
        node.constrain(lambda choice, most=propagated[node].work: choice.work <= most)
    if matmuls and not matmuls[0].signature.costs.options.memory_limit:  # It would do this work.
        keep_weights_in_place(graph, propagated)
    # Reading the arguments and writing the results takes that much anyway.
    ends = (node for node in graph.nodes if node.role in (NodeRole.ARGUMENT, NodeRole.RESULT))
    touched = sum(prod(node.signature.ports[0].tile(propagated[node].ids[0])) for node in ends)
    return tuning.WORK_SLACK * work_of(propagated) + touched
