"""The memref that each field is."""

from collections.abc import Collection, Iterator, Sequence

from xdsl.dialects import stencil
from xdsl.dialects.builtin import MemRefType, NoneAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.descriptions.control import all_links_of
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.shard_op import ShardingOp


def is_field(value: SSAValue) -> bool:
    return isinstance(value.type, stencil.FieldType)


def _only_enters_stencils(value: SSAValue) -> bool:
    """Whether a memref argument could take a static shape, and no op would notice."""
    if not isinstance(value.type, MemRefType) or not isinstance(value.type.layout, NoneAttr):
        return False
    return all(
        isinstance(op := use.operation, stencil.ExternalLoadOp | stencil.ExternalStoreOp)
        or (isinstance(op, ShardingOp) and _only_enters_stencils(op.result))
        for use in value.uses
    )


def _aliases(op: Operation) -> Iterator[Sequence[SSAValue]]:
    """Groups of values that have one shape."""
    if isinstance(op, ShardingOp | stencil.CastOp | stencil.ExternalLoadOp):
        yield op.operands[0], op.results[0]
    elif op.name == "arith.select":
        yield *op.operands[1:], *op.results
    elif (callee := callee_of(op)) is not None:
        yield from zip(op.operands, callee.args, strict=True)
        for end in (block.last_op for block in callee.body.blocks):
            if isinstance(end, ReturnOp):
                yield from zip(op.results, end.operands, strict=True)
    else:
        for link in all_links_of(op) or ():
            yield *(user.operands[i] for user, i in link.sources), *link.targets


def memref_types(
    functions: Collection[FuncOp], called: Collection[FuncOp]
) -> dict[SSAValue, MemRefType]:
    """A `?` takes the size that a cast gives it, since only a known size may split unevenly.

    So does that of an argument which is a memref only to be loaded as a field.
    """
    ops = [op for function in functions for op in function.walk()]
    blocks = [block for op in ops for region in op.regions for block in region.blocks]
    values = [*(v for op in ops for v in op.results), *(v for block in blocks for v in block.args)]
    members: dict[SSAValue, None] = dict.fromkeys(filter(is_field, values))
    pending: list[SSAValue] = [
        argument for f in functions if f not in called for argument in f.args
    ]
    for value in pending:
        if _only_enters_stencils(value):
            members[value] = None
            pending += (
                u.operation.results[0] for u in value.uses if isinstance(u.operation, ShardingOp)
            )
    groups = DisjointSet[SSAValue](list(members))
    for op in ops:
        for group in _aliases(op):
            known = [value for value in group if value in members]
            for value in known[1:]:
                groups.union(known[0], value)

    def own_type(value: SSAValue) -> MemRefType:
        type_ = value.type
        if isinstance(type_, stencil.FieldType):
            return MemRefType(type_.element_type, type_.get_shape())
        assert isinstance(type_, MemRefType)
        return type_

    static: dict[SSAValue, MemRefType] = {}
    for value in members:
        type_ = own_type(value)
        if type_.has_static_shape():
            other = static.setdefault(groups.find(value), type_)
            if (other.shape, other.element_type) != (type_.shape, type_.element_type):
                place = (
                    value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
                )
                raise MeshError(f"one field is used as {other} and as {type_}", place)
    return {value: static.get(groups.find(value)) or own_type(value) for value in members}
