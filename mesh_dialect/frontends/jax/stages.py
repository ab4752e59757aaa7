"""A traced function that a plan places, or whose arrays lie on different sets of devices.

JAX cannot lower such a function, so it is lowered without shardings, and we run its executables.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, NameLoc, StringAttr

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.schedule import unroll
from mesh_dialect.backends.xla.driver import DriverExecutable, Shards
from mesh_dialect.backends.xla.executable import Executable, local_devices
from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.frontends.jax.partitioning import annotate, nearest_for_jax, partition_stages
from mesh_dialect.frontends.jax.program import partition_pass_for
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.interface import GlobalTensor, read_interface
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.symbols import find_mesh, meshes_of, symbol_names, unused_name
from mesh_dialect.ir.tasks import is_driver
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.annotate import AnnotatePass
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.op_sharding import OpSharding, get_op_sharding


def span_several_meshes(shardings: Iterable[Any]) -> bool:
    concrete = (s for s in shardings if isinstance(s, jax.sharding.Sharding) and s._is_concrete)
    return len({frozenset(sharding.device_set) for sharding in concrete}) > 1


def refuse_lowering() -> NoReturn:
    raise MeshError(
        "JAX has no lowered form of a function with a plan or on sub-meshes; call it directly, "
        "outside of `jit`, `grad` and `vmap`, and read `.module` or `.stablehlo`"
    )


def _is_key(value: Any) -> bool:
    return jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)


def _as_data(value: Any) -> Any:
    return jax.random.key_data(value) if _is_key(value) else value


def _as_type(data: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=aval.dtype._impl) if _is_key(aval) else data


def _lowered_without_shardings(jaxpr: Any) -> ModuleOp:
    """Its arguments and results keep the names that JAX gives them."""

    def flat(*arrays: Any) -> list[Any]:
        return [*map(_as_data, jaxpr_as_fun(jaxpr)(*map(_as_type, arrays, jaxpr.in_avals)))]

    if jaxpr.effects:
        raise MeshError("a function with callbacks or other effects cannot run on sub-meshes")
    types = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in jaxpr.in_avals)
    examples = [jax.eval_shape(_as_data, each) if _is_key(each) else each for each in types]
    text = jax.jit(flat, keep_unused=True).lower(*examples).as_text(debug_info=True)
    module, names = read_module(text, "<jax>"), jaxpr.jaxpr.debug_info
    main = find_function(module, "main")
    if any(op.name == "sdy.mesh" for op in module.ops):
        advice = "state shardings on its arguments and results, or in the plan"
        raise MeshError(f"JAX keeps no devices for a sharding inside this function; {advice}", main)

    def named(key: str, given: Sequence[str]) -> ArrayAttr[DictionaryAttr]:
        return ArrayAttr(DictionaryAttr({key: StringAttr(name)}) for name in given)

    for argument, name in zip(main.args, names.arg_names, strict=False):
        if isinstance(place := argument.location, NameLoc):  # It has the name of `flat`'s.
            argument.location = NameLoc(StringAttr(name), place.location)
    main.arg_attrs = named("jax.arg_info", names.arg_names)
    main.res_attrs = named("jax.result_info", names.result_paths)
    return module


class StagedProgram:
    """Stands in for a `Program`, and for what that has compiled."""

    def __init__(
        self, traced: Any, committed: Sequence[Any], plan: str | None, options: dict[str, Any]
    ) -> None:
        """`committed` has the sharding of each array among the arguments, or None."""
        self.jaxpr, self._in_tree, self._out_tree = traced.jaxpr, traced.in_tree, traced.out_tree
        self._jax_meshes: dict[str, Any] = {}
        annotated = _lowered_without_shardings(traced.jaxpr)
        if plan is not None:
            AnnotatePass(plan).apply(make_context(), annotated)
        stated = [*traced._params["in_shardings"], *traced._params["out_shardings"]]
        for number, sharding in enumerate(stated):
            if isinstance(sharding, jax.sharding.Sharding):
                self._state(annotated, number, sharding)
            elif plan is None and number < len(committed) and committed[number] is not None:
                self._state(annotated, number, committed[number])
        ids = {device for mesh in meshes_of(annotated).values() for device in mesh.devices}
        self._devices = local_devices(sorted(ids), find_function(annotated, "main"))
        self.partition = partition_pass_for(self._devices[min(ids)], options)
        self.module = partition_stages(annotated, self.partition)
        self._main = find_function(self.module, "main")
        interface = read_interface(self._main)
        assert interface is not None
        self._result_shapes: list[Any] = [tensor.shape for tensor in interface.results if tensor]
        self.shardings = [self._named(tensor) for tensor in interface.arguments if tensor]
        self._result_shardings = [self._named(tensor) for tensor in interface.results if tensor]
        self._home = find_mesh(self._main, interface.meshes[0])
        donated = [i for i, is_donated in enumerate(traced._params["donated_invars"]) if is_donated]
        self._executable: DriverExecutable | Executable = (
            DriverExecutable(self.module, unroll(self._main), self._devices, donated)
            if is_driver(self._main)
            else Executable(self.module, "main", self._home, self._devices, donors=donated)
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

    def _named(self, tensor: GlobalTensor) -> Any:
        name, sharding = tensor.placement
        mesh: Mesh = find_mesh(self._main, name)
        if nearest_for_jax(tensor, mesh) != sharding:
            cause = "it must be cut evenly, by whole axes, and not be partial"
            raise MeshError(f"a jax.Array cannot be {tensor}: {cause}", self._main)
        own = get_op_sharding(mesh, sharding, len(tensor.shape))
        return own.to_jax(self._jax_meshes.get(name, mesh))

    def _run(self, arguments: list[Shards]) -> list[Shards]:
        if isinstance(self._executable, DriverExecutable):
            return self._executable.run(arguments)
        ids = self._home.devices
        results = self._executable.start([[shards[i] for i in ids] for shards in arguments])
        return [dict(zip(ids, shards, strict=True)) for shards in results]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = [
            _as_data(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf, aval.dtype)
            for leaf, aval in zip(jax.tree.leaves((args, kwargs)), self.jaxpr.in_avals, strict=True)
        ]
        arrays = jax.device_put(leaves, self.shardings)
        results = self._run([{s.device.id: s.data for s in a.addressable_shards} for a in arrays])
        joined = (
            jax.make_array_from_single_device_arrays(shape, sharding, [*shards.values()])
            for shape, sharding, shards in zip(
                self._result_shapes, self._result_shardings, results, strict=True
            )
        )
        return self._out_tree.unflatten(map(_as_type, joined, self.jaxpr.out_avals))

    @property
    def compiled(self) -> "StagedProgram":
        return self

    @property
    def input_shardings(self) -> Any:
        return self._in_tree.unflatten(self.shardings)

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
