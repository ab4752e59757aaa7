"""Saying why a tensor is resharded: which op needed that, and which annotation it came from."""

from mesh_dialect.ir.cause import place_of
from mesh_dialect.passes.solver.graph import Graph, Node, Role
from mesh_dialect.rules.registry import name_of


class Reasons:
    def __init__(self, graph: Graph) -> None:
        self._origins = {node: node for node in graph.nodes if node.role is Role.ANNOTATION}
        # The nearest annotation along unchanged splits, or else along anything.
        for only_alike in (True, False):
            reached = list(self._origins)
            for node in reached:
                for port, value in node.values():
                    own = node.choice.ids[port]
                    for other, other_port in value.ends:
                        alike = (
                            own != value.tensor.prices.replicated
                            and other.choice.ids[other_port] == own
                        )
                        if other not in self._origins and (alike or not only_alike):
                            self._origins[other] = self._origins[node]
                            reached.append(other)

    def _following(self, node: Node) -> str:
        origin = self._origins.get(node)
        return f", following the annotation at {place_of(origin.op)}" if origin else ""

    def for_operand(self, node: Node, port: int) -> str:
        name, place = _short_name(node), place_of(node.op)
        match node.role:
            case Role.ANNOTATION:
                return f"the annotation at {place} asks for it"
            case Role.RESULT:
                return f"the result at {place} is returned like that{self._following(node)}"
            case Role.FALLBACK:
                return f"{name} at {place} has no rule, so it runs replicated"
            case Role.LINK:
                return f"{name} at {place} takes it like that{self._following(node)}"
        return f"{name} at {place} needs it for operand {port}{self._following(node)}"

    def for_exchange(self, node: Node) -> str:
        name, place = _short_name(node), place_of(node.op)
        return f"{name} at {place} works across a split dimension{self._following(node)}"


def _short_name(node: Node) -> str:
    """Without the dialect, so that a search of the output for an op finds only the op."""
    return name_of(node.op).partition(".")[2] or name_of(node.op)
