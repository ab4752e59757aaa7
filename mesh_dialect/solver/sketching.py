"""What moves count on before a solution is finished: the fusion of the program on whole tensors.

A reshard or a halo can end a fused chain, so these are guesses. A `Solution` has the real figures.
"""

from functools import cache
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.listings import Lister
from mesh_dialect.analysis.trips import unchanged_carry
from mesh_dialect.cost import listing
from mesh_dialect.cost.listing import Item, called_listings
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.machine.machine import FUSED, MatrixShape
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.graph import Graph, Node, NodeRole, Stretch, Value

Items = dict[Operation, Item]


def items_of(graph: Graph, lister: Lister) -> Items:
    listings = called_listings(lister.function(graph.root.function), {})
    return {item.origin: item for each in listings for item in each.walk()}


def _is_fused(value: SSAValue, items: Items) -> bool:
    value = unannotated(value)
    return isinstance(value, OpResult) and items[value.op].is_free


def account_for_buffers(graph: Graph, items: Items) -> None:
    """Marks the values that need no buffer of their own, and those that keep theirs for longer."""
    given_up = donated(graph.root.function)
    for i, argument in enumerate(graph.root.function.args):
        if i not in given_up and argument in graph.root.values:
            graph.root.values[argument].kept_until = graph.steps
    kernels = []
    for node in reversed(graph.nodes):
        if node.role is NodeRole.COMPUTE and items[node.op].is_free:
            for value in node.results():
                value.is_fused = True
                _hold_operands(node, value)
        elif node.role is NodeRole.COMPUTE:
            kernels.append(node)
        elif node.role is NodeRole.LINK and is_loop(node.op):
            if any(unchanged_carry(value.ssa) for value in node.results()):
                for value in node.results():
                    value.is_alias = True
        elif node.role is NodeRole.ANNOTATION:
            _account_for_annotation(node, items)
    for node in kernels:
        _account_for_kernel(node, items[node.op])


def _account_for_annotation(node: Node, items: Items) -> None:
    """An annotation that its operand already meets is that operand's buffer."""
    source = node.ports[0]
    if source is None or source.producer is None:
        return
    is_argument = source.producer.role is NodeRole.ARGUMENT
    if not is_argument and not _is_fused(source.ssa, items):
        return
    for value in node.results():
        if not value.is_alias:
            value.is_alias = is_argument
            value.is_fused = not is_argument
            _hold_operands(node, value)


def _account_for_kernel(node: Node, item: Item) -> None:
    results = list(node.results())
    operands = [value for port, value in node.links if port < node.signature.operands]
    is_inline = item.work.role is listing.Role.INLINE and len(results) == 1
    if item.updated or (is_inline and any(_ends_at(value, node) for value in operands)):
        for value in results:  # It is written over an operand.
            value.born += 1
    copied = [node.op.operands[i] for i in item.work.copied]
    for value in operands if copied and node.signature.rule.heavy else ():
        if value.ssa in copied:
            value.rearranged_by += tuple(r for r in value.readers if r.node is node)[:1]


def _ends_at(value: Value, node: Node) -> bool:
    """Whether `node` is the last to need a buffer of its result's size."""
    is_alike = value.tensor is node.signature.ports[-1] and not (value.is_fused or value.is_alias)
    return (
        is_alike and not value.kept_until and all(r.held.last <= node.time for r in value.readers)
    )


def _hold_operands(node: Node, fused: Value) -> None:
    """They are read only when `fused` is."""
    last = 0
    for reader in fused.readers:
        last = max(last, reader.held.last)
    for port, operand in node.links:
        for reader in operand.readers if port < node.signature.operands else ():
            if reader.node is node and reader.held.last < last:
                reader.held = Stretch(reader.held.first, last)


class _KernelPart(NamedTuple):
    """What a node adds to the kernels, on whole tensors."""

    matrix_flops: int
    vector_flops: int
    element: str
    stored_ports: tuple[int, ...]
    work_port: int | None
    inner_bytes: int = 0
    """What a chain writes and reads again between its own ops."""
    shape: MatrixShape | None = None

    def cost(self, choice: Choice) -> int:
        signature = choice.signature
        sizes = choice.elements
        if self.work_port is None:
            touched = max(sizes)
            share = choice.work / max(signature.replicated.work, 1)
        else:  # A slice or an update does not touch the rest of its tensor.
            touched = sizes[self.work_port]
            share = touched / max(signature.replicated.elements[self.work_port], 1)
        moved = self.inner_bytes * share
        for port in self.stored_ports:
            moved += min(sizes[port], touched) * signature.ports[port].element_bytes
        machine = signature.costs.machine
        assert machine is not None
        flops = self.matrix_flops * share, self.vector_flops * share
        shape = self.shape
        if shape is not None and shape != FUSED:
            shape = MatrixShape.of(flops[0], sizes[0], sizes[1], sizes[signature.operands])
        seconds = machine.kernel_seconds(*flops, self.element, moved, shape)
        return signature.costs.of_seconds(seconds)


def time_kernels(graph: Graph, items: Items) -> None:
    timer = cache(lambda part: cache(part.cost))
    for node in graph.nodes:
        if node.role in (NodeRole.COMPUTE, NodeRole.FALLBACK):
            chain = [items[op] for op in (node.op, *node.absorbed)]
            if not all(item.work.is_pointer for item in chain):
                node.kernel_cost = timer(_part_of(node, chain))
        elif (
            node.role in (NodeRole.LINK, NodeRole.RESULT)
            and (fed := node.ports[0])
            and not fed.producer
        ):
            # A constant is written out to cross a call or a loop.
            node.kernel_cost = timer(_KernelPart(0, 0, "", (0,), None))


def _part_of(node: Node, chain: list[Item]) -> _KernelPart:
    inner = (result for item in chain[1:] if not item.is_free for result in item.results)
    return _KernelPart(
        sum(item.work.matrix_flops for item in chain),
        sum(item.work.vector_flops for item in chain),
        max(item.work.element for item in chain),
        tuple(port for port, value in node.links if not value.is_fused),
        node.work_port,
        2 * sum(result.size for result in inner),
        chain[0].work.shape if len(chain) == 1 else None,
    )
