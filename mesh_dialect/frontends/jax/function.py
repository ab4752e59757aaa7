"""What `partition_jit` returns: a program for each kind of arguments, and the choice among them."""

import os
from collections.abc import Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple

import jax
import jax.core
from jax._src import config
from jax._src.core import trace_state_clean
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.frontends.jax.autosharding import AutoshardedProgram
from mesh_dialect.frontends.jax.nesting import call_traced
from mesh_dialect.frontends.jax.program import Program
from mesh_dialect.frontends.jax.stages import StagedProgram, span_several_meshes
from mesh_dialect.frontends.reporting import report_on


class _Kind(NamedTuple):
    """What tracing depends on."""

    statics: tuple[Any, ...]
    """With their types, since 1 == 1.0."""
    tree: Any
    avals: tuple[Any, ...]


def _type_of(value: Any) -> Any:
    return getattr(value, "aval", None) or jax.typeof(value)


def _describe(aval: Any) -> str:
    """A weak type, as of a Python scalar, promotes differently."""
    text = "weakly typed " * aval.weak_type + f"{aval.dtype}[{','.join(map(str, aval.shape))}]"
    return f"{text} with {aval.sharding.spec}" if aval.sharding.spec.unreduced else text


def _committed_sharding(value: Any) -> Any:
    is_placed = isinstance(value, jax.ShapeDtypeStruct) or getattr(value, "_committed", False)
    return value.sharding if is_placed else None


def _placed(value: Any, like_example: Any, wanted: Any) -> Any:
    fits = wanted is None or _committed_sharding(value) in (None, like_example, wanted)
    return (
        value if fits or _type_of(value).sharding.spec.unreduced else jax.device_put(value, wanted)
    )


class JittedFunction:
    """Called like the jitted function. Its attributes are about the program that was used last."""

    def __init__(
        self, jitted: Any, options: dict[str, Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        update_wrapper(self, jitted, updated=())
        self._jitted, self._options = jitted, dict(options)
        plan = self._options.pop("plan", None)
        self._plan = None if plan is None else os.fspath(plan)
        self._devices = self._options.pop("devices", None)
        if plan is not None and self._devices is not None:
            raise TypeError("give a `plan`, or `devices` to have one found, but not both")
        self._programs: dict[Any, Program | StagedProgram] = {}
        self._last: Program | StagedProgram | None = None
        self._examples: _Kind | None = None
        if args or kwargs:
            self._program_for(args, kwargs)
            self._examples, leaves = self._flatten(args, kwargs)
            self._example_shardings = [*map(_committed_sharding, leaves)]

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[_Kind, list[Any]]:
        info = self._jitted._jit_info
        places = {n + len(args) if n < 0 else n for n in info.static_argnums}
        statics = [(n, type(a), a) for n, a in enumerate(args) if n in places]
        statics += ((k, type(kwargs[k]), kwargs[k]) for k in info.static_argnames if k in kwargs)
        leaves, tree = jax.tree.flatten(
            (
                tuple(a for n, a in enumerate(args) if n not in places),
                {k: a for k, a in kwargs.items() if k not in info.static_argnames},
            )
        )
        return _Kind(tuple(statics), tree, tuple(map(_type_of, leaves))), leaves

    def _require_like_examples(self, kind: _Kind, examples: _Kind) -> None:
        if kind[:2] != examples[:2]:
            raise TypeError(
                "the arguments differ from the examples in their structure or in a static value; "
                "call partition_jit again, or without examples"
            )
        for number, (found, wanted) in enumerate(zip(kind.avals, examples.avals, strict=True)):
            if found != wanted and _describe(found) != _describe(wanted):
                raise TypeError(
                    f"array {number} of the arguments is {_describe(found)}, "
                    f"but the function was partitioned for {_describe(wanted)}"
                )

    def _program_for(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Program | StagedProgram, Any, list[Any]]:
        kind, leaves = self._flatten(args, kwargs)
        if self._examples is not None:
            self._require_like_examples(kind, self._examples)
            return self._program, kind.tree, leaves
        shardings = tuple(
            None if isinstance(v, jax.core.Tracer) else _committed_sharding(v) for v in leaves
        )
        key = kind, shardings, config.trace_context()
        if self._plan is not None or self._devices is not None:  # We place the arguments.
            key = (
                kind[:2],
                *((aval.shape, aval.dtype, aval.weak_type) for aval in kind.avals),
                key[2],
            )
        if key not in self._programs and self._devices is not None:
            trace = partial(self._trace, args, kwargs, kind)
            self._programs[key] = AutoshardedProgram(trace, shardings, self._devices, self._options)
        if key not in self._programs:
            staged = self._staged(args, kwargs, kind, shardings)
            self._programs[key] = staged or Program(
                self._jitted.trace(*args, **kwargs), self._options
            )
        self._last = self._programs[key]
        return self._last, kind.tree, leaves

    def _trace(
        self, args: Sequence[Any], kwargs: dict[str, Any], kind: _Kind, shardings: Sequence[Any]
    ) -> Any:
        """As if the arrays had these shardings."""
        arrays, keywords = kind.tree.unflatten(
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=own, weak_type=aval.weak_type)
            for aval, own in zip(kind.avals, shardings, strict=True)
        )
        statics, rest = {place: value for place, _, value in kind.statics}, iter(arrays)
        args = [statics[n] if n in statics else next(rest) for n in range(len(args))]
        return self._jitted.trace(*args, **(kwargs | keywords))

    def _staged(
        self, args: Sequence[Any], kwargs: dict[str, Any], kind: _Kind, committed: Sequence[Any]
    ) -> StagedProgram | None:
        """None for what JAX itself can lower."""
        info = self._jitted._jit_info
        stated = [*committed, *info.in_shardings_leaves, *info.out_shardings_leaves]
        if self._plan is None and not span_several_meshes(stated):
            return None
        # The types of arrays on different meshes would not combine.
        traced = self._trace(args, kwargs, kind, [None] * len(committed))
        inputs = zip(traced._params["in_shardings"], committed, strict=True)
        stated = [s if isinstance(s, jax.sharding.Sharding) else own for s, own in inputs]
        if self._plan is None and not span_several_meshes([*stated, *info.out_shardings_leaves]):
            return None
        return StagedProgram(traced, committed, self._plan, self._options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, tree, leaves = self._program_for(args, kwargs)
        if not trace_state_clean() or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return call_traced(program, leaves)
        if isinstance(program, AutoshardedProgram):
            leaves = [*map(_placed, leaves, [None] * len(leaves), program.shardings)]
        elif self._examples is not None and isinstance(program, Program):
            leaves = [*map(_placed, leaves, self._example_shardings, program.shardings)]
        args, kwargs = tree.unflatten(leaves)
        return program.compiled(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """A `jax.stages.Lowered` that holds our program."""
        return self._program_for(args, kwargs)[0].lowered

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._programs.clear()
        self._jitted.clear_cache()

    @property
    def _program(self) -> Program | StagedProgram:
        try:
            return self._last or self._program_for((), {})[0]
        except TypeError:
            raise AttributeError("nothing is partitioned yet; call or `lower` it first") from None

    @property
    def module(self) -> ModuleOp:
        """The per-device program, with `mesh` ops."""
        return self._program.module

    @property
    def stablehlo(self) -> str:
        """What XLA compiles."""
        return self._program.stablehlo

    @property
    def explanation(self) -> str | None:
        """With `devices`: the best meshes side by side."""
        program = self._program
        return program.explanation if isinstance(program, AutoshardedProgram) else None

    @property
    def input_shardings(self) -> Any:
        return self._program.compiled.input_shardings

    @property
    def output_shardings(self) -> Any:
        return self._program.compiled.output_shardings

    def memory_analysis(self) -> Any:
        return self._program.compiled.memory_analysis()

    def report(self) -> str:
        """As `mesh-report` prints it."""
        return report_on(self.module, "<jax>", self._program.partition)
