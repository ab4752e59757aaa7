"""The solver, which decides how each op is split: the axes of each factor, and what stays partial."""

from dataclasses import dataclass

from xdsl.dialects.func import FuncOp

from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.passes.solver.costs import Prices
from mesh_dialect.passes.solver.functions import CallGraph
from mesh_dialect.passes.solver.graph import Graph, Role
from mesh_dialect.passes.solver.meshes import home_mesh
from mesh_dialect.passes.solver.reading import GraphReader
from mesh_dialect.passes.solver.seeding import seed
from mesh_dialect.passes.solver.sweeps import improve
from mesh_dialect.rules.control import LOOPS, bypass_unchanged_carries


@dataclass
class Solution:
    graph: Graph
    prices: Prices
    declaration: MeshOp
    meshes: tuple[str, ...]


def solve(calls: CallGraph, root: FuncOp, portable: bool = False, frugal: bool = False) -> Solution:
    """With `frugal`, loops get no larger tiles to save bytes. Their bodies may be rewritten."""
    declaration, meshes = home_mesh(calls.annotations(root))
    for function in calls.reached_from(root):
        for loop in calls.summaries[function].loops:
            bypass_unchanged_carries(loop)
    prices = Prices(declaration.value, portable)
    graph = GraphReader(calls, root, prices).read()
    seed(graph)
    if frugal:
        _spare_memory_in_loops(graph)
    improve(graph)
    return Solution(graph, prices, declaration, meshes)


def _spare_memory_in_loops(graph: Graph) -> None:
    """Otherwise the weights of all layers of a scan are gathered at once, ahead of the loop."""
    for node in graph.nodes:
        if node.role is Role.LINK and node.op.name in LOOPS:
            node.most_work = node.choice.work
    for value in graph.values:
        assert value.producer is not None
        if value.producer.choice.shardings[value.port].split:
            value.weight *= (
                2
                * max((reader.node.trips for reader in value.readers), default=1)
                // value.producer.trips
                - 1
            )
