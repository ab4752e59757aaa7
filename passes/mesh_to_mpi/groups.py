"""Where this process stands in a mesh, and whom it talks to. A rank is a global device id."""

from xdsl.dialects import arith, cf, scf
from xdsl.dialects.builtin import i1, i8, i32
from xdsl.ir import Block, SSAValue

from mesh_dialect.ir.queries import ProcessLinearIndexOp
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.passes.mesh_to_mpi import abi
from mesh_dialect.passes.mesh_to_mpi.conversions import look_up
from mesh_dialect.passes.mesh_to_mpi.layouts import flat_tensor
from mesh_dialect.passes.mesh_to_mpi.library import Library, c_int, load, variable
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.sharding.mesh import Axis


def _rank_at(build: DeviceBuilder, position: Index) -> Index:
    ids = build.mesh.device_ids
    return look_up(build, ids, position, INDEX) if ids else position


def own_position(build: DeviceBuilder, library: Library) -> SSAValue:
    def body() -> SSAValue:
        library.mpi(build, "Comm_size", abi.COMM_WORLD, output := variable(build, i32))
        ranks = max(build.mesh.device_ids or [build.mesh.size - 1]) + 1
        message = f"the mesh @{build.mesh_name} needs {ranks} ranks: mpiexec -n {ranks}"
        build.add(cf.AssertOp(build.compare("uge", load(build, output), ranks), message))
        library.mpi(build, "Comm_rank", abi.COMM_WORLD, output)
        position, size = load(build, output), build.index(build.mesh.size)
        if build.mesh.device_ids:
            with build.inside(search := Block(arg_types=[INDEX, INDEX])):
                is_own = build.compare("eq", _rank_at(build, search.args[0]), position)
                build.add(scf.YieldOp(build.select(is_own, *search.args)))
            position = build.value(scf.ForOp(build.index(0), size, build.index(1), [size], search))
        message = f"this rank is no device of the mesh @{build.mesh_name}"
        build.add(cf.AssertOp(build.compare("ult", position, size), message))
        return position

    return library.helper(build, (build.mesh_name, "position"), body)[0]


def is_member(build: DeviceBuilder, library: Library, name: str) -> SSAValue:
    """Whether this device of the builder's mesh is also in the mesh `name`."""

    def body() -> SSAValue:
        members = set(find_mesh(build.declaration, name).devices)
        table = [device in members for device in build.mesh.devices]
        position = build.value(ProcessLinearIndexOp(build.mesh_name))
        return build.compare("ne", look_up(build, table, position, i8), build.scalar(0, i8))

    return library.helper(build, (build.mesh_name, "is_in", name), body, (), [i1])[0]


def digit(build: DeviceBuilder, number: Index, stride: int, size: int) -> Index:
    """`number // stride % size`."""
    if isinstance(number, int):
        return number // stride % size
    if stride > 1:
        number = build.value(arith.DivUIOp(number, build.index(stride)))
    return build.value(arith.RemUIOp(number, build.index(size)))


class Group:
    """The devices that differ from this one along `axes` alone. A *place* counts them."""

    def __init__(self, build: DeviceBuilder, library: Library, axes: tuple[int, ...]) -> None:
        self._build, self._library, self._numbers = build, library, axes
        self.axes = tuple(map(Axis, axes))
        self.size = build.mesh.group_size(self.axes) or 1

    def rank_of(self, place: Index) -> SSAValue:
        build, later = self._build, self.size
        position: Index = build.value(ProcessLinearIndexOp(build.mesh_name))
        for axis in self.axes:
            size = build.mesh.static_shape[axis.number]
            later //= size
            steps = build.minus(digit(build, place, later, size), build.position((axis,)))
            position = build.plus(position, build.times(steps, build.mesh.stride(axis)))
        return c_int(build, _rank_at(build, position))

    def communicator(self) -> SSAValue:
        """Its ranks are places. Only the members make it, so ranks outside the mesh stay idle."""
        build, mpi = self._build, self._library.mpi

        def make() -> SSAValue:
            places = build.empty([self.size], i32)
            ranks = build.map([places], lambda _: self.rank_of(build.loop_index(0)))
            world, group, made = (variable(build, INDEX) for _ in range(3))
            mpi(build, "Comm_group", abi.COMM_WORLD, world)
            members = c_int(build, self.size), flat_tensor(build, ranks)
            mpi(build, "Group_incl", load(build, world), *members, group)
            chosen, tag = load(build, group), c_int(build, 0)
            mpi(build, "Comm_create_group", abi.COMM_WORLD, chosen, tag, made)
            for each in (world, group):
                mpi(build, "Group_free", each)
            return load(build, made)

        return self._library.once(build, (build.mesh_name, "communicator", *self._numbers), make)
