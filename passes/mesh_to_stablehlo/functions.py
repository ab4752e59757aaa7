"""Builds the StableHLO module: a function for each set of argument shapes that is called."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from xdsl.dialects.builtin import (
    ArrayAttr,
    BoolAttr,
    DictionaryAttr,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    StringAttr,
    UnrankedTensorType,
    i32,
)
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region

from mesh_dialect.analysis.calls import entry_functions, find_function, reachable_ops
from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.interface import DEFAULT_VALUE, INTERFACE, GlobalTensor, read_interface
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.queries import MeshShapeOp
from mesh_dialect.ir.symbols import functions_of, meshes_of, symbol_names, unused_name
from mesh_dialect.ir.tasks import TASK, refuse_drivers
from mesh_dialect.ir.types import shape_of, tensor_type
from mesh_dialect.limits import MAX_CALL_DEPTH
from mesh_dialect.passes.mesh_to_stablehlo import (  # noqa: F401  They register their lowerings.
    collectives,
    control_flow,
    linalg,
    movement,
    pallas,
    quantized,
    ragged,
    recomputation,
    scalars,
    tensors,
)
from mesh_dialect.passes.mesh_to_stablehlo.builder import Sizes, hlo_element, static
from mesh_dialect.passes.mesh_to_stablehlo.converter import Converter, Values
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.op_sharding import get_op_sharding

_ANNOTATIONS = ("mesh.shard", "sdy.sharding_constraint", "sdy.reshard")
_DONATIONS = ("tf.aliasing_output", "jax.buffer_donor")


def _argument_types(
    function: FuncOp, shapes: Sequence[Sizes] | None = None
) -> tuple[Attribute, ...]:
    types = []
    for number, type_ in enumerate(function.function_type.inputs):
        try:
            if isinstance(type_, MemRefType | UnrankedTensorType):
                raise ValueError(f"StableHLO has no {type_}")
            shape = static(shape_of(type_)) if shapes is None else shapes[number]
            is_token = type_.name == "stablehlo.token"
            types.append(type_ if is_token else tensor_type(shape, hlo_element(type_)))
        except ValueError as error:
            raise MeshError(f"argument {number}: {error}", function) from None
    return tuple(types)


class _Exporter:
    def __init__(self, module: ModuleOp, platform: str | None) -> None:
        self.platform = platform
        """Of the functions that are exported next."""
        self._is_only_for_cpu = platform == "cpu"
        self.meshes = meshes_of(module)
        self.sources = functions_of(module)
        self.exported: dict[tuple[FuncOp, tuple[Attribute, ...], Mesh, str], FuncOp] = {}
        self._by_name: dict[str, FuncOp] = {}
        self._taken = symbol_names(module) | {"main"}
        self._named: set[str] = set()
        self._channels = count(1)
        self._open: list[FuncOp] = []

    def reserve(self, name: str) -> None:
        self._named.add(name)

    def export(
        self, source: FuncOp, types: tuple[Attribute, ...], mesh: Mesh, name: str = ""
    ) -> FuncOp:
        """Without a `name`, the function is private."""
        key = source, types, mesh, name
        if key in self.exported:
            return self.exported[key]
        own = source.sym_name.data
        if source in self._open or len(self._open) > MAX_CALL_DEPTH:
            raise MeshError(
                f"@{own} calls itself, or calls nest over {MAX_CALL_DEPTH} deep", source
            )
        if len(source.body.blocks) != 1:
            raise MeshError(f"XLA needs @{own} to have a body of one block", source)
        self._open.append(source)
        call = partial(self._call, mesh=mesh)
        b = Converter(mesh, self.meshes, call, self._channels, self._by_name, self.platform)
        b.is_only_for_cpu = self._is_only_for_cpu
        b.block, b.location = Block(arg_types=types), source.location
        results = b.lower_block(source.body.block, b.block.args)
        b.add(ReturnOp(*results))
        self._open.pop()
        chosen = name or (unused_name(own, self._taken) if own in self._named else own)
        self._named.add(chosen)
        self._taken.add(chosen)
        signature = types, [result.type for result in results]
        function = FuncOp(chosen, signature, Region(b.block), "public" if name else "private")
        function.location = source.location
        erase_dead_ops(function)
        self.exported[key] = self._by_name[chosen] = function
        return function

    def _call(self, op: Operation, operands: Values, mesh: Mesh) -> Operation:
        reference: Any = op.properties.get("callee", op.properties.get("decomposition"))
        callee = self.sources.get(reference.string_value())
        if callee is None or len(callee.function_type.inputs) != len(operands):
            raise ValueError(f"no function {reference} takes its operands")
        function = self.export(callee, tuple(operand.type for operand in operands), mesh)
        return CallOp(function.sym_name.data, operands, function.function_type.outputs.data)

    def module(self, source: ModuleOp) -> ModuleOp:
        functions = list(self.exported.values())
        # A custom call may name a function, which must then keep that name.
        for op in (op for function in functions for op in function.walk()):
            listed: Any = op.properties.get("called_computations", ())
            for name in {reference.string_value() for reference in listed} & self.sources.keys():
                if all(function.sym_name.data != name for function in functions):
                    callee = self.sources[name]
                    functions.append(self.export(callee, _argument_types(callee), Mesh([1])))
        order = {function: number for number, function in enumerate(self.sources.values())}
        keys = sorted(self.exported, key=lambda key: order[key[0]])
        module = ModuleOp([self.exported[key] for key in keys], sym_name=source.sym_name)
        counts = {mesh.size for _, _, mesh, _ in keys} - {1} or {1}
        if len(counts) == 1:
            module.attributes["mhlo.num_partitions"] = IntegerAttr(1, i32)
            module.attributes["mhlo.num_replicas"] = IntegerAttr(counts.pop(), i32)
        return module


def _describe(
    function: FuncOp,
    source: FuncOp,
    mesh: Mesh,
    meshes: dict[str, Mesh],
    keeps_values: bool = False,
) -> None:
    """Says how to call `function`, in attributes that XLA ignores. Donations stay."""

    def layout(tensor: GlobalTensor | None) -> dict[str, Attribute]:
        if tensor is None:
            return {}
        entry: dict[str, Attribute] = {"mesh.global": StringAttr(str(tensor))}
        with suppress(ValueError):  # Not every sharding has such a form.
            name, sharding = tensor.placement
            hlo = get_op_sharding(meshes[name], sharding, len(tensor.shape)).to_hlo()
            if meshes[name].device_ids == mesh.device_ids:
                entry["mesh.op_sharding"] = StringAttr(hlo)
        return entry

    if mesh.device_ids:
        if (largest := max(mesh.device_ids)) >= 2**31:
            raise MeshError(f"XLA's device ids are below 2^31, but the mesh has {largest}", source)
        ids = ArrayAttr(IntegerAttr(device, i32) for device in mesh.device_ids)
        function.attributes["mesh.device_assignment"] = ids
    # A task's operands may be read again, whatever it says of donating them.
    if TASK in source.attributes or (interface := read_interface(source)) is None:
        return
    arguments, results = ([*map(layout, own)] for own in (interface.arguments, interface.results))
    for number in interface.blocks:  # XLA's shardings have neither halos nor offsets.
        (arguments + results)[number].pop("mesh.op_sharding", None)
    for entry, written in zip(arguments, source.arg_attrs or (), strict=False):
        if any(key in written.data for key in _DONATIONS):
            entry["jax.buffer_donor"] = BoolAttr.from_bool(True)
        if keeps_values and DEFAULT_VALUE in written.data:
            entry[DEFAULT_VALUE] = written.data[DEFAULT_VALUE]
    for side, entries in (
        ("arg_attrs", arguments),
        ("res_attrs", results),
    ):
        if any(entries):
            function.properties[side] = ArrayAttr(map(DictionaryAttr, entries))


def _mesh_of(function: FuncOp, meshes: dict[str, Mesh]) -> Mesh:
    """The mesh that a public function runs on."""
    ops = reachable_ops(function)
    for op in ops:
        if op.name in _ANNOTATIONS:
            raise MeshError("this function is not partitioned yet; run mesh-partition first", op)
    interface = read_interface(function)
    users = (op for op in ops if isinstance(op, OnMeshOp) and not isinstance(op, MeshShapeOp))
    name = interface.meshes[0] if interface else next((op.mesh_name for op in users), None)
    if name is not None and not meshes[name].is_static:
        raise MeshError(f"XLA needs the sizes of @{name}", function)
    return Mesh([1]) if name is None else meshes[name]


def _is_partitioned(function: FuncOp) -> bool:
    return INTERFACE in function.attributes


def export_module(module: ModuleOp, platform: str | None) -> ModuleOp:
    """Every public function, and what it calls."""
    advice = "run it with `mesh-run --backend xla` or partition_jit, which compile each task"
    refuse_drivers(module, f"a StableHLO module has one set of devices; {advice}")
    exporter = _Exporter(module, platform)
    for op in module.ops:
        if not isinstance(op, FuncOp | MeshOp):
            cause = "run mesh-partition first" if op.name == "sdy.mesh" else "it is no function"
            raise MeshError(f"cannot write {op.name} as StableHLO: {cause}", op)
    public = {function.sym_name.data: function for function in entry_functions(module)}
    for name in public:
        exporter.reserve(name)
    # Partitioned functions come first, so a callee that they share with others is safe too.
    for name, source in sorted(public.items(), key=lambda pair: not _is_partitioned(pair[1])):
        exporter.platform = platform or ("cpu" if _is_partitioned(source) else None)
        mesh = _mesh_of(source, exporter.meshes)
        function = exporter.export(source, _argument_types(source), mesh, name)
        _describe(function, source, mesh, exporter.meshes, keeps_values=True)
    return exporter.module(module)


def export_entry(
    module: ModuleOp, entry: str, mesh: Mesh, shapes: Sequence[Sizes] | None, platform: str
) -> ModuleOp:
    """`entry` as XLA's `@main`, for arguments of the local `shapes`. `module` stays as it is."""
    exporter, source = _Exporter(module, platform), find_function(module, entry)
    exporter.reserve("main")
    function = exporter.export(source, _argument_types(source, shapes), mesh, "main")
    _describe(function, source, mesh, exporter.meshes)
    return exporter.module(module)
