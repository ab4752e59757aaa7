"""Solving like layers and like calls once: ops whose surroundings look alike share one choice."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from mesh_dialect.solver import tuning
from mesh_dialect.solver.graph import Assignment, Graph, Node, Value
from mesh_dialect.solver.problem import Problem


class Folding(NamedTuple):
    problem: Problem
    """Its nodes and values each count for all that they stand for."""
    stand_ins: dict[Node, Node]

    def unfolded(self, assignment: Assignment) -> Assignment:
        if not self.stand_ins:
            return assignment
        return {node: assignment[stand_in] for node, stand_in in self.stand_ins.items()}


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _colours(problem: Problem) -> tuple[list[int], list[int]]:
    """Colour refinement, for the nodes and then the values: equal if alike up to some distance."""
    nodes = problem.graph.nodes
    values = problem.graph.values
    node_index = {node: i for i, node in enumerate(nodes)}
    value_index = {value: i for i, value in enumerate(values)}
    ends = [[node_index[node] for node, _ in value.ends] for value in values]
    ports = [[port for _, port in value.ends] for value in values]
    links = [[value_index[value] for _, value in node.links] for node in nodes]

    def of_values(colours: list[int]) -> list[int]:
        of_ends = (map(colours.__getitem__, own) for own in ends)
        return _numbered(map(frozenset, map(zip, of_ends, ports)))

    colours = _numbered(
        (problem.propagated[n], n.role, n.fixed, n.trips, n.kernel_cost, len(n.constraints))
        for n in nodes
    )
    for _ in range(tuning.LIKENESS_DISTANCE):
        around = of_values(colours)
        of_links = (tuple(map(around.__getitem__, own)) for own in links)
        colours = _numbered(zip(colours, of_links, strict=True))
    return colours, of_values(colours)


def fold(problem: Problem) -> Folding:
    """A small problem stays as it is, so that each of its ops can have a choice of its own."""
    graph = problem.graph
    if len(graph.nodes) < tuning.FEWEST_OPS_TO_FOLD:
        return Folding(problem, {})
    node_colours, value_colours = _colours(problem)
    classes: dict[int, list[Node]] = {}
    for node, colour in zip(graph.nodes, node_colours, strict=True):
        classes.setdefault(colour, []).append(node)
    folded = Graph(graph.root, steps=graph.steps)
    stand_ins = {}
    propagated = {}
    for members in classes.values():
        first = members[0]
        constraints = tuple(dict.fromkeys(own for node in members for own in node.constraints))
        trips = first.trips * len(members)
        node = replace(first, trips=trips, links=[], constraints=constraints, _verdicts={})
        stand_ins.update(dict.fromkeys(members, node))
        folded.nodes.append(node)
        propagated[node] = problem.propagated[first]
    alike: dict[int, list[Value]] = {}
    for value, colour in zip(graph.values, value_colours, strict=True):
        alike.setdefault(colour, []).append(value)
    for members in alike.values():
        middle = members[len(members) // 2]  # It is held for a typical time.
        ends = list(dict.fromkeys((stand_ins[node], port) for node, port in middle.ends))
        readers = [replace(reader, node=stand_ins[reader.node]) for reader in middle.readers]
        value = replace(
            middle,
            producer=ends[0][0],
            ends=ends,
            readers=readers,
            rearranged_by=(),
            count=len(members),
            footprints={},
        )
        for node, port in ends:
            node.links.append((port, value))
        folded.values.append(value)
    return Folding(replace(problem, graph=folded, propagated=propagated), stand_ins)
