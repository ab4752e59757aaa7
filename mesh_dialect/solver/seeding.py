"""Plain propagation: splits spread from the annotations, and no op gives up an axis it has."""

from collections import deque
from collections.abc import Iterable

from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.sharding.mesh import Axes
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import COLLECTIVE
from mesh_dialect.solver.graph import Assignment, Graph, Node, NodeRole, Value

_Dimension = tuple[Value, int]
_Split = tuple[Value, int, Axes]


def _annotation_at(node: Node, port: int, claims: Assignment) -> Sharding | None:
    """What an annotation right beside the op says of this operand or result."""
    value = node.ports[port]
    is_operand = port < node.signature.operands
    if value is None or value.producer is None or port in node.signature.rule.unread:
        return None
    for other, other_port in value.ends[:1] if is_operand else value.ends[1:]:
        op = other.op
        if (
            other.role is NodeRole.ANNOTATION
            and isinstance(op, ShardOp)
            and op.for_users == is_operand
            and not op.open_sums
        ):
            return claims[other].shardings[other_port]
    return None


def _with(node: Node, choice: Choice, port: int, sharding: Sharding) -> Choice:
    """With as much of `sharding` at that port as the op can take."""
    for d, axes in enumerate(sharding.split):
        if node.allows(wider := choice.extended(port, d, axes)):
            choice = wider
    return choice


def _serve_users(node: Node, operands: dict[int, Sharding]) -> Choice:
    """From now on, what is annotated for this user moves no more than the op makes it."""
    ports = node.signature.ports
    costs = node.signature.costs

    def moved(choice: Choice) -> int:
        given = ((port, costs.id_of(sharding)) for port, sharding in operands.items())
        moves = ((ports[port], source, choice.ids[port]) for port, source in given)
        return sum(t.cost(old, new) // COLLECTIVE for t, old, new in moves if t.sends(old, new))

    candidates = []
    for first in operands:
        choice = node.signature.replicated
        order = (first, *operands)
        for port in order:
            choice = _with(node, choice, port, operands[port])
        candidates.append(choice)
        for port, sharding in ((port, operands[port]) for port in order):
            for way, linear in enumerate(node.signature.rule.linear):
                for axis in sharding.partial if port in linear.operands else ():
                    passing = choice.passing(way, axis, sharding.kind)
                    if passing and node.allows(passing) and moved(passing) < moved(choice):
                        candidates.append(choice := passing)
    best = min(*candidates, node.signature.replicated, key=moved)
    least = moved(best)
    node.constrain(lambda choice: moved(choice) <= least)
    return best


def _follow_annotations(node: Node, claims: Assignment) -> Choice:
    signature = node.signature
    wanted = [_annotation_at(node, port, claims) for port in range(len(node.ports))]
    given = {port: sharding for port, sharding in enumerate(wanted) if sharding is not None}
    if not given:
        return signature.replicated
    ports = (p for p, value in node.links if p not in signature.rule.unread and value.ends[1:])
    if all(port in given for port in ports) and node.allows(choice := signature.fit(wanted)):
        assert choice is not None
        node.fixed = choice
        return choice
    operands = {port: s for port, s in given.items() if port < signature.operands}
    choice = _serve_users(node, operands) if operands else signature.replicated
    for port in sorted(given.keys() - operands.keys()):
        choice = _with(node, choice, port, given[port])
    # A result that is annotated as partial asks for a split of what the op reduces.
    for sharding, kind in zip(wanted[signature.operands :], signature.rule.kinds, strict=False):
        if sharding is not None and sharding.partial and sharding.kind == kind:
            for port, own in enumerate(signature.dimensions):
                for d, factors in enumerate(own):
                    if len(factors) == 1 and factors[0] in signature.rule.reduced:
                        choice = _with(node, choice, port, Sharding([()] * d + [sharding.partial]))
    return choice


class DimensionClasses:
    """Dimensions that rules tie together, each class weighed by the arithmetic that it splits."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._parent: dict[_Dimension, _Dimension] = {}
        members: list[tuple[_Dimension, int]] = []
        for node in nodes:
            signature = node.signature
            first: dict[int, _Dimension] = {}
            for port, value in node.links:
                for d, factors in enumerate(signature.dimensions[port]):
                    if factors and factors[0] not in signature.whole:
                        self._join(first.setdefault(factors[0], (value, d)), (value, d))
            if signature.rule.heavy:
                work = signature.replicated.work * node.trips
                members += [(dimension, work) for dimension in first.values()]
        self._weights: dict[_Dimension, int] = {}
        for dimension, work in members:
            root = self.of(dimension)
            self._weights[root] = self._weights.get(root, 0) + work

    def of(self, dimension: _Dimension) -> _Dimension:
        """The one that stands for its class."""
        parent = self._parent
        while (above := parent.get(dimension)) is not None:
            parent[dimension] = parent.get(above, above)
            dimension = parent[dimension]
        return dimension

    def _join(self, first: _Dimension, second: _Dimension) -> None:
        first = self.of(first)
        second = self.of(second)
        if first != second:
            self._parent[second] = first

    def heaviest(self) -> list[_Dimension]:
        """One dimension of each class that splits some matmul or convolution."""
        return sorted(self._weights, key=lambda root: -self._weights[root])

    def factors_in(self, node: Node) -> dict[_Dimension, int]:
        """For each class that runs through the op, the factor that it is there."""
        signature = node.signature
        return {
            self.of((value, d)): factors[0]
            for port, value in node.links
            for d, factors in enumerate(signature.dimensions[port])
            if factors and factors[0] not in signature.whole
        }

    def weight(self, dimension: _Dimension) -> int:
        return self._weights.get(self.of(dimension), 0)


def spread_split(assignment: Assignment, source: _Split, seen: set[_Split]) -> None:
    """Ops that cost little go first, so that a matmul sees its operands before it decides."""
    queue = deque([source])
    heavy: deque[tuple[Node, int, int, Axes]] = deque()

    def offer(node: Node, port: int, d: int, axes: Axes) -> None:
        old = assignment[node]
        if (new := old.extended(port, d, axes)) is not old and node.allows(new):
            assignment[node] = new
            for changed, d, axes in new.splits_since(old):
                if (neighbour := node.ports[changed]) is not None:
                    queue.append((neighbour, d, axes))

    while queue or heavy:
        if not queue:
            offer(*heavy.popleft())
            continue
        value, dimension, axes = split = queue.popleft()
        if split in seen:
            continue
        seen.add(split)
        for node, port in value.ends:
            if node.signature.rule.heavy:
                heavy.append((node, port, dimension, axes))
            else:
                offer(node, port, dimension, axes)


def propagate(graph: Graph, claims: Assignment) -> Assignment:
    """Also constrains the ops that stand next to an annotation."""
    assignment = {
        node: node.fixed or claims.get(node) or _follow_annotations(node, claims)
        for node in graph.nodes
    }
    sources = [
        (value, d, axes)
        for node, choice in assignment.items()
        if choice.axes
        for port, value in node.links
        for d, axes in enumerate(choice.shardings[port].split)
        if axes
    ]
    # The batch runs through all the work, and so comes before a split of the weights.
    classes = DimensionClasses(graph.nodes)
    sources.sort(key=lambda source: -classes.weight(source[:2]))
    seen: set[_Split] = set()
    for source in sources:
        spread_split(assignment, source, seen)
    return assignment
