"""What a compiler makes of the graph's ops: fused chains, updates in place, and kernels to time."""

from functools import cache
from typing import NamedTuple

from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.flops import matrix_flops, vector_flops
from mesh_dialect.analysis.fusion import Fusion
from mesh_dialect.analysis.fusion import Role as FusionRole
from mesh_dialect.analysis.trips import unchanged_carry
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.ir.types import element_of
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.graph import Graph, Node, Reader, Role, Span, Value


def account_for_buffers(graph: Graph, fusion: Fusion) -> None:
    """Marks the values that need no buffer of their own, and those that keep theirs for longer."""
    given_up = donated(graph.root.function)
    for i, argument in enumerate(graph.root.function.args):
        if i not in given_up and argument in graph.root.values:
            graph.root.values[argument].kept_until = graph.steps
    kernels = []
    for node in reversed(graph.nodes):
        if node.role is Role.COMPUTE and fusion.is_free(node.op):
            for value in node.results():
                value.is_fused = True
                _hold_operands(node, value)
        elif node.role is Role.COMPUTE:
            kernels.append(node)
        elif node.role is Role.LINK and is_loop(node.op):
            if any(unchanged_carry(value.ssa) for value in node.results()):
                for value in node.results():
                    value.is_alias = True
        elif node.role is Role.ANNOTATION and (source := node.ports[0]) and source.producer:
            # An annotation that its operand already meets is that operand's buffer.
            is_argument = source.producer.role is Role.ARGUMENT
            for value in node.results() if is_argument or fusion.is_fused(source.ssa) else ():
                if not value.is_alias:
                    value.is_alias, value.is_fused = is_argument, not is_argument
                    _hold_operands(node, value)
    for node in kernels:
        _account_for_kernel(node, fusion)


def _account_for_kernel(node: Node, fusion: Fusion) -> None:
    op, results = node.op, list(node.results())
    operands = [value for port, value in node.links if port < node.signature.operands]
    is_inline = fusion.role(op) is FusionRole.INLINE and len(results) == 1
    if fusion.updated_operand(op) or (is_inline and any(_ends_at(v, node) for v in operands)):
        for value in results:  # It is written over an operand.
            value.born += 1
    for value in operands if node.signature.rule.heavy else ():
        if fusion.rearranged_bytes(op, lambda ssa, own=value.ssa: ssa is own):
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
        readers = operand.readers if port < node.signature.operands else ()
        for i, (user, own, place, time, held) in enumerate(readers):
            if user is node and held.last < last:
                operand.readers[i] = Reader(node, own, place, time, Span(held.first, last))


class _Kernel(NamedTuple):
    """An op's part of a kernel, on whole tensors."""

    matrix_flops: int
    vector_flops: int
    element: str
    stored_ports: tuple[int, ...]
    work_port: int | None

    def cost(self, choice: Choice) -> int:
        signature, port = choice.signature, self.work_port
        costs, tensors = signature.costs, signature.ports
        sizes = choice.elements
        share, touched = choice.work / max(signature.replicated.work, 1), max(sizes)
        if port is not None:  # A slice or an update does not touch the rest of its tensor.
            touched = sizes[port]
            share = touched / max(signature.replicated.elements[port], 1)
        moved = sum(min(sizes[p], touched) * tensors[p].element_bytes for p in self.stored_ports)
        assert costs.machine is not None
        flops = self.matrix_flops * share, self.vector_flops * share
        return costs.of_seconds(costs.machine.kernel_seconds(*flops, self.element, moved))


def time_kernels(graph: Graph, fusion: Fusion) -> None:
    timer = cache(lambda kernel: cache(kernel.cost))
    for node in graph.nodes:
        if node.role in (Role.COMPUTE, Role.FALLBACK) and not fusion.only_points(node.op):
            op, description = node.op, fusion.descriptions[node.op]
            stored = tuple(port for port, value in node.links if not value.is_fused)
            element = str(element_of((op.operands or op.results)[0]))
            flops = matrix_flops(op, description), vector_flops(op, description)
            node.kernel_cost = timer(_Kernel(*flops, element, stored, node.work_port))
        elif node.role in (Role.LINK, Role.RESULT) and (fed := node.ports[0]) and not fed.producer:
            # A constant is written out to cross a call or a loop.
            node.kernel_cost = timer(_Kernel(0, 0, "", (0,), None))
