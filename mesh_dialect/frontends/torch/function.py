"""What `partition_torch` returns: a program for each graph, behind the model's own call."""

from collections.abc import Callable, Hashable
from typing import Any

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.backends.choice import backend_named
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.frontends.reporting import report_on
from mesh_dialect.frontends.torch.graphs import copy_constants, fingerprint
from mesh_dialect.frontends.torch.peers import torch, torch_mlir, torch_mlir_utils
from mesh_dialect.frontends.torch.state import RANDOM, check_state
from mesh_dialect.frontends.torch.tracing import IN_PLACE, Call, Trace, trace
from mesh_dialect.frontends.torch.unsigned import as_signed, without_unsigned
from mesh_dialect.passes.annotate import annotate
from mesh_dialect.passes.annotate.plan_file import PlanFile
from mesh_dialect.passes.autoshard import autoshard
from mesh_dialect.passes.autoshard.copies import ModuleCopy
from mesh_dialect.passes.autoshard.exporting import Spec
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.runtime.inputs import prepared_inputs
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.simulator import run_program
from mesh_dialect.runtime.tiling import Tiles, join_results

_PROGRAMS_KEPT = 32
"""A number that changes with each step is part of the graph, and would fill the memory."""


def _to_numpy(tensor: Any) -> np.ndarray:
    tensor = as_signed(tensor.detach().cpu().resolve_conj().resolve_neg())
    if extended := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(extended)
    return tensor.numpy()


def _to_torch(array: np.ndarray, like: Any) -> Any:
    """The program's integers have no sign, and PyTorch does not know the types of `ml_dtypes`."""
    if array.itemsize != like.itemsize:
        raise MeshError(f"torch-mlir computes a result of type {like.dtype} in {array.dtype}")
    result = torch.empty(array.shape, dtype=like.dtype, device="cpu")
    result.view(-1).view(torch.uint8).numpy()[:] = array.ravel().view(np.uint8)
    return result


def _export(call: Call, traced: Trace) -> ModuleOp:
    examples = call.examples()
    copy_constants(traced.graph)
    try:
        graph = without_unsigned(traced.graph, examples)
        signed = map(as_signed, examples)
        text = str(torch_mlir.export_and_import(graph, *signed, output_type="linalg-on-tensors"))
    except torch_mlir_utils.TorchMlirCompilerError as error:
        raise MeshError(f"torch-mlir cannot lower the model: {error}") from None
    if "ml_program.global_load @global_seed" in text:
        raise MeshError(RANDOM)
    module = read_module(text, "<torch>")
    # Some ops, as batch norms, do not declare their writes. The exporter returns what they change.
    if len(find_function(module, "main").function_type.outputs) > len(traced.outputs):
        raise MeshError(IN_PLACE)
    return module


class TorchFunction:
    """Called like the model, whose current weights it reads. `module` is the per-device program."""

    def __init__(
        self,
        model: Any,
        plan: Callable[[list[list[str]]], PlanFile] | None,
        devices: int | None,
        partition: PartitionPass,
        backend: str,
    ) -> None:
        self._model = model
        self._plan = plan
        self._devices = devices
        self._partition = partition
        self._backend = backend
        self._programs: dict[Hashable, Program] = {}
        """The one that was used last is last."""
        self.module = ModuleOp([])
        self.mesh: dict[str, int] | None = None
        self.shardings: dict[str, Spec] | None = None
        self.explanation: str | None = None
        """With `devices`: what was found last, as `partition_torch` takes it, and why."""

    def _autosharded(self, module: ModuleOp, names: list[list[str]], devices: int) -> ModuleOp:
        main = find_function(module, "main")
        found = autoshard(main, devices, self._partition, is_even=True, keeps_mesh=True)
        chosen = found.shardings
        self.explanation = found.explanation
        self.mesh = dict(zip(chosen.axis_names, chosen.mesh.static_shape, strict=True))
        self.shardings = {names[i][0]: spec for i, spec in chosen.specs("argument").items()}
        return found.annotated.copy.module

    def _partitioned(self, call: Call, traced: Trace) -> Program:
        if traced.changed:
            check_state(call, traced.changed)
        with torch.autocast("cpu", enabled=False):  # The graph has its casts already.
            module = _export(call, traced)
        if self._plan:
            plan = self._plan(call.names)
            annotate(module, plan)
            # A plan without shardings does not declare its mesh.
            ModuleCopy.of(find_function(module, "main")).declare(plan.mesh)
        if self._devices is not None:
            module = self._autosharded(module, call.names, self._devices)
        self._partition.apply(make_context(), module)
        return Program(module, "main")

    def prepare(self, /, *args: Any, **kwargs: Any) -> tuple[Program, Call, Trace]:
        """Traces the model, and partitions its graph unless that is done already.

        Only running the model's code shows all that it depends on: layers, attributes, hooks,
        globals, autocast and so on.
        """
        call = Call(self._model, args, kwargs)
        traced = trace(call)
        key = fingerprint(traced.graph), repr(call.names), traced.changed
        program = self._programs.pop(key, None) or self._partitioned(call, traced)
        self._programs[key] = program
        if len(self._programs) > _PROGRAMS_KEPT:
            del self._programs[next(iter(self._programs))]
        self.module = program.module
        return program, call, traced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program, call, traced = self.prepare(*args, **kwargs)
        inputs = prepared_inputs(program, [*map(_to_numpy, call.inputs)])
        if self._backend == "sim":
            program.check_memory()
            results = run_program(program, inputs).results
        else:
            run = backend_named(self._backend)
            tiles = run(program.module, program.name, program.mesh, Tiles(program, inputs))
            if not tiles:
                return None
            results = join_results(program, tiles)
        return traced.rebuild([*map(_to_torch, results, traced.outputs)])

    def report(self) -> str:
        """As `mesh-report` prints it."""
        return report_on(self.module, "<torch>", self._partition)
