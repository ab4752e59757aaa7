"""Meshes and annotations from Python, for a compiler that holds the values itself."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import find_mesh, meshes_of, symbol_names
from mesh_dialect.passes.annotate.plan_file import sharding_in
from mesh_dialect.passes.annotate.toml_tables import as_toml
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding


def add_mesh(module: ModuleOp, name: str, mesh: Mesh) -> None:
    """Declares `mesh` as `@name`, unless the module has just that already."""
    if name not in symbol_names(module):
        Rewriter.insert_op(MeshOp(name, mesh), InsertPoint.at_start(module.body.block))
    elif meshes_of(module).get(name) != mesh:
        raise MeshError(f"the module has another @{name}; give the mesh another name", module)


def annotate(
    value: SSAValue,
    mesh: str,
    sharding: Sharding | Sequence[int | str | Sequence[int | str]],
    *,
    user: Operation | None = None,
) -> SSAValue:
    """Says how `value` is sharded, or with `user`, how that op needs it.

    A list gives each dimension's axes, by number or by name. Returns the annotated value, which
    the users read from now on. After a MeshError nothing has changed.
    """
    owner = value.owner
    place = user or (owner.parent_op() if isinstance(owner, Block) else owner)
    if place is None or place.parent is None:
        raise MeshError("only a value within a module can be annotated", place)
    if user and value not in user.operands:
        raise MeshError(f"this {user.name} does not use the value", user)
    with errors_at(place):
        sharding = sharding_in({"sharding": as_toml(sharding)}, find_mesh(place, mesh))
    op = ShardOp(value, Placement(mesh, sharding), for_users=user is not None)
    op.location = place.location
    if user:
        Rewriter.insert_op(op, InsertPoint.before(user))
    elif isinstance(owner, Block):
        Rewriter.insert_op(op, InsertPoint.at_start(owner))
    else:
        Rewriter.insert_op(op, InsertPoint.after(owner))
    try:
        with errors_at(place):
            op.verify()
    except MeshError:
        Rewriter.erase_op(op)
        raise
    value.replace_uses_with_if(
        op.result, lambda use: use.operation is user if user else reads_annotated(use.operation, op)
    )
    return op.result


def reads_annotated(user: Operation, plain: ShardOp) -> bool:
    """Another plain annotation stays on the value, so that disagreeing with it is an error."""
    return user is not plain and not (isinstance(user, ShardOp) and not user.for_users)
