"""`mesh.shard` as `shard.sharding` and `shard.shard`, without partial and parts of axes."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from xdsl.dialects import shard
from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, ModuleOp, SymbolRefAttr, i16, i64
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import BlockArgument
from xdsl.rewriter import Rewriter

from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.ir.blocks import HALO_SIZES, OFFSETS, lists_in
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import declare_view, find_mesh_op
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.resharding.atoms import atoms_in, cut_points, is_chain
from mesh_dialect.sharding.mesh import Axes, Axis, Mesh


def write_annotations(module: ModuleOp) -> None:
    by_mesh: dict[MeshOp, list[ShardOp]] = defaultdict(list)
    for op in module.walk():
        if isinstance(op, ShardOp):
            _refuse_unwritable(op)
            by_mesh[find_mesh_op(op, op.placement.mesh)].append(op)
    for declaration, annotations in by_mesh.items():
        # Upstream wants one grid for all of an op's annotations, so all of them move.
        mesh, name = declaration.value, declaration.sym_name.data
        atoms = _atoms(mesh, annotations)
        if len(atoms) > mesh.rank:
            name = declare_view(declaration, Mesh(map(mesh.axis_size, atoms), mesh.device_ids))
        for op in annotations:
            _replace(op, name, [atoms_in(axes, atoms) for axes in _split(op, mesh)])


def _refuse_unwritable(op: ShardOp) -> None:
    if not is_tensor(op.src):
        raise MeshError(
            f"the shard dialect annotates only tensors, not {op.src.type}; "
            "run mesh-partition first",
            op,
        )
    sharding = op.placement.sharding
    if sharding.has_unsplit_factor:
        raise MeshError(
            f"the shard dialect has contiguous tiles only, so it cannot write {sharding}; "
            "run mesh-partition first",
            op,
        )
    # Anywhere else, `partial` only chooses where a reduction is finished.
    if sharding.partial and (role := _role_in_interface(op)):
        raise MeshError(
            f"the shard dialect cannot write a partial {role}; run mesh-partition first", op
        )


def _role_in_interface(op: ShardOp) -> str | None:
    if any(isinstance(use.operation, ReturnOp) for use in op.result.uses):
        return "result"
    if not isinstance(op.src, BlockArgument):
        return None
    function = op.src.block.parent_op()
    users = (use.operation for use in op.src.uses)
    is_overruled = op.for_users and any(isinstance(u, ShardOp) and not u.for_users for u in users)
    return "argument" if isinstance(function, FuncOp) and not is_overruled else None


def _split(op: ShardOp, mesh: Mesh) -> Sequence[Axes]:
    """As written, unless it has parts: those may be whole axes, or of size 1, in disguise."""
    sharding = op.placement.sharding
    return (
        sharding.normalized(mesh).split
        if any(a.size for a in sharding.axes)
        else op.shard.data.split
    )


def _atoms(mesh: Mesh, annotations: Sequence[ShardOp]) -> Axes:
    """The mesh's axes, cut wherever one of the annotations cuts them."""
    parts: set[Axis] = set()
    for op in annotations:
        for part in [a for axes in _split(op, mesh) for a in axes if a.size and a not in parts]:
            parts.add(part)
            if not is_chain(cut_points(mesh, part.number, parts)):
                raise MeshError(
                    f"no one grid has both the part {part} and the other parts of that axis "
                    "which the program names; run mesh-partition first",
                    op,
                )
    atoms: list[Axis] = []
    for number in range(mesh.rank):
        cuts = pairwise(cut_points(mesh, number, parts))
        atoms += [mesh.part(number, start, end // start) for start, end in cuts] or [Axis(number)]
    return tuple(atoms)


def _replace(op: ShardOp, grid: str, split: Sequence[Sequence[int]]) -> None:
    lists = ArrayAttr(DenseArrayBase.from_list(i16, axes) for axes in split or [()])
    sharding = shard.ShardingOp(
        operands=[[], []],
        result_types=[shard.ShardingType()],
        properties={"grid": SymbolRefAttr(grid), "split_axes": shard.ShardAxesArrayAttr(lists)},
    )
    annotation = shard.ShardOp(op.src, sharding.result, op.annotate_for_users)
    for name, key in ((HALO_SIZES, "static_halo_sizes"), (OFFSETS, "static_sharded_dims_offsets")):
        with errors_at(op):
            own = lists_in(op.attributes, name)
        if own:
            numbers = [number for d, axes in enumerate(split) if axes for number in own.get(d, ())]
            sharding.properties[key] = DenseArrayBase.from_list(i64, numbers)
    annotation.attributes = {
        k: v for k, v in op.attributes.items() if k not in (HALO_SIZES, OFFSETS)
    }
    sharding.location = annotation.location = op.location
    Rewriter.replace_op(op, [sharding, annotation])
    sharding.result.name_hint = "sharding"
