"""LLVM 22's `shard` dialect: xDSL's part of it, and the ops that xDSL lacks.

These only read and print. `convert-shard-to-mesh` checks them, as the mesh ops that they become.
"""

from typing import Any, ClassVar

from xdsl.dialects import shard
from xdsl.dialects.builtin import (
    DenseArrayBase,
    FlatSymbolRefAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    TensorType,
    UnitAttr,
    i16,
    i64,
)
from xdsl.dialects.utils import DynamicIndexList
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    ParsingState,
    VariadicOperandVariable,
    irdl_custom_directive,
)
from xdsl.traits import Pure

from mesh_dialect.dialects.definitions import define_op, extended, require, standing_in

_SUM = shard.ReductionKindAttr(shard.ReductionKind.SUM)
_AXES = DenseArrayBase.constr(i16)
_INTEGERS = DenseArrayBase.constr(i64)


class _TensorCollective(shard.CollectiveCommunicationOp):
    input = operand_def(TensorType)
    result = result_def(TensorType)

    traits = traits_def(Pure())


@irdl_op_definition
class ReduceScatterOp(_TensorCollective):
    """After LLVM 22, `scatter_axis` is spelled `scatter_dim`. We read both."""

    name = "shard.reduce_scatter"

    reduction = prop_def(shard.ReductionKindAttr, default_value=_SUM)
    scatter_axis = opt_prop_def(IntegerAttr.constr(IndexType))
    scatter_dim = opt_prop_def(IntegerAttr.constr(IndexType))

    assembly_format = (
        "$input `on` $grid (`grid_axes` `=` $grid_axes^)? (`reduction` `=` $reduction^)? "
        "(`scatter_axis` `=` $scatter_axis^)? (`scatter_dim` `=` $scatter_dim^)? "
        "attr-dict `:` type($input) `->` type($result)"
    )

    def __post_init__(self) -> None:
        if self.scatter_axis is None:
            self.scatter_axis, self.scatter_dim = self.scatter_dim, None
        super().__post_init__()

    def verify_(self) -> None:
        require(self.scatter_axis is not None and self.scatter_dim is None, "expected scatter_axis")


def _collective(name: str, *axes: str, after: str = "", **fields: Any) -> Any:
    """`axes` are its properties that number a dimension or a grid axis."""
    keys = " ".join(f"`{axis}` `=` ${axis}" for axis in axes)
    form = (
        f"$input `on` $grid (`grid_axes` `=` $grid_axes^)? {keys} {after} "
        "attr-dict `:` type($input) `->` type($result)"
    )
    fields = {axis: prop_def(IntegerAttr.constr(IndexType)) for axis in axes} | fields
    return define_op(f"shard.{name}", _TensorCollective, assembly_format=form, **fields)


_COLLECTIVES = [
    _collective("all_gather", "gather_axis"),
    _collective("all_slice", "slice_axis"),
    _collective("all_to_all", "split_axis", "concat_axis"),
    ReduceScatterOp,
    standing_in(
        _collective(  # xDSL's class demands `rotate`.
            "shift",
            "shift_axis",
            after="`offset` `=` $offset (`rotate` $rotate^)?",
            offset=prop_def(IntegerAttr.constr(i64)),
            rotate=opt_prop_def(UnitAttr),
        ),
        shard.Shard,
    ),
]


@irdl_custom_directive
class OptionalIndexList(DynamicIndexList):
    """Leaves a missing list out, where xDSL's directive makes it empty."""

    dynamic_position: VariadicOperandVariable
    static_position: AttributeVariable

    def set_empty(self, state: ParsingState) -> None:
        self.dynamic_position.set(state, [])

    def is_present(self, op: IRDLOperation) -> bool:
        return self.static_position.get(op) is not None


@irdl_op_definition
class RecvOp(shard.CollectiveCommunicationOp):
    """xDSL's class cannot do without `source`."""

    name = "shard.recv"

    input = operand_def(TensorType)
    source = opt_prop_def(_INTEGERS)
    source_dynamic = var_operand_def(IndexType)
    result = result_def(TensorType)

    custom_directives = (OptionalIndexList,)
    assembly_format = (
        "$input `on` $grid (`grid_axes` `=` $grid_axes^)? "
        "(`source` `=` custom<OptionalIndexList>($source_dynamic, $source)^)? "
        "attr-dict `:` functional-type(operands, results)"
    )


class _GridQueryOp(IRDLOperation):
    grid = prop_def(FlatSymbolRefAttr)

    traits = traits_def(Pure())


def _axes_query(name: str, keyword: str) -> Any:
    return define_op(
        f"shard.{name}",
        _GridQueryOp,
        axes=prop_def(_AXES, default_value=DenseArrayBase.from_list(i16, [])),
        result=var_result_def(IndexType),
        assembly_format=f"{keyword} $grid (`axes` `=` $axes^)? attr-dict `:` type($result)",
    )


@irdl_op_definition
class ProcessLinearIndexOp(_GridQueryOp):
    name = "shard.process_linear_index"

    result = result_def(IndexType)

    assembly_format = "`on` $grid attr-dict `:` type($result)"


@irdl_op_definition
class NeighborsLinearIndicesOp(_GridQueryOp):
    name = "shard.neighbors_linear_indices"

    device = var_operand_def(IndexType)
    split_axes = prop_def(_AXES)
    neighbor_down = result_def(IndexType)
    neighbor_up = result_def(IndexType)

    assembly_format = (
        "`on` $grid `[` $device `]` `split_axes` `=` $split_axes attr-dict `:` type(results)"
    )


@irdl_op_definition
class GetShardingOp(IRDLOperation):
    name = "shard.get_sharding"

    source = operand_def(TensorType)
    result = result_def(shard.ShardingType)

    traits = traits_def(Pure())

    assembly_format = "$source attr-dict `:` type($source) `->` type($result)"


@irdl_op_definition
class ShardShapeOp(IRDLOperation):
    name = "shard.shard_shape"

    dims = prop_def(_INTEGERS)
    device = prop_def(_INTEGERS)
    dims_dynamic = var_operand_def(IndexType)
    sharding = operand_def(shard.ShardingType)
    device_dynamic = var_operand_def(IndexType)
    result = var_result_def(IndexType)

    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure())

    custom_directives = (DynamicIndexList,)
    assembly_format = (
        "`dims` `=` custom<DynamicIndexList>($dims_dynamic, $dims) `sharding` `=` $sharding "
        "`device` `=` custom<DynamicIndexList>($device_dynamic, $device) "
        "attr-dict `:` type($result)"
    )


@irdl_op_definition
class UpdateHaloOp(IRDLOperation):
    name = "shard.update_halo"

    T: ClassVar = VarConstraint("T", TensorType.constr() | MemRefType.constr())

    grid = prop_def(FlatSymbolRefAttr)
    split_axes = prop_def(shard.ShardAxesArrayAttr)
    static_halo_sizes = prop_def(_INTEGERS, default_value=DenseArrayBase.from_list(i64, []))
    destination = operand_def(T)
    halo_sizes = var_operand_def(i64)
    result = result_def(T)

    custom_directives = (DynamicIndexList,)
    assembly_format = (
        "$destination `on` $grid `split_axes` `=` $split_axes "
        "(`halo_sizes` `=` custom<DynamicIndexList>($halo_sizes, $static_halo_sizes)^)? "
        "attr-dict `:` type($result)"
    )


ShardDialect = extended(
    shard.Shard,
    [
        *_COLLECTIVES,
        _axes_query("grid_shape", ""),
        _axes_query("process_multi_index", "`on`"),
        GetShardingOp,
        NeighborsLinearIndicesOp,
        ProcessLinearIndexOp,
        standing_in(RecvOp, shard.Shard),
        ShardShapeOp,
        UpdateHaloOp,
    ],
)

MESH_NAMES = {
    "shard.grid": "mesh.mesh",
    "shard.grid_shape": "mesh.mesh_shape",
    "grid": "mesh",
    "grid_axes": "mesh_axes",
}
"""The ops and properties whose name in the mesh dialect differs by more than the prefix."""
