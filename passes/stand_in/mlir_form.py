"""What `--print-as-mlir-opt` rewrites before it prints. Every device computes the same after it."""

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsolatedFromAbove

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.diagnostics import errors_at
from mesh_dialect.ir.blocks import HALO_SIZES, OFFSETS
from mesh_dialect.ir.interface import INTERFACE, is_partitioned
from mesh_dialect.passes.registry import PASSES, UPSTREAM_PASSES

_ANNOTATIONS = ("mesh.shard", "shard.shard")
_PARTITIONING = ("mesh-partition", "mesh-spmdization")


class MLIRForm:
    """Made before the passes run, since the form of the output depends on the input."""

    def __init__(self, module: ModuleOp, passes: Sequence[ModulePass]) -> None:
        only_upstreams = all(p.name in UPSTREAM_PASSES or p.name not in PASSES for p in passes)
        self._stays_in_shard = only_upstreams and _has(module, "shard.grid")
        self._is_propagated = any(p.name == "sharding-propagation" for p in passes)
        self._is_partitioned = any(p.name in _PARTITIONING for p in passes)
        self._is_folded = any(p.name == "test-constant-fold" for p in passes[-1:])
        self._written = {_origin(op) for op in module.walk() if op.name in _ANNOTATIONS}

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        if self._is_partitioned:
            from mesh_dialect.passes.stand_in.initial_values import branch_on_first_device

            branch_on_first_device(ctx, module)
        if self._stays_in_shard and _has(module, "mesh.mesh"):
            PASSES["convert-mesh-to-shard"]()().rewrite(ctx, module)
        is_in_shard = _has(module, "shard.grid")
        for function in [op for op in module.walk() if isinstance(op, FuncOp)]:
            if is_in_shard and is_partitioned(function):
                from mesh_dialect.passes.stand_in.halo_updates import write_halo_updates

                with errors_at(function, f"bad `{INTERFACE}`: "):
                    write_halo_updates(function)
            if is_in_shard or is_partitioned(function):
                _drop_records(function)
            if self._is_propagated and function.body.blocks:
                self._drop_implied_annotations(function)
            if self._is_folded and function.body.blocks:
                _hoist_constants(function)

    def _drop_implied_annotations(self, function: FuncOp) -> None:
        """Upstream annotates around ops only. A lone annotation speaks for both of its sides."""
        for argument in function.args:
            for op in _users(argument):
                if self._is_added(op) and not _is_for_users(op):
                    users = _users(op.results[0])
                    if users and all(_is_for_users(u) and _agree(op, u) for u in users):
                        _drop(op)
        end = function.get_return_op()
        for op in dict.fromkeys(value.owner for value in (end.operands if end else ())):
            if isinstance(op, Operation) and self._is_added(op) and _is_for_users(op):
                source = op.operands[0].owner
                if isinstance(source, Operation) and _agree(op, source):
                    _drop(op)

    def _is_added(self, op: Operation) -> bool:
        return op.name in _ANNOTATIONS and _origin(op) not in self._written


def _has(module: ModuleOp, name: str) -> bool:
    return any(op.name == name for op in module.walk())


def _users(value: SSAValue) -> list[Operation]:
    return [use.operation for use in value.uses]


def _is_for_users(op: Operation) -> bool:
    return "annotate_for_users" in op.properties


def _origin(annotation: Operation) -> tuple[Attribute, bool]:
    """Propagation writes the user's annotations anew, with these two as they were."""
    return annotation.location, _is_for_users(annotation)


def _claim(annotation: Operation) -> object:
    if annotation.name == "mesh.shard":
        return annotation.properties["shard"], annotation.attributes
    sharding = annotation.operands[1].owner
    return getattr(sharding, "properties", sharding), annotation.attributes


def _agree(annotation: Operation, other: Operation) -> bool:
    return other.name == annotation.name and _claim(other) == _claim(annotation)


def _drop(annotation: Operation) -> None:
    value, *sharding = annotation.operands
    Rewriter.replace_op(annotation, [], [value])
    erase_behind(sharding)


def _hoist_constants(function: FuncOp) -> None:
    """MLIR's folder keeps one of each, at the start of the function."""
    constants: dict[Attribute, Operation] = {}
    for op in [op for op in function.walk() if isinstance(op, ConstantOp)]:
        if not _is_isolated_within(op, function):
            first = constants.setdefault(op.value, op)
            op.result.replace_all_uses_with(first.results[0])
            op.detach()
    Rewriter.insert_op([*constants.values()], InsertPoint.at_start(function.body.blocks[0]))


def _is_isolated_within(op: Operation, function: FuncOp) -> bool:
    parent = op.parent_op()
    if parent is None or parent is function:
        return False
    return parent.has_trait(IsolatedFromAbove) or _is_isolated_within(parent, function)


def _drop_records(function: FuncOp) -> None:
    """Upstream keeps no record of a function's global signature."""
    function.attributes.pop(INTERFACE, None)
    for side in ("arg_attrs", "res_attrs"):
        kept = [
            {name: value for name, value in entry.data.items() if name not in (HALO_SIZES, OFFSETS)}
            for entry in getattr(function, side) or ()
        ]
        setattr(function, side, ArrayAttr(map(DictionaryAttr, kept)) if any(kept) else None)
