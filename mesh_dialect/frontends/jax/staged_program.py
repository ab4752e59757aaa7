"""A traced function that a plan places, or whose arrays lie on different sets of devices.

JAX cannot lower such a function, so it is lowered without shardings, and we run its executables.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import pxla
from jax.core import ShapedArray
from jax.extend.core import jaxpr_as_fun
from jax.interpreters.mlir import LoweringParameters
from xdsl.dialects.builtin import (
    ArrayAttr,
    BoolAttr,
    DictionaryAttr,
    IntegerAttr,
    ModuleOp,
    NameLoc,
    StringAttr,
    i32,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.donation import ALIASED, DONOR, donated
from mesh_dialect.analysis.schedule import unroll
from mesh_dialect.backends.xla.driver import DriverExecutable, Shards
from mesh_dialect.backends.xla.executable import Executable, local_devices
from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.frontends.jax.arguments import is_same_sharding
from mesh_dialect.frontends.jax.hardware import partition_pass_for
from mesh_dialect.frontends.jax.partitioning import Annotate, annotate, partition_within
from mesh_dialect.frontends.jax.stacks import Stack, is_key
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.interface import GlobalTensor, read_interface
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.spec_limits import SpecLimits
from mesh_dialect.ir.symbols import find_mesh, meshes_of, symbol_names, unused_name
from mesh_dialect.ir.tasks import is_driver
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.annotate.runs import pieces_of
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.op_sharding import OpSharding, get_op_sharding
from mesh_dialect.solver.annotations import is_within


def span_several_meshes(shardings: Iterable[Any]) -> bool:
    concrete = (s for s in shardings if isinstance(s, jax.sharding.Sharding) and s._is_concrete)
    return len({frozenset(sharding.device_set) for sharding in concrete}) > 1


def refuse_lowering() -> NoReturn:
    raise MeshError(
        "JAX has no lowered form of a function with a plan or on sub-meshes; call it directly, "
        "outside of `jit`, `grad` and `vmap`, and read `.module` or `.stablehlo`"
    )


def runs_on_sub_meshes(jaxpr: Any) -> bool:
    are_arrays = all(isinstance(a, ShapedArray) for a in (*jaxpr.in_avals, *jaxpr.out_avals))
    return are_arrays and not jaxpr.effects


def _lowered_without_shardings(jaxpr: Any, donations: Sequence[bool]) -> ModuleOp:
    """Its arguments and results keep the names that JAX gives them. A key is its plain words."""

    def flat(*arrays: Any) -> list[Any]:
        arguments = (
            jax.random.wrap_key_data(data, impl=aval.dtype._impl) if is_key(aval) else data
            for data, aval in zip(arrays, jaxpr.in_avals, strict=True)
        )
        results = zip(jaxpr_as_fun(jaxpr)(*arguments), jaxpr.out_avals, strict=True)
        return [jax.random.key_data(value) if is_key(aval) else value for value, aval in results]

    if not runs_on_sub_meshes(jaxpr):
        raise MeshError("a function with callbacks, references or tokens cannot run on sub-meshes")
    traced = jax.jit(flat, keep_unused=True).trace(*map(core.physical_aval, jaxpr.in_avals))
    # We supply the arguments, so constants must not become further ones.
    lowered = traced.lower(_private_parameters=LoweringParameters(hoist_constants_as_args=False))
    module = read_module(lowered.as_text(debug_info=True), "<jax>")
    main = find_function(module, "main")
    if any(op.name == "sdy.mesh" for op in module.ops):
        advice = "state shardings on its arguments and results, or in the plan"
        raise MeshError(f"JAX keeps no devices for a sharding inside this function; {advice}", main)
    names = jaxpr.jaxpr.debug_info
    entries = []
    for argument, name, is_donated in zip(main.args, names.arg_names, donations, strict=True):
        if isinstance(place := argument.location, NameLoc):  # It has the name of `flat`'s.
            argument.location = NameLoc(StringAttr(name), place.location)
        donation = {DONOR: BoolAttr.from_bool(True)} if is_donated else {}
        entries.append(DictionaryAttr({"jax.arg_info": StringAttr(name), **donation}))
    main.arg_attrs = ArrayAttr(entries)
    main.res_attrs = ArrayAttr(
        DictionaryAttr({"jax.result_info": StringAttr(name)}) for name in names.result_paths
    )
    return module


def _tie_updates(main: FuncOp) -> None:
    """Ties each donated argument to the result that updates it, which then stays on its stage.

    That is the nearest one by ops that keep its type. The others pair up in order, as in JAX.
    """
    entries = [dict(entry.data) for entry in main.arg_attrs or ()]
    tied = {number: j for number, j in donated(main).items() if ALIASED in entries[number]}
    nearest: dict[SSAValue, tuple[int, int]] = {
        argument: (0, number)
        for number, argument in enumerate(main.args)
        if DONOR in entries[number] and number not in tied
    }
    for op in main.body.block.ops:
        sources = [nearest[v] for v in op.operands if v in nearest and (v.type,) == op.result_types]
        if sources:
            distance, number = min(sources)
            nearest[op.results[0]] = distance + 1, number
    results = enumerate(terminator_of(main.body).operands)
    taken = set(tied.values())
    for (_, number), j in sorted((nearest[value], j) for j, value in results if value in nearest):
        if ALIASED not in entries[number] and j not in taken:
            entries[number][ALIASED] = IntegerAttr(j, i32)
            taken.add(j)
    main.arg_attrs = ArrayAttr(map(DictionaryAttr, entries))


def _undecided(main: FuncOp, avals: Sequence[Any]) -> dict[int, SpecLimits]:
    """For the arguments and results that no annotation places."""
    users = ([use.operation for use in argument.uses] for argument in main.args)
    stated = [any(isinstance(op, ShardOp) and not op.for_users for op in own) for own in users]
    stated += (isinstance(value.owner, ShardOp) for value in terminator_of(main.body).operands)
    return {n: SpecLimits(aval.ndim) for n, aval in enumerate(avals) if not stated[n]}


def _avals_of_pieces(main: FuncOp, pieces: Sequence[range], avals: Sequence[Any]) -> list[Any]:
    types = (*main.function_type.inputs, *main.function_type.outputs)
    return [
        aval.update(shape=shape_of(types[number])[: aval.ndim])
        for own, aval in zip(pieces, avals, strict=True)
        for number in own
    ]


def _in_default_layout(array: Any) -> Any:
    """Our executables take no other."""
    is_default = pxla.is_default_layout(array.format.layout, array.sharding, array.aval)
    return array if is_default else jax.numpy.copy(array)


def _joiner(aval: Any, sharding: Any) -> Callable[[Shards], Any]:
    """Makes a result from its tiles as `jax.jit` does, so a key is a key and a weak type weak."""
    if aval.dtype == jax.dtypes.float0:  # The gradient of an integer has no data.
        return lambda _: np.zeros(aval.shape, aval.dtype)
    placed = core.update_aval_with_sharding(aval, sharding)
    join = pxla.global_aval_to_result_handler(placed, sharding, True)
    return lambda shards: join([shards[device.id] for device in sharding._device_assignment])


class StagedProgram:
    """Stands in for a `Program`, and for what that has compiled."""

    explanation: str | None = None

    def __init__(
        self, traced: Any, stated: Sequence[Any], place: Annotate | None, options: dict[str, Any]
    ) -> None:
        """`stated` has the sharding of each array among the arguments, or None."""
        self._jaxpr = jaxpr = traced.jaxpr
        self._in_tree = traced.in_tree
        self._out_tree = traced.out_tree
        self._stated = stated
        self._jax_meshes: dict[str, Any] = {}
        is_donated = traced._params["donated_invars"]
        with jax.set_mesh(None):
            self.module = module = _lowered_without_shardings(jaxpr, is_donated)
        if place is not None:
            place(module)
        main = find_function(module, "main")
        pieces = pieces_of(main)
        given = (*stated, *traced._params["out_shardings"])
        for (number, *others), sharding in zip(pieces, given, strict=True):
            if isinstance(sharding, jax.sharding.Sharding) and not others:
                self._state(module, number, sharding)
        whole_avals = (*jaxpr.in_avals, *jaxpr.out_avals)
        avals = _avals_of_pieces(main, pieces, whole_avals)
        _tie_updates(main)
        # As in `jax.jit`, a donated array lives on unless a result can take its place.
        taken = donated(main).keys()
        self._consumed = [n for n, own in enumerate(is_donated) if own and taken >= {*pieces[n]}]
        donors = [number for n in self._consumed for number in pieces[n]]
        ids = {device for mesh in meshes_of(module).values() for device in mesh.devices}
        devices = local_devices(sorted(ids), main)
        self.partition = partition_pass_for(devices[min(ids)], options)
        partition_within(module, self.partition, _undecided(main, avals))
        self._main = main = find_function(module, "main")
        interface = read_interface(main)
        assert interface is not None
        tensors = filter(None, (*interface.arguments, *interface.results))
        shardings = [self._named(*pair) for pair in zip(tensors, avals, strict=True)]
        self._stacks = [
            Stack(aval, [avals[n].shape for n in own], [shardings[n] for n in own])
            for aval, own in zip(whole_avals, pieces, strict=True)
        ]
        self._shardings = [stack.sharding for stack in self._stacks[: len(stated)]]
        self._result_shardings = [stack.sharding for stack in self._stacks[len(stated) :]]
        self._place = pxla.InputsHandler(self._shardings, [None] * len(stated))
        self._joiners = [*map(_joiner, avals, shardings)][len(main.args) :]
        self._home = find_mesh(main, interface.meshes[0])
        self._executable: DriverExecutable | Executable = (
            DriverExecutable(module, unroll(main), devices, donors)
            if is_driver(main)
            else Executable(module, "main", self._home, devices, donors=donors)
        )

    def serves(self, stated: Sequence[Any]) -> bool:
        """Also where an array that was free now lies where we put it, as in a second step."""
        every = zip(stated, self._stated, self._shardings, self._jaxpr.in_avals, strict=True)
        return all(
            before is None if now is None else is_same_sharding(now, before or ours, aval.ndim)
            for now, before, ours, aval in every
        )

    def _state(self, module: ModuleOp, number: int, sharding: Any) -> None:
        main = find_function(module, "main")
        types = (*main.function_type.inputs, *main.function_type.outputs)
        with errors_at(main):
            mesh, own = OpSharding.from_jax(sharding, len(shape_of(types[number]))).to_mesh()
        name = next((name for name, known in meshes_of(module).items() if known == mesh), None)
        if name is None:
            name = unused_name(f"from_{min(mesh.devices)}", symbol_names(module))
            module.body.block.insert_op_before(MeshOp(name, mesh), main)
        if isinstance(sharding, jax.NamedSharding):
            self._jax_meshes.setdefault(name, sharding.mesh)
        annotate(main, number, Placement(name, own))

    def _named(self, tensor: GlobalTensor, aval: Any) -> Any:
        name, sharding = tensor.placement
        mesh: Mesh = find_mesh(self._main, name)
        if not is_within(SpecLimits(aval.ndim), mesh, sharding, tensor.shape):
            cause = "it must be cut evenly, by whole axes, not within a key, and not be partial"
            raise MeshError(f"a jax.Array cannot be {tensor}: {cause}", self._main)
        own = get_op_sharding(mesh, sharding, aval.ndim)
        return own.to_jax(self._jax_meshes.get(name, mesh))

    def _run(self, arguments: list[Shards]) -> list[Shards]:
        if isinstance(self._executable, DriverExecutable):
            return self._executable.run(arguments)
        ids = self._home.devices
        results = self._executable.start([[shards[i] for i in ids] for shards in arguments])
        return [dict(zip(ids, shards, strict=True)) for shards in results]

    def run(self, leaves: Sequence[Any]) -> Any:
        with jax.set_mesh(None):  # Our own small `jit`s run on single devices.
            arrays = self._place(leaves)
            stacks = zip(self._stacks, arrays, strict=False)
            usable = (_in_default_layout(own) for stack, a in stacks for own in stack.split(a))
            tiles = self._run([{s.device.id: s.data for s in a.addressable_shards} for a in usable])
            pieces = (join(shards) for join, shards in zip(self._joiners, tiles, strict=True))
            results = [stack.join(pieces) for stack in self._stacks[len(arrays) :]]
        for number in self._consumed:
            arrays[number].delete()
        return self._out_tree.unflatten(results)

    @property
    def compiled(self) -> "StagedProgram":
        return self

    @property
    def input_shardings(self) -> Any:
        return self._in_tree.unflatten(self._shardings)

    @property
    def output_shardings(self) -> Any:
        return self._out_tree.unflatten(self._result_shardings)

    def _executables(self) -> dict[str, Executable]:
        own = self._executable
        return own.compile_all() if isinstance(own, DriverExecutable) else {"main": own}

    @property
    def stablehlo(self) -> str:
        return "// -----\n".join(executable.text for executable in self._executables().values())

    def memory_analysis(self) -> dict[str, Any]:
        return {n: e.loaded.get_compiled_memory_stats() for n, e in self._executables().items()}

    @property
    def lowered(self) -> NoReturn:
        refuse_lowering()
