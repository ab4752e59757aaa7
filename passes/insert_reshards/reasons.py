"""Saying why a tensor is resharded: which op needed that, and which annotation it came from."""

from xdsl.ir import BlockArgument, Operation

from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.cause import place_of
from mesh_dialect.solver.graph import Node, NodeRole
from mesh_dialect.solver.solution import Solution


class Reasons:
    def __init__(self, solution: Solution) -> None:
        nodes = solution.problem.graph.nodes
        assignment = solution.assignment
        self._origins = origins = {node: node for node in nodes if node.role is NodeRole.ANNOTATION}
        # The nearest annotation along unchanged splits, along any unchanged sharding, or at all.
        for least_likeness in (2, 1, 0):
            reached = list(origins)
            for node in reached:
                if len(origins) == len(nodes):
                    return
                choice = assignment[node]
                for port, value in node.links if choice.axes or least_likeness < 2 else ():
                    for other, other_port in value.ends:
                        if other not in origins and (
                            not least_likeness
                            or assignment[other].ids[other_port] == choice.ids[port]
                        ):
                            origins[other] = origins[node]
                            reached.append(other)

    def _following(self, node: Node) -> str:
        origin = self._origins.get(node)
        return f", following {_annotation(origin.op)}" if origin else ""

    def for_operand(self, node: Node, port: int) -> str:
        name = _short_name(node)
        place = place_of(node.op)
        match node.role:
            case NodeRole.ANNOTATION:
                return f"{_annotation(node.op)} asks for it"
            case NodeRole.ARGUMENT:
                return "the result takes the place of a donated argument, and so its sharding"
            case NodeRole.RESULT:
                return f"the result at {place} is returned like that{self._following(node)}"
            case NodeRole.FALLBACK:
                return f"{name} at {place} has no rule, so it runs replicated"
            case NodeRole.LINK:
                return f"{name} at {place} takes it like that{self._following(node)}"
        return f"{name} at {place} needs it for operand {port}{self._following(node)}"

    def for_exchange(self, node: Node) -> str:
        name = _short_name(node)
        place = place_of(node.op)
        return f"{name} at {place} works across a split dimension{self._following(node)}"


def _annotation(op: Operation) -> str:
    """JAX has the shardings of all arguments on one line."""
    value = op.operands[0]
    place = place_of(op)
    if isinstance(value, BlockArgument) and place == place_of(op.parent_op()):
        return f"the annotation of argument {value.index} at {place}"
    return f"the annotation at {place}"


def _short_name(node: Node) -> str:
    """Without the dialect, so that a search of the output for an op finds only the op."""
    return name_of(node.op).partition(".")[2] or name_of(node.op)
