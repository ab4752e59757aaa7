"""A per-device program as one `sdy.manual_computation`, which leaves XLA nothing to partition."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import DictionaryAttr, IntegerAttr, ModuleOp, StringAttr, UnitAttr, i64
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.properties import data_of
from mesh_dialect.dialects.stablehlo import sdy_attributes as attrs
from mesh_dialect.dialects.stablehlo.attributes import ChannelHandleAttr
from mesh_dialect.dialects.stablehlo.dimensions import ChannelHandle
from mesh_dialect.dialects.stablehlo.ops import COLLECTIVES, make_op
from mesh_dialect.dialects.stablehlo.sdy import Sdy
from mesh_dialect.ir.interface import GlobalTensor, read_interface
from mesh_dialect.ir.symbols import meshes_of
from mesh_dialect.ir.types import with_shape
from mesh_dialect.passes.mesh_to_stablehlo.functions import export_entry
from mesh_dialect.resharding.atoms import atoms_in, coarsest_atoms
from mesh_dialect.sharding.mesh import Axes, Mesh
from mesh_dialect.sharding.sharding import REPLICATED, Sharding
from mesh_dialect.solver.restating import restate_on_mesh

_SDY = {op.name.removeprefix("sdy."): op for op in Sdy.operations}
_MESH = "per_device_mesh"


def _across_partitions(module: ModuleOp) -> None:
    """In a manual computation, the devices are partitions and not replicas."""
    for channel, op in enumerate([op for op in module.walk() if type(op) in COLLECTIVES], 1):
        kinds: Any = type(op)
        if op.name == "stablehlo.replica_id":
            Rewriter.replace_op(op, make_op("stablehlo.partition_id", (), op.result_types))
        if "channel_handle" in kinds.kinds:
            op.properties["channel_handle"] = ChannelHandleAttr(ChannelHandle(channel, 1))
        if "use_global_device_ids" in kinds.kinds:
            op.properties["use_global_device_ids"] = UnitAttr()
    for op in module.walk():
        if data_of(op, "call_target_name") == "ragged_all_to_all":
            config: Any = op.properties["backend_config"]
            with_channel = {**config.data, "channel_id": IntegerAttr(1, i64)}
            op.properties["backend_config"] = DictionaryAttr(with_channel)


class ManualProgram:
    def __init__(self, module: ModuleOp, devices: int, platform: str) -> None:
        function = find_function(module, "main")
        meshes = meshes_of(module)
        interface = read_interface(function)
        assert interface is not None
        home = meshes[interface.meshes[0]]

        def on_home(tensor: GlobalTensor | None) -> Sharding:
            if tensor is None:
                return REPLICATED
            name, sharding = tensor.placement
            restated, holders = restate_on_mesh(home, meshes[name], sharding)
            assert holders is None, "`partition_for_jax` leaves no such argument or result"
            return restated

        self._sides = [
            [(tensor, on_home(tensor)) for tensor in side]
            for side in (interface.arguments, interface.results)
        ]
        # A manual axis cannot be cut, so each part of one becomes an axis.
        used = tuple(axis for side in self._sides for _, own in side for axis in own.axes)
        self._atoms = coarsest_atoms(home, used)
        names = home.axis_names or [f"axis{number}" for number in range(home.rank)]
        sizes = [
            (names[a.number] + f"_{a.before}" * bool(a.size), home.axis_size(a) or 1)
            for a in self._atoms
        ]
        self._mesh = attrs.SdyMesh(tuple(sizes), home.device_ids or ())
        # Shardy's device ids count JAX's list of devices, as partitions do.
        self._exported = export_entry(module, "main", Mesh([devices]), None, platform)
        self._is_on_one_device = devices == 1
        if devices > 1:
            _across_partitions(self._exported)

    def _shardings(self, side: int, mesh: str | attrs.SdyMesh) -> Attribute:
        def named(axes: Axes) -> tuple[attrs.AxisRef, ...]:
            return tuple(attrs.AxisRef(self._mesh.axes[i][0]) for i in atoms_in(axes, self._atoms))

        def written(tensor: GlobalTensor | None, own: Sharding) -> attrs.TensorSharding:
            splits = map(own.split_of, range(len(tensor.shape) if tensor else 0))
            dimensions = tuple(attrs.DimensionSharding(named(axes)) for axes in splits)
            return attrs.TensorSharding(mesh, dimensions, (), named(own.partial), own.kind.value)

        return attrs.ShardingPerValueAttr(tuple(written(*each) for each in self._sides[side]))

    def _global(self, side: int, values: Sequence[SSAValue]) -> list[Attribute]:
        pairs = zip(self._sides[side], values, strict=True)
        return [with_shape(v.type, tensor.shape) if tensor else v.type for (tensor, _), v in pairs]

    def _functions(self, mesh: str | attrs.SdyMesh) -> tuple[ModuleOp, FuncOp]:
        """The module, and its `main` on global types."""
        module = self._exported.clone()
        local = find_function(module, "main")
        if self._is_on_one_device:  # There XLA does not lower manual computations.
            return module, local
        body = local.body.detach_block(0)
        end: Any = body.last_op
        block = Block(arg_types=self._global(0, body.args))
        manual: Operation = _SDY["manual_computation"].create(
            operands=block.args,
            result_types=self._global(1, end.operands),
            properties={
                "in_shardings": self._shardings(0, mesh),
                "out_shardings": self._shardings(1, mesh),
                "manual_axes": attrs.ManualAxesAttr(tuple(name for name, _ in self._mesh.axes)),
            },
            regions=[Region(body)],
        )
        Rewriter.replace_op(end, _SDY["return"].create(operands=end.operands))
        block.add_ops([manual, ReturnOp(*manual.results)])
        main = FuncOp("main", (block.arg_types, manual.result_types), Region(block), "public")
        Rewriter.replace_op(local, main)
        return module, main

    def alone(self) -> str:
        """Functions only, to be merged into another module."""
        return print_module(self._functions(self._mesh)[0], debuginfo=True)

    def in_place_of(self, original: ModuleOp) -> str:
        """With the meshes and the attributes by which JAX and XLA know how to call `original`."""
        meshes = [op.clone() for op in original.ops if op.name == "sdy.mesh"]
        same = (op for op in meshes if data_of(op, "mesh") == self._mesh)
        if (declaration := next(same, None)) is None:
            fields = {"sym_name": StringAttr(_MESH), "mesh": attrs.SdyMeshAttr(self._mesh)}
            meshes.append(declaration := _SDY["mesh"].create(properties=fields))
        module, main = self._functions(data_of(declaration, "sym_name"))
        module.body.block.insert_ops_before(meshes, module.body.block.first_op or main)
        theirs = find_function(original, "main")
        module.attributes = dict(original.attributes)
        main.arg_attrs = theirs.arg_attrs
        main.res_attrs = theirs.res_attrs
        return print_module(module, debuginfo=True)
