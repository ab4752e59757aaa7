"""Calling a partitioned program from a function that JAX is tracing."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax._src.interpreters.mlir import merge_mlir_modules
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import ad, batching, mlir

from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.frontends.jax.program import Program
from mesh_dialect.frontends.jax.stages import StagedProgram, refuse_lowering

_call = Primitive("partitioned_call")
_call.multiple_results = True


@_call.def_effectful_abstract_eval
def _result_types(*operands: Any, program: Program) -> Any:
    return program.jaxpr.out_avals, program.jaxpr.effects


def _lower(ctx: Any, *operands: Any, program: Program) -> Any:
    assert program.manual is not None
    outer, callbacks = ctx.module_context, program.facts["host_callbacks"]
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


def _pinned(value: Any, sharding: Any) -> Any:
    """This tells the enclosing `jit` on which devices it runs."""
    is_explicit = jax.typeof(value).sharding.mesh.explicit_axes
    return value if is_explicit else jax.lax.with_sharding_constraint(value, sharding)


def _is_stacked(jaxpr: Any) -> bool:
    """From JAX 0.12 on, an unreduced value is lowered as the stack of its pieces."""
    return any(getattr(aval, "is_high", False) for aval in (*jaxpr.in_avals, *jaxpr.out_avals))


def call_traced(program: Program | StagedProgram, leaves: Sequence[Any]) -> Any:
    if isinstance(program, StagedProgram):
        refuse_lowering()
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
        kept = sorted(program.facts["kept_var_idx"])
        results = _call.bind(
            *(_pinned(leaves[n], program.shardings[n]) for n in kept), program=program
        )
    return jax.tree.unflatten(program.lowered.out_tree, results)
