"""Inlining the calls that hide from a rule what it could know: indices, weights or chunks.

JAX computes them in one function and hands them to another, as from a resize to its gradient.
"""

from collections.abc import Collection, Iterator

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from mesh_dialect.descriptions.arithmetic import Contraction
from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.descriptions.movement import Concat, Gather, Scatter, Slice, Update
from mesh_dialect.descriptions.registry import describe, kind_of
from mesh_dialect.ir.regions import inputs_of
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.support.call_sites import Calls, Site, ops_in_each_call
from mesh_dialect.passes.support.inlining import inline_calls
from mesh_dialect.rules.registry import is_repeatable
from mesh_dialect.runtime.constants import DEEPEST, may_be_sparse, origin


def _kind(op: Operation) -> type | None:
    if op.name.startswith("linalg."):  # Only its maps and its body can tell.
        return Contraction if len(op.operands) == 3 else None
    kind = kind_of(op)
    return kind if kind in (Contraction, Gather, Scatter, Slice, Update) else None


class _Trace:
    """What lies behind one value, as long as that is constants and perhaps a loop's counters."""

    def __init__(self, unknown: set[Site], takes_counters: bool = False) -> None:
        self.ops: list[Operation] = []
        self.crossed: list[Operation] = []
        self.has_counter = False
        self._unknown = unknown
        self._takes_counters = takes_counters
        self._seen: set[Site] = set()

    def resolved(self, site: Site) -> Site:
        while step := (site := site._replace(value=origin(site.value))).across():
            site, call = step
            self.crossed.append(call)
        return site

    def is_known(self, site: Site, room: int = DEEPEST) -> bool:
        site = self.resolved(site)
        if site in self._seen or site in self._unknown:
            return site in self._seen
        value = site.value
        if isinstance(value, OpResult):
            operands = (Site(own, site.calls) for own in inputs_of(value.op))
            is_known = room > 0 and is_repeatable(value.op)
            is_known = is_known and all(self.is_known(own, room - 1) for own in operands)
            self.ops.append(value.op)
        else:
            loop = value.owner.parent_op()
            is_scalar = self._takes_counters and not shape_of(value)
            is_known = self.has_counter = is_scalar and loop is not None and is_loop(loop)
        (self._seen if is_known else self._unknown).add(site)
        return is_known


def _chunk_starts(op: Operation, movement: Slice | Update) -> Iterator[SSAValue]:
    whole = op.operands[0 if isinstance(movement, Slice) else movement.into]
    part = op.results[0] if isinstance(movement, Slice) else op.operands[movement.piece]
    for d, size in zip(movement.kept, shape_of(part), strict=True):
        start = movement.ranges[d].start
        extent = shape_of(whole)[d]
        divides = size and extent and 1 < size < extent and extent % size == 0
        if divides and isinstance(start, FromOperand):
            yield op.operands[start.operand]


def _hiding_indices(site: Site, unknown: set[Site]) -> Iterator[Operation]:
    """One known entry of the index vectors is enough."""
    outer = _Trace(unknown)
    site = outer.resolved(site)
    join = site.value.owner
    is_joined = isinstance(join, Operation) and isinstance(describe(join), Concat)
    for piece in join.operands if isinstance(join, Operation) and is_joined else [site.value]:
        trace = _Trace(unknown)
        if any(size != 1 for size in shape_of(piece)) and trace.is_known(Site(piece, site.calls)):
            yield from outer.crossed + trace.crossed


def _hiding(op: Operation, calls: Calls, unknown: set[Site]) -> Iterator[Operation]:
    kind = _kind(op)
    if kind is Contraction:
        for operand in op.operands[:2]:
            trace = _Trace(unknown)
            if trace.is_known(Site(operand, calls)) and may_be_sparse(trace.ops):
                yield from trace.crossed if isinstance(describe(op), Contraction) else ()
    elif kind is Gather or kind is Scatter:
        yield from _hiding_indices(Site(op.operands[len(op.results)], calls), unknown)
    elif len(op.operands) > 1 and isinstance(movement := describe(op), Slice | Update):
        for start in _chunk_starts(op, movement):
            trace = _Trace(set(), takes_counters=True)
            if trace.is_known(Site(start, calls)) and trace.has_counter:
                yield from trace.crossed


def expose_constants(functions: Collection[FuncOp]) -> bool:
    """Returns whether any call was inlined."""
    if len(functions) < 2:
        return False
    unknown: set[Site] = set()
    ops = ops_in_each_call(functions, lambda op: _kind(op) is not None)
    hiding = {call: None for op, calls in ops for call in _hiding(op, calls, unknown)}
    inline_calls(hiding)
    return bool(hiding)
