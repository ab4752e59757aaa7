"""What the values of a function are computed from, through its loops, branches and calls."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.analysis.calls import callee_of, callees_first
from mesh_dialect.analysis.reaching import reached
from mesh_dialect.descriptions.control import all_links_of
from mesh_dialect.ir.collectives import RecvOp, SendOp
from mesh_dialect.ir.types import element_of

_Origin = Attribute | int
"""An element type, or the number of one of the function's arguments."""
_Flow = tuple[Sequence[Hashable], Sequence[Hashable]]
"""Sources, and the targets that depend on each of them."""
_MESSAGES = "messages"


def _flows_through(op: Operation) -> list[_Flow]:
    """Control flow keeps its values apart. In any other op, everything reaches everything."""
    blocks = [block for region in op.regions for block in region.blocks]
    users = [op, *filter(None, (block.last_op for block in blocks))]
    links = all_links_of(op) or []
    linked = {use for link in links for use in link.sources}
    others = [v for user in users for i, v in enumerate(user.operands) if (user, i) not in linked]
    flows: list[_Flow] = [
        ([user.operands[i] for user, i in link.sources], link.targets) for link in links
    ]
    flows.append((others, [*op.results, *(value for block in blocks for value in block.args)]))
    if isinstance(op, SendOp):
        flows.append((others, [_MESSAGES]))
    elif isinstance(op, RecvOp):
        flows.append(([_MESSAGES], op.results))
    return flows


class _Analysis:
    def __init__(self, entry: FuncOp) -> None:
        self.origins: dict[FuncOp, list[list[_Origin]]] = {}
        for function in callees_first(entry):
            self.origins[function] = self._trace(function)

    def flows(self, ops: Sequence[Operation]) -> Iterator[_Flow]:
        for op in ops:
            callee = callee_of(op)
            if callee is not None and callee in self.origins:
                for result, origins in zip(op.results, self.origins[callee], strict=False):
                    yield [op.operands[o] if isinstance(o, int) else o for o in origins], [result]
                continue
            yield from (through := _flows_through(op))
            if op.regions:
                inner = [o for region in op.regions for block in region.blocks for o in block.ops]
                yield from self.flows(inner)
                yield from through

    def _trace(self, function: FuncOp) -> list[list[_Origin]]:
        """Sets of origins are bit masks, which a training step's many values can afford."""
        flows = list(self.flows([o for b in function.body.blocks for o in b.ops]))
        bits: dict[_Origin, int] = {}
        masks: dict[Hashable, int] = defaultdict(int)

        def bit(origin: _Origin) -> int:
            return bits.setdefault(origin, 1 << len(bits))

        for node in {node for sources, _ in flows for node in sources}:
            if isinstance(node, SSAValue | Attribute):
                masks[node] = bit(element_of(node))
        for number, argument in enumerate(function.args):
            masks[argument] |= bit(number)
        changed = True
        while changed:
            changed = False
            for sources, targets in flows:
                mask = 0
                for source in sources:
                    mask |= masks[source]
                for target in targets:
                    if mask & ~masks[target]:
                        masks[target] |= mask
                        changed = True
        end = function.get_return_op()
        returned = end.operands if end else ()
        return [[origin for origin, b in bits.items() if masks[v] & b] for v in returned]


def elements_behind(function: FuncOp) -> list[list[Attribute]]:
    """For each result, the element types of the values that it depends on, itself included."""
    results = _Analysis(function).origins[function]
    return [[origin for origin in origins if not isinstance(origin, int)] for origins in results]


def independent_of(source: SSAValue, function: FuncOp) -> set[SSAValue]:
    """The results of the function's own ops that `source` cannot change."""
    ops = list(function.body.block.ops)
    targets: dict[Hashable, list[Hashable]] = defaultdict(list)
    for sources, own_targets in _Analysis(function).flows(ops):
        for own in sources:
            targets[own] += own_targets
    dependent = reached([source], targets.__getitem__)
    return {result for op in ops for result in op.results if result not in dependent}
