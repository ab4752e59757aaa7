"""Finding meshes and functions by name, and declaring new symbols."""

from functools import cache
from itertools import count
from weakref import WeakKeyDictionary, WeakValueDictionary

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.sharding.mesh import Mesh, format_shape

_functions: WeakKeyDictionary[Operation, WeakValueDictionary[str, FuncOp]] = WeakKeyDictionary()


@cache
def _makes_tables(kind: type[Operation]) -> bool:
    return kind.has_trait(SymbolTable, value_if_unregistered=False)


def _table_around(user: Operation) -> Operation | None:
    table: Operation | None = user
    while table is not None and not _makes_tables(type(table)):
        table = table.parent_op()
    return table


def lookup_function(user: Operation, name: str) -> FuncOp | None:
    """In constant time, where xDSL scans the module. A stale index is built anew."""
    if (table := _table_around(user)) is None:
        return None
    found = _functions.get(table, {}).get(name)
    if found is None or found.parent_op() is not table or found.sym_name.data != name:
        _functions[table] = WeakValueDictionary(functions_of(table))
        found = _functions[table].get(name)
    return found


def functions_of(module: Operation) -> dict[str, FuncOp]:
    return {op.sym_name.data: op for op in module.regions[0].block.ops if isinstance(op, FuncOp)}


def find_mesh_op(user: Operation, name: str) -> MeshOp:
    """The declaration of the mesh that `user` calls `name`."""
    table = _table_around(user)
    declared = []
    for op in table.regions[0].block.ops if table else ():
        if isinstance(op, MeshOp):
            if op.sym_name.data == name:
                return op
            declared.append(f"@{op.sym_name.data}")
    known = f"the meshes are {', '.join(declared)}" if declared else "no mesh is declared"
    raise VerifyException(f"unknown mesh @{name}: {known}")


def find_mesh(user: Operation, name: str) -> Mesh:
    """The mesh that `user` calls `name`. Raises a VerifyException if there is none."""
    return find_mesh_op(user, name).value


def meshes_of(module: ModuleOp) -> dict[str, Mesh]:
    return {op.sym_name.data: op.value for op in module.ops if isinstance(op, MeshOp)}


def symbol_names(table: Operation) -> set[str]:
    names = (op.get_attr_or_prop("sym_name") for op in table.regions[0].block.ops)
    return {name.data for name in names if isinstance(name, StringAttr)}


def unused_name(wanted: str, taken: set[str]) -> str:
    candidates = (f"{wanted}_{n}" if n else wanted for n in count())
    return next(name for name in candidates if name not in taken)


def declare_view(base: MeshOp, view: Mesh) -> str:
    """The name of `view`, a mesh over the devices of `base`. It is declared if it is new."""
    table = base.parent_op()
    assert table is not None and base.parent is not None
    last = base
    while isinstance(following := last.next_op, MeshOp):
        if following.value == view:
            return following.sym_name.data
        last = following
    name = unused_name(f"{base.sym_name.data}_{format_shape(view.shape)}", symbol_names(table))
    declaration = MeshOp(name, view)
    declaration.location = base.location
    base.parent.insert_op_after(declaration, last)
    return name


def modules_in(module: ModuleOp) -> list[ModuleOp]:
    """`module` and those nested in it, each with symbols of its own."""
    modules = [module]
    for outer in modules:
        modules += (op for op in outer.ops if isinstance(op, ModuleOp))
    return modules
