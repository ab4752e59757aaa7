"""Calling a partitioned program from a function that JAX is tracing."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax._src.interpreters.mlir import merge_mlir_modules
from jax.core import ShapedArray
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import ad, batching, mlir

from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.frontends.jax.program import Program

_call = Primitive("partitioned_call")
_call.multiple_results = True


@_call.def_effectful_abstract_eval
def _result_types(*operands: Any, program: Program) -> Any:
    return program.jaxpr.out_avals, program.jaxpr.effects


def _lower(ctx: Any, *operands: Any, program: Program) -> Any:
    assert program.manual is not None
    outer = ctx.module_context
    callbacks = program.facts["host_callbacks"]
    # A callback goes by its place in the module's list.
    text = re.sub(
        r"(?<=backend_config = \{index = )\d+",
        lambda index: str(int(index[0]) + len(outer.host_callbacks)),
        program.manual.alone(),
    )
    outer.host_callbacks.extend(callbacks)
    name = merge_mlir_modules(
        outer.module, "partitioned", ir.Module.parse(text), outer.symbol_table
    )
    results = outer.symbol_table[name].type.results
    return func.CallOp(results, ir.FlatSymbolRefAttr.get(name), list(operands)).results


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise MeshError(
        "a partitioned function cannot be differentiated or batched; transform first, as in "
        "partition_jit(jax.grad(f)) or partition_jit(jax.vmap(f))"
    )


mlir.register_lowering(_call, _lower)
ad.primitive_jvps[_call] = batching.fancy_primitive_batchers[_call] = _refuse


def _pinned(values: Sequence[Any], shardings: Sequence[Any], mesh: Any) -> list[Any]:
    """This tells the enclosing `jit` on which devices it runs, also where no sharding is stated."""
    pinned = []
    for value, sharding in zip(values, shardings, strict=True):
        aval = jax.typeof(value)
        if isinstance(aval, ShapedArray) and not aval.sharding.mesh.explicit_axes:
            if not isinstance(sharding, jax.NamedSharding) and mesh and mesh.are_all_axes_auto:
                sharding = jax.NamedSharding(mesh, jax.P(*[jax.P.UNCONSTRAINED] * aval.ndim))
            if isinstance(sharding, jax.sharding.Sharding):
                value = jax.lax.with_sharding_constraint(value, sharding)
        pinned.append(value)
    return pinned


def _call_manual(program: Program, leaves: Sequence[Any]) -> list[Any]:
    facts = program.facts
    stated = (*facts["in_shardings"], *facts["out_shardings"], *facts["intermediate_shardings"])
    meshes = (getattr(sharding, "mesh", None) for sharding in stated)
    mesh = next((own for own in meshes if isinstance(own, jax.sharding.Mesh)), None)
    # From JAX 0.12 on, the large constants of a function are its first arguments.
    arguments = [*program.lowered._lowering.const_args, *leaves]
    read = [arguments[number] for number in sorted(facts["kept_var_idx"])]
    results = _call.bind(*_pinned(read, facts["in_shardings"], mesh), program=program)
    return _pinned(results, facts["out_shardings"], None if read else mesh)


def _is_stacked(jaxpr: Any) -> bool:
    """From JAX 0.12 on, an unreduced value is lowered as the stack of its pieces."""
    return any(getattr(aval, "is_high", False) for aval in (*jaxpr.in_avals, *jaxpr.out_avals))


def call_traced(program: Program, leaves: Sequence[Any]) -> Any:
    """`leaves` are the traced values that the function closes over, and then its arguments."""
    if program.manual is None:
        if jax.device_count() > 1:
            warn(
                "inside another function, arguments have no shardings of their own, so this call "
                "is left to that function's partitioner; give partition_jit `in_shardings`"
            )
        results = jaxpr_as_fun(program.jaxpr)(*leaves)
    elif program.facts["ordered_effects"] or program.facts["mut"] or _is_stacked(program.jaxpr):
        raise MeshError("ordered effects, references and unreduced values need a direct call")
    else:
        results = _call_manual(program, leaves)
    return jax.tree.unflatten(program.lowered.out_tree, results)
