"""`jax.jit`'s own dispatcher in front of our programs. It asks us only about a call that is new."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import api_util
from jax._src.interpreters.pxla import JitGlobalCppCacheKeys, cc_shard_arg
from jax._src.lib import _jax  # pyright: ignore[reportPrivateImportUsage]
from jax._src.tree_util import dispatch_registry

Run = Callable[..., tuple[Any, Any, Any]]
"""Makes a call. Gives the program, the results, and JAX's record of how to repeat it, or None."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Receipt:
    """Part of the results' structure, so it comes back from the calls that we never see."""

    program: Any


class Dispatcher:
    def __init__(self, jitted: Any, run: Run) -> None:
        def on_new_call(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
            try:
                program, results, shortcut = run(*args, **kwargs)
            except api_util.InternalFloatingPointError as error:  # Under `jax.debug_nans`.
                api_util.maybe_recursive_nan_check(error, jitted._fun, args, kwargs)
                raise
            answer = _Receipt(program), results
            if shortcut is not None:
                shortcut = shortcut._replace(out_pytree_def=dispatch_registry.flatten(answer)[1])
            return answer, shortcut, False

        info = jitted._jit_info
        self._call: Any = _jax.pjit(
            "partition_jit",
            None,
            on_new_call,
            info.static_argnums,
            info.static_argnames,
            JitGlobalCppCacheKeys(),
            dispatch_registry,
            cc_shard_arg,
        )
        self._call._fun = jitted._fun  # In this JAX looks for the source of a NaN.

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The program that ran, and its results."""
        receipt, results = self._call(*args, **kwargs)
        return receipt.program, results

    def clear(self) -> None:
        self._call._clear_cache()
