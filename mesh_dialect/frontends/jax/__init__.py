"""`partition_jit`: JAX traces a function, we partition it, and JAX runs our per-device program.

JAX has no public way to ask which arguments are static or unused, or to compile and dispatch
another module in place of a lowered one. CI runs the private names of this package on two releases.
"""

import inspect
import os
from collections.abc import Sequence
from functools import partial
from typing import Any


def partition_jit(
    function: Any = None,
    /,
    *example_args: Any,
    plan: str | os.PathLike[str] | None = None,
    devices: int | Sequence[Any] | None = None,
    machine: Any = None,
    memory_limit: int | str | None = None,
    microbatches: int | None = None,
    recompute: str | None = None,
    stages: int | None = None,
    pass_options: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """`jax.jit`, with our partitioner in place of XLA's. It takes `jax.jit`'s options.

    `function` may be jitted already. Example arguments, as arrays or `jax.ShapeDtypeStruct`s, fix
    the shapes and partition it at once. `pass_options` are `mesh-partition`'s. `plan` is the path
    of a sharding plan; it, or shardings on different devices, may put the function on sub-meshes.
    With `devices`, a number or a list, `mesh-autoshard` chooses the mesh and the shardings,
    and the `microbatches`, what to `recompute` and the `stages` unless those are given. With a
    `machine` and examples, that number may be more than JAX has: the result then reports, but does
    not run.
    """
    import jax

    from mesh_dialect.frontends.jax.function import JittedFunction

    stated = {"plan": plan, "devices": devices, "machine": machine, "memory_limit": memory_limit}
    stated |= {"microbatches": microbatches, "recompute": recompute, "stages": stages}
    stated = {name: value for name, value in stated.items() if value is not None}
    options = {**(pass_options or {}), **stated}
    if function is None:
        return partial(partition_jit, pass_options=options, **kwargs)
    for_jit = kwargs.keys() & inspect.signature(jax.jit).parameters.keys()
    if for_jit or not hasattr(function, "_jit_info"):
        function = jax.jit(function, **{name: kwargs.pop(name) for name in for_jit})
    return JittedFunction(function, options, example_args, kwargs)
