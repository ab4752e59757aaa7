"""Reading the listing of a function off its IR."""

from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue

from mesh_dialect.analysis.calls import callee_of, callees_first, is_private
from mesh_dialect.analysis.donation import donated, kept_copies
from mesh_dialect.analysis.eager import eager_work
from mesh_dialect.analysis.work import extent_of, flow_of, work_of
from mesh_dialect.cost.fusion import fuse, work_of_call
from mesh_dialect.cost.listing import INDEX, Buffer, Flow, Item, Listing, Role, Work
from mesh_dialect.descriptions.control import CONTROL_FLOW
from mesh_dialect.dialects.aten import AtenOp
from mesh_dialect.dialects.forms import SELF_CONTAINED, ByForm, form_of
from mesh_dialect.dialects.shortcuts import operands_in, ops_of
from mesh_dialect.ir.regions import captured_values

Buffers = dict[Any, Buffer]
"""By value. One that is missing is an `INDEX`."""


def add_kept_buffers(function: FuncOp, listing: Listing) -> None:
    """Marks the arguments that the caller still holds, and adds the copies that it keeps."""
    if is_private(function):
        return
    arguments = zip(function.args, listing.arguments, strict=False)
    if copies := sum(kept_copies(value) * buffer.size for value, buffer in arguments):
        listing.arguments[-1].size += copies
    given_up = donated(function)
    listing.kept = frozenset(own for i, own in enumerate(listing.arguments) if i not in given_up)


_PRICED_BY_FORM = (*SELF_CONTAINED, "mesh.shard")


class Lister:
    """Reads each op and function once. Make a new one after the IR changes.

    It also reads programs on whole tensors, where an annotation is a view.
    """

    def __init__(self) -> None:
        self._functions: dict[FuncOp, Listing] = {}
        self._works: dict[Operation, Work] = {}
        self._by_form: ByForm[Work] = ByForm()
        self._flows: dict[Operation, Flow | None] = {}

    def forget_order(self) -> None:
        """After ops were moved, added or erased, but none was changed."""
        self._functions.clear()
        self._flows.clear()

    def work(self, op: Operation) -> Work:
        work = self._works.get(op)
        if work is None:
            form = form_of(op) if op.name.startswith(_PRICED_BY_FORM) else None
            work = self._by_form.get(form)
            if work is None:
                work = work_of(op)
                if isinstance(op, AtenOp):
                    work = eager_work(op, work)
                if form is not None:
                    self._by_form.add(form, op, work)
            self._works[op] = work
        return work

    def flow(self, op: Operation) -> Flow | None:
        if not op.regions and op.name not in CONTROL_FLOW:
            return None
        if op not in self._flows:
            self._flows[op] = flow_of(op)
        return self._flows[op]

    def function(self, entry: FuncOp) -> Listing:
        for function in callees_first(entry, self._functions):
            listing = self._region(function.body, {}, None)
            add_kept_buffers(function, listing)
            self._functions[function] = listing
        return self._functions[entry]

    def _region(self, region: Region, buffers: Buffers, origin: Any) -> Listing:
        """The blocks of a control-flow graph each count once, in the order of the text."""
        listing = Listing()
        for block in region.blocks:
            extents = tuple(map(extent_of, block.args))
            if block is region.first_block:
                arguments = [listing.add_argument(extent) for extent in extents]
            else:
                entry = Work(Role.OPAQUE, extents, is_pointer=True)
                arguments = listing.add(origin or block.first_op, entry, ()).results
            buffers.update(zip(block.args, arguments, strict=True))
            self._add_ops(listing, ops_of(block), buffers, origin)
        return fuse(listing)

    def fragment(self, block: Block, inputs: Sequence[SSAValue]) -> Listing:
        """To be pasted into another listing, and so not fused."""
        fragment = Listing()
        buffers: Buffers = {value: fragment.add_argument(extent_of(value)) for value in inputs}
        *ops, end = ops_of(block)
        self._add_ops(fragment, ops, buffers)
        results = [buffers.get(value, INDEX) for value in operands_in(end)]
        fragment.add(end, Work(Role.OPAQUE), results)
        return fragment

    def _add_ops(
        self, listing: Listing, ops: Iterable[Operation], buffers: Buffers, origin: Any = None
    ) -> None:
        """Adds their results to `buffers`. Without an `origin`, each op is its item's own."""
        for op in ops:
            item = self._add(listing, op, buffers, origin)
            for result, buffer in zip(op.results, item.results, strict=True):
                buffers[result] = buffer

    def _add(self, listing: Listing, op: Operation, buffers: Buffers, origin: Any) -> Item:
        operands = [buffers.get(value, INDEX) for value in operands_in(op)]
        work = self.work(op)
        flow = self.flow(op)
        if flow is not None:
            bodies = [self._region(region, buffers, origin) for region in op.regions]
            return listing.add_flow(origin or op, work, operands, flow, bodies)
        # A recursive call finds no listing yet.
        callee = self._functions.get(callee_of(op)) if op.name == "func.call" else None  # pyright: ignore[reportArgumentType]
        if callee is not None:
            work = work_of_call(work, callee)
        item = listing.add(origin or op, work, operands)
        item.callee = callee
        if op.regions:
            captured: Iterable[SSAValue] = captured_values(op)
            item.captured = [buffers[value] for value in captured if value in buffers]
        return item
