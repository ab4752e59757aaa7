"""What `partition_jit` returns.

JAX decides when a call needs a new trace, a new module or a new executable. We keep a program for
each of its answers, and so partition exactly when `jax.jit` would compile.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar

import jax
from jax._src.core import trace_state_clean
from jax._src.mesh import get_concrete_mesh
from jax.extend.backend import register_backend_cache
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.dialects.context import make_context
from mesh_dialect.frontends.jax.arguments import Arguments
from mesh_dialect.frontends.jax.autosharding import autosharded
from mesh_dialect.frontends.jax.dispatch import Dispatcher
from mesh_dialect.frontends.jax.hardware import partition_pass_for
from mesh_dialect.frontends.jax.nesting import call_traced
from mesh_dialect.frontends.jax.planning import PlannedProgram, lacks_devices, refuse_to_run
from mesh_dialect.frontends.jax.program import Program, Replacement, devices_of
from mesh_dialect.frontends.jax.staged_program import (
    StagedProgram,
    refuse_lowering,
    span_several_meshes,
)
from mesh_dialect.frontends.reporting import report_on
from mesh_dialect.passes.annotate import AnnotatePass
from mesh_dialect.passes.autoshard import check_stages
from mesh_dialect.passes.autoshard.recipe_search import Wishes
from mesh_dialect.passes.recipe import check_microbatches

_T = TypeVar("_T")
_AnyProgram = Program | StagedProgram | PlannedProgram


class _Cache:
    """`jax.clear_caches` empties it."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}
        register_backend_cache(self, "partition_jit")

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._entries:
            self._entries[key] = make()
        return self._entries[key]

    def cache_clear(self) -> None:
        self._entries.clear()


class JittedFunction:
    """Called like the jitted function. Its attributes are about the program that was used last."""

    def __init__(
        self, jitted: Any, options: dict[str, Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        update_wrapper(self, jitted, updated=())
        self._jitted = jitted
        self._options = dict(options)
        plan = self._options.pop("plan", None)
        self._plan = None if plan is None else os.fspath(plan)
        self._devices = self._options.pop("devices", None)
        if plan is not None and self._devices is not None:
            raise TypeError("give a `plan`, or `devices` to have one found, but not both")
        microbatches = self._options.pop("microbatches", None)
        stages = self._options.pop("stages", None)
        check_microbatches(microbatches)
        check_stages(stages)
        if self._devices is None and (microbatches or stages):
            raise TypeError(f"`{'microbatches' if microbatches else 'stages'}` needs `devices`")
        self._wishes = Wishes(microbatches, options.get("recompute"), stages)
        self._cache = _Cache()
        self._dispatcher = Dispatcher(jitted, self._run)
        self._last: _AnyProgram | None = None
        self._examples: Arguments | None = None
        if args or kwargs:
            examples = Arguments.of(jitted, args, kwargs)
            self._examples = examples.as_examples()
            self._program_for(examples)

    def _examples_for(self, arguments: Arguments) -> Arguments | None:
        """Those whose shardings hold for this call. With `devices`, the first call sets them."""
        if self._examples is not None:
            arguments.require_like(self._examples)
            return self._examples
        if self._devices is None:
            return None
        key = "examples", arguments.kind, get_concrete_mesh()
        return self._cache.get(key, arguments.as_examples)

    def _program_for(
        self, arguments: Arguments, must_lower: bool = False
    ) -> tuple[_AnyProgram, Any]:
        """And the trace that it was found by."""
        if examples := self._examples_for(arguments):
            arguments = arguments.placed_like(examples)
        if self._devices is not None:
            self._last, traced = self._autosharded(arguments, must_lower)
        else:
            self._last, traced = self._staged(arguments) or self._annotated(arguments)
        return self._last, traced

    def _annotated(self, arguments: Arguments) -> tuple[Program, Any]:
        traced = arguments.trace(self._jitted)
        lowered = traced.lower()

        def make() -> Program:
            devices = devices_of(lowered)
            machine = partition_pass_for(devices[0], self._options, devices).target
            key = lowered.compiler_ir(), devices[0].device_kind, machine
            return Program(traced, self._cache.get(key, lambda: Replacement(traced, self._options)))

        return self._cache.get(lowered._lowering, make), traced

    def _autosharded(self, arguments: Arguments, must_lower: bool) -> tuple[_AnyProgram, Any]:
        def trace(shardings: Sequence[Any]) -> Any:
            return arguments.with_shardings(shardings).trace(self._jitted)

        # An array on one device says nothing of how to split it.
        placed = [own if own and own.num_devices > 1 else None for own in arguments.shardings]
        traced = trace(placed)
        key = traced.jaxpr, traced._params["ctx_mesh"], *placed
        options = self._devices, self._options, self._wishes
        if lacks_devices(self._devices):
            return self._cache.get(key, lambda: PlannedProgram(traced, *options)), traced
        program = self._cache.get(key, lambda: autosharded(trace, placed, *options))
        if must_lower and isinstance(program, StagedProgram):
            if self._wishes.stages:
                refuse_lowering()
            options = self._devices, self._options, self._wishes._replace(stages=1)
            program = self._cache.get((key, 1), lambda: autosharded(trace, placed, *options))
        return program, traced

    def _staged(self, arguments: Arguments) -> tuple[StagedProgram, Any] | None:
        """None for what JAX itself can lower."""
        info = self._jitted._jit_info
        committed = arguments.shardings
        every = [*committed, *info.in_shardings_leaves, *info.out_shardings_leaves]
        if self._plan is None and not span_several_meshes(every):
            return None
        # The types of arrays on different meshes would not combine.
        traced = arguments.with_shardings([None] * len(committed)).trace(self._jitted)
        stated: list[Any] = [None] * len(traced._consts)
        stated += committed if self._plan is None else [None] * len(committed)
        for number, option in enumerate(traced._params["in_shardings"]):
            if isinstance(option, jax.sharding.Sharding):
                stated[number] = option
        if self._plan is None and not span_several_meshes([*stated, *info.out_shardings_leaves]):
            return None
        if not trace_state_clean():
            refuse_lowering()
        known = self._cache.get((traced.jaxpr, traced._params["ctx_mesh"]), list[StagedProgram])
        program = next((each for each in known if each.serves(stated)), None)
        if program is None:
            plan = None if self._plan is None else AnnotatePass(self._plan)
            place = None if plan is None else partial(plan.apply, make_context())
            program = StagedProgram(traced, stated, place, self._options)
            known.append(program)
        return program, traced

    def _runnable_for(
        self, arguments: Arguments, must_lower: bool = False
    ) -> tuple[Program | StagedProgram, Any]:
        if lacks_devices(self._devices):
            refuse_to_run(self._devices)
        program, traced = self._program_for(arguments, must_lower)
        assert not isinstance(program, PlannedProgram)
        return program, traced

    def _run(self, /, *args: Any, **kwargs: Any) -> tuple[Program | StagedProgram, Any, Any]:
        arguments = Arguments.of(self._jitted, args, kwargs)
        program, _ = self._runnable_for(arguments)
        if isinstance(program, StagedProgram):
            return program, program.run(arguments.leaves), None
        has_examples = self._examples is not None or self._devices is not None
        moved = arguments.moved_to(program.formats) if has_examples else arguments
        results, shortcut = program.run(moved)
        return program, results, shortcut if moved is arguments else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return self._jitted(*args, **kwargs)
        if trace_state_clean():
            self._last, results = self._dispatcher(*args, **kwargs)
            return results
        arguments = Arguments.of(self._jitted, args, kwargs)
        program, traced = self._runnable_for(arguments, must_lower=True)
        assert isinstance(program, Program)
        return call_traced(program, [*traced._consts, *arguments.leaves])

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """A `jax.stages.Lowered` that holds our program."""
        arguments = Arguments.of(self._jitted, args, kwargs)
        return self._runnable_for(arguments, must_lower=True)[0].lowered

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._cache.cache_clear()
        self._dispatcher.clear()
        self._jitted.clear_cache()

    @property
    def _program(self) -> _AnyProgram:
        try:
            return self._last or self._program_for(Arguments.of(self._jitted, (), {}))[0]
        except TypeError:
            raise AttributeError("nothing is partitioned yet; call or `lower` it first") from None

    @property
    def _runnable(self) -> Program | StagedProgram:
        program = self._program
        if isinstance(program, PlannedProgram):
            refuse_to_run(self._devices)
        return program

    @property
    def module(self) -> ModuleOp:
        """The per-device program, with `mesh` ops."""
        return self._program.module

    @property
    def stablehlo(self) -> str:
        """What XLA compiles."""
        return self._runnable.stablehlo

    @property
    def explanation(self) -> str | None:
        """With `devices`: the best meshes side by side."""
        return self._program.explanation

    @property
    def input_shardings(self) -> Any:
        return self._runnable.compiled.input_shardings

    @property
    def output_shardings(self) -> Any:
        return self._runnable.compiled.output_shardings

    def memory_analysis(self) -> Any:
        return self._runnable.compiled.memory_analysis()

    def report(self) -> str:
        """As `mesh-report` prints it."""
        return report_on(self.module, "<jax>", self._program.partition)
