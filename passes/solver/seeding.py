"""A first solution: splits spread from the annotations, and no op gives up an axis it has."""

from collections import deque
from collections.abc import Iterable

from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.passes.solver.choices import Choice
from mesh_dialect.passes.solver.graph import Graph, Node, Role, Value
from mesh_dialect.sharding.mesh import Axes
from mesh_dialect.sharding.sharding import Sharding

_Dimension = tuple[Value, int]
_Split = tuple[Value, int, Axes]


def _annotation_at(node: Node, port: int) -> Sharding | None:
    """What an annotation right beside the op says of this operand or result."""
    value, is_operand = node.ports[port], port < node.signature.operands
    if value is None or value.producer is None:
        return None
    for other, other_port in value.ends[:1] if is_operand else value.ends[1:]:
        op = other.op
        if other.role is Role.ANNOTATION and isinstance(op, ShardOp) and op.for_users == is_operand:
            return other.choice.shardings[other_port]
    return None


def _adopt(node: Node, choice: Choice) -> bool:
    if choice is node.choice or not node.allows(choice):
        return False
    node.choice = choice
    return True


def _follow_annotations(node: Node) -> None:
    signature = node.signature
    wanted = [_annotation_at(node, port) for port in range(len(node.ports))]
    if not any(sharding is not None for sharding in wanted):
        return
    complete = all(wanted[port] is not None for port, _ in node.values())
    if complete and (choice := signature.fit(wanted)) is not None and node.allows(choice):
        node.choice, node.pinned = choice, True
        return
    for port, sharding in enumerate(wanted):
        for d, axes in enumerate(sharding.split if sharding else ()):
            _adopt(node, node.choice.extended(port, d, axes))
    # A result that is annotated as partial asks for a split of what the op reduces.
    for sharding, kind in zip(wanted[signature.operands :], signature.rule.kinds, strict=False):
        if sharding is not None and sharding.partial and sharding.kind == kind:
            for port, own in enumerate(signature.dimensions):
                for d, factors in enumerate(own):
                    if len(factors) == 1 and factors[0] in signature.rule.reduced:
                        _adopt(node, node.choice.extended(port, d, sharding.partial))


class _Classes:
    """Dimensions that rules tie together, each class weighed by the arithmetic that it splits."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._parent: dict[_Dimension, _Dimension] = {}
        members: list[tuple[_Dimension, int]] = []
        for node in nodes:
            signature = node.signature
            first: dict[int, _Dimension] = {}
            for port, value in node.values():
                for d, factors in enumerate(signature.dimensions[port]):
                    if factors and factors[0] not in signature.whole:
                        self._join(first.setdefault(factors[0], (value, d)), (value, d))
            if signature.rule.heavy:
                work = signature.replicated.work * node.trips
                members += [(dimension, work) for dimension in first.values()]
        self._weights: dict[_Dimension, int] = {}
        for dimension, work in members:
            root = self._find(dimension)
            self._weights[root] = self._weights.get(root, 0) + work

    def _find(self, dimension: _Dimension) -> _Dimension:
        parent = self._parent
        while (above := parent.get(dimension)) is not None:
            parent[dimension] = parent.get(above, above)
            dimension = parent[dimension]
        return dimension

    def _join(self, first: _Dimension, second: _Dimension) -> None:
        first, second = self._find(first), self._find(second)
        if first != second:
            self._parent[second] = first

    def weight(self, dimension: _Dimension) -> int:
        return self._weights.get(self._find(dimension), 0)


def _spread(source: _Split, seen: set[_Split]) -> None:
    """Ops that cost little go first, so that a matmul sees its operands before it decides."""
    queue = deque([source])
    heavy: deque[tuple[Node, int, int, Axes]] = deque()

    def offer(node: Node, port: int, d: int, axes: Axes) -> None:
        old = node.choice
        if _adopt(node, old.extended(port, d, axes)):
            for changed, d, axes in node.choice.splits_since(old):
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


def seed(graph: Graph) -> None:
    for node in graph.nodes:
        if node.role in (Role.COMPUTE, Role.LINK):
            _follow_annotations(node)
    sources = [
        (value, d, axes)
        for node in graph.nodes
        if node.choice.axes
        for port, value in node.values()
        for d, axes in enumerate(node.choice.shardings[port].split)
        if axes
    ]
    # The batch runs through all the work, and so comes before a split of the weights.
    classes = _Classes(graph.nodes)
    sources.sort(key=lambda source: -classes.weight(source[:2]))
    seen: set[_Split] = set()
    for source in sources:
        _spread(source, seen)
    for node in graph.nodes:
        if node.signature.rule.heavy:
            node.most_work = node.choice.work
        elif node.role is Role.COMPUTE:
            node.free_bytes = node.choice.tile_bytes
