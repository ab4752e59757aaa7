"""Rewrites the stencil ops of some functions.

A temp lies in a tensor as large as the fields around it, though only some of its points are set.
So a point is on the same device in all of them, and only halos travel.
"""

from collections.abc import Collection, Iterable
from math import prod

from xdsl.dialects import memref, stencil
from xdsl.dialects.builtin import FunctionType, MemRefType, ShapedType
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import callee_of, calls_in
from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.shard_op import ShardingOp
from mesh_dialect.ir.symbols import lookup_function
from mesh_dialect.ir.types import tensor_type
from mesh_dialect.passes.buffers.boundary import materialize, to_tensor
from mesh_dialect.passes.stencil.fields import is_field, memref_types
from mesh_dialect.passes.stencil.grid_boxes import (
    Domain,
    contains,
    declared_domain,
    domain_of,
    is_temp,
    needs_of,
    parts_of,
    passes_temp_on,
    union,
)
from mesh_dialect.passes.stencil.kernel import Grid, may_skip_points, write_result
from mesh_dialect.rules.local.tensors import TensorBuilder


def _points(domain: Domain) -> int:
    return prod(map(len, domain))


def _makes_temps(op: Operation | Block) -> bool:
    """Whether its results can be computed for any points, straight into another tensor."""
    if isinstance(op, stencil.ApplyOp | stencil.CombineOp):
        return True
    return isinstance(op, ShardingOp) and passes_temp_on(op) and _makes_temps(op.src.owner)


def _is_only_stored(value: OpResult) -> bool:
    use = value.get_unique_use()
    if use is None or use.operation.parent is not value.op.parent:
        return False
    return isinstance(use.operation, stencil.StoreOp | stencil.CombineOp | ShardingOp)


def _has_gaps(value: SSAValue) -> bool:
    """Whether storing it leaves some points as they were."""
    op = value.owner
    if isinstance(op, stencil.CombineOp):
        return bool(op.lowerext or op.upperext) or any(map(_has_gaps, op.operands))
    if isinstance(op, ShardingOp):
        return _has_gaps(op.src)
    return isinstance(op, stencil.ApplyOp) and may_skip_points(op)


def _element(type_: Attribute) -> Attribute:
    assert isinstance(type_, stencil.StencilType)
    if isinstance(type_.element_type, ShapedType):
        raise ValueError(f"its points are {type_.element_type}; partition it before tensorizing")
    return type_.element_type


class _Lowering:
    """Of one function."""

    def __init__(self, function: FuncOp, types: dict[SSAValue, MemRefType]) -> None:
        self.function = function
        self._types = types
        self._needed: dict[SSAValue, Domain] = {}
        self._fields: dict[SSAValue, Domain | None] = {}
        self._buffers: dict[SSAValue, SSAValue] = {}
        """The memref behind each field that a stencil op gives."""
        self._grids: dict[SSAValue, Grid] = {}
        self._inputs: dict[Operation, dict[int, Grid]] = {}
        """Of each apply, as they were where it stands."""
        self._old_ops: list[Operation] = []
        self.build = TensorBuilder(Block())

    def run(self) -> None:
        for op in reversed(list(self.function.walk())):
            if op.name.startswith("dmp."):
                advice = "give the program before distribute-stencil"
                raise MeshError(f"this {op.name} belongs to per-device code; {advice}", op)
            if not isinstance(op, stencil.AccessOp | stencil.DynAccessOp):
                with errors_at(op, f"cannot partition or run this {op.name}: "):
                    for value, points in needs_of(op, self._needed):
                        self._needed[value] = union(self._needed.get(value), points)
        with errors_at(self.function, "cannot partition or run this function: "):
            self._rewrite_regions(self.function)
        for op in reversed(self._old_ops):
            Rewriter.erase_op(op)
        ends = (block.last_op for block in self.function.body.blocks)
        returned = next((end.operand_types for end in ends if isinstance(end, ReturnOp)), ())
        arguments = self.function.body.blocks[0].arg_types
        self.function.function_type = FunctionType.from_lists(arguments, returned)

    def _retype(self, value: SSAValue) -> None:
        """A value that an op of another dialect defines."""
        if is_temp(value):
            domain = declared_domain(value)
            type_ = tensor_type(tuple(map(len, domain)), _element(value.type))
            new = Rewriter.replace_value_with_new_type(value, type_)
            self._grids[new] = Grid(new, domain)
        elif value in self._types:
            domain = domain_of(value.type)
            self._fields[Rewriter.replace_value_with_new_type(value, self._types[value])] = domain

    def _rewrite_regions(self, op: Operation) -> None:
        for block in (block for region in op.regions for block in region.blocks):
            for argument in block.args:
                self._retype(argument)
            for inner in ops_of(block):
                with errors_at(inner, f"cannot partition or run this {inner.name}: "):
                    self._rewrite(inner)

    def _rewrite(self, op: Operation) -> None:
        self.build = TensorBuilder(Block())
        self.build.location = op.location
        is_ours = op.name.startswith("stencil.") or bool(op.results and passes_temp_on(op))
        if is_ours:
            self._emit(op)
            self._old_ops.append(op)
        else:
            for i, value in enumerate(op.operands):
                if is_temp(value):
                    op.operands[i] = self._grids[value].cut(self.build, declared_domain(value))
                elif value in self._buffers:
                    op.operands[i] = self._buffers[value]
        Rewriter.inline_block(self.build.block, InsertPoint.before(op))
        if not is_ours:
            self._rewrite_regions(op)
            for result in op.results:
                self._retype(result)

    def _buffer(self, field: SSAValue) -> SSAValue:
        return self._buffers.get(field, field)

    def _contents(self, field: SSAValue) -> Grid:
        domain = self._fields[field]
        if domain is None:
            raise ValueError("its field has no bounds; give it some with stencil.cast")
        return Grid(to_tensor(self.build, self._buffer(field), writable=False), domain)

    def _define(self, field: SSAValue, buffer: SSAValue) -> None:
        if not isinstance(buffer.type, MemRefType):
            raise ValueError(f"only a memref can become a field, unlike {buffer.type}")
        type_ = self._types.get(field, field.type)
        assert isinstance(type_, MemRefType)
        if buffer.type != type_:
            buffer = self.build.value(memref.CastOp.get(buffer, type_))
        self._buffers[field] = buffer
        self._fields[field] = domain_of(field.type)

    def _allocate(self, field: SSAValue) -> None:
        """One that only stencils see is as large as a temp would be."""
        domain = declared_domain(field)
        stencil_ops = stencil.ApplyOp | stencil.LoadOp | stencil.StoreOp
        if all(isinstance(use.operation, stencil_ops) for use in field.uses):
            domain = self._frame((), domain)
        type_ = MemRefType(_element(field.type), map(len, domain))
        self._buffers[field] = self.build.value(memref.AllocOp([], [], type_))
        self._fields[field] = domain

    def _store(self, temp: SSAValue, field: SSAValue, points: Domain) -> None:
        stored = self._write(temp, points, self._contents(field))
        materialize(self.build, stored.tensor, self._buffer(field))

    def _emit(self, op: Operation) -> None:
        build = self.build
        for type_ in op.result_types:
            if isinstance(type_, stencil.StencilType):
                _element(type_)
        match op:
            case stencil.AllocOp():
                self._allocate(op.field)
            case stencil.CastOp() | stencil.ExternalLoadOp():
                self._define(op.results[0], self._buffer(op.field))
            case stencil.ExternalStoreOp():
                if not isinstance(op.field.type, MemRefType):
                    raise ValueError(f"a field can go only to a memref, unlike {op.field.type}")
                build.add(memref.CopyOp(self._buffer(op.temp), op.field))
            case stencil.LoadOp():
                self._grids[op.res] = self._contents(op.field)
            case stencil.StoreOp():
                self._store(op.temp, op.field, domain_of(op.bounds) or ())
            case stencil.BufferOp() if is_field(op.res):
                self._allocate(op.res)
                self._store(op.temp, op.res, declared_domain(op.res))
            case stencil.BufferOp():
                if op.temp in self._grids:
                    self._grids[op.res] = self._grids[op.temp]
            case ShardingOp() if op.src in self._grids:
                self._grids[op.result] = self._annotated(op, self._grids[op.src])
            case stencil.ApplyOp():
                self._apply(op)
            case stencil.CombineOp() | ShardingOp():
                self._compute_results(op)
            case _:
                raise ValueError("it stands outside of a stencil.apply")

    def _annotated(self, op: Operation, grid: Grid) -> Grid:
        annotation = op.create(
            operands=[grid.tensor],
            result_types=[grid.tensor.type],
            properties=dict(op.properties),
            attributes=dict(op.attributes),
        )
        self.build.add(annotation).location = op.location
        return Grid(annotation.results[0], grid.domain)

    def _apply(self, op: stencil.ApplyOp) -> None:
        inputs = self._inputs[op] = {}
        for i, value in enumerate(op.args):
            if value in self._grids:
                inputs[i] = self._grids[value]
            elif value in self._fields and op.region.block.args[i].first_use:
                inputs[i] = self._contents(value)
        for i, field in enumerate(op.dest):
            points = domain_of(op.bounds) or ()
            stored = write_result(self.build, op, i, inputs, points, self._contents(field))
            materialize(self.build, stored.tensor, self._buffer(field))
        self._compute_results(op)

    def _compute_results(self, op: Operation) -> None:
        """Those that are only stored wait for that."""
        for result in op.results:
            if result in self._needed and not _is_only_stored(result):
                points = self._needed[result]
                frame = self._frame(self._inputs.get(op, {}).values(), points)
                sizes = [*map(len, frame)]
                element = _element(result.type)
                if _has_gaps(result):
                    blank = self.build.full(sizes, self.build.scalar(0, element))
                else:
                    blank = self.build.empty(sizes, element)
                self._grids[result] = self._write(result, points, Grid(blank, frame))

    def _frame(self, grids: Iterable[Grid], points: Domain) -> Domain:
        """That of the largest of `grids`, or else of the smallest field, that has those points."""
        inputs = (grid.domain for grid in grids)
        fields = filter(None, self._fields.values())
        frames = *sorted(inputs, key=_points, reverse=True), *sorted(fields, key=_points)
        return next((frame for frame in frames if contains(frame, points)), points)

    def _write(self, temp: SSAValue, points: Domain, into: Grid) -> Grid:
        """`into` with those points of `temp`."""
        op = temp.owner
        if temp in self._grids and not (_makes_temps(op) and _has_gaps(temp)):
            piece = self._grids[temp].cut_for(self.build, points, into.domain)
            return into.written(self.build, piece, points)
        assert isinstance(temp, OpResult)
        if isinstance(op, stencil.ApplyOp):
            build = TensorBuilder(self.build.block)
            build.location = op.location
            with errors_at(op, f"cannot partition or run this {op.name}: "):
                return write_result(build, op, temp.index, self._inputs[op], points, into)
        if isinstance(op, stencil.CombineOp):
            for part, own in parts_of(op, temp.index, points):
                into = self._write(part, own, into)
            return into
        return self._annotated(temp.op, self._write(temp.op.operands[0], points, into))


def lower_stencils(functions: Collection[FuncOp]) -> None:
    """`functions` include their callees."""
    called = {callee_of(call) for function in functions for call in calls_in(function)}
    types = memref_types(functions, {callee for callee in called if callee})
    for function in functions:
        _Lowering(function, types).run()
    for call in (call for function in functions for call in calls_in(function)):
        assert isinstance(call, CallOp)
        callee = lookup_function(call, call.callee.string_value())
        if callee is not None and not callee.body.blocks:
            callee.function_type = FunctionType.from_lists(call.operand_types, call.result_types)
