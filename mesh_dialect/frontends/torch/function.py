"""What `partition_torch` returns: a program for each set of shapes, behind the model's own call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import astuple
from importlib import import_module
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
from mesh_dialect.passes.annotate import annotate
from mesh_dialect.passes.annotate.plan import Plan
from mesh_dialect.passes.autoshard import autoshard
from mesh_dialect.passes.autoshard.exporting import Spec
from mesh_dialect.passes.autoshard.program import Copy
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.runtime.inputs import prepared_inputs
from mesh_dialect.runtime.program import Program
from mesh_dialect.runtime.simulator import run_program
from mesh_dialect.runtime.tiling import Tiles, join_results

try:
    torch: Any = import_module("torch")
    fx: Any = import_module("torch_mlir.fx")
    attention: Any = import_module("torch.nn.attention")
    proxy: Any = import_module("torch.fx.experimental.proxy_tensor")
    pytree: Any = import_module("torch.utils._pytree")
except ImportError:
    raise ImportError("partition_torch needs an extra: pip install 'mesh-opt[torch]'") from None

_Rebuild = Callable[[Sequence[Any]], Any]


def _to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def _to_torch(array: np.ndarray) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def _name(path: Sequence[Any]) -> str:
    """Such as `input_ids`, `params.fc.weight`, or a parameter's own name."""
    return ".".join(str(*astuple(key)) for key in path[1:])


class TorchFunction:
    """Called like the model, whose current weights it reads. `module` is the per-device program."""

    def __init__(
        self,
        model: Any,
        plan: Callable[[list[str]], Plan] | None,
        devices: int | None,
        partition: PartitionPass,
        backend: str,
    ) -> None:
        self._model, self._plan, self._partition, self._backend = model, plan, partition, backend
        self._is_module = isinstance(model, torch.nn.Module)
        self._signature = inspect.signature(model.forward if self._is_module else model)
        self._programs: dict[Any, tuple[Program, _Rebuild]] = {}
        self._devices, self.module = devices, ModuleOp([])
        self.mesh: dict[str, int] | None = None
        self.shardings: dict[str, Spec] | None = None
        self.explanation: str | None = None
        """With `devices`: what was found last, as `partition_torch` takes it, and why."""

    def _autosharded(self, module: ModuleOp, names: list[str], devices: int) -> ModuleOp:
        main = find_function(module, "main")
        found = autoshard(main, devices, self._partition, is_even=True, keeps_mesh=True)
        chosen, self.explanation = found.shardings, found.explanation
        self.mesh = dict(zip(chosen.axis_names, chosen.mesh.static_shape, strict=True))
        self.shardings = {names[i]: spec for i, spec in chosen.specs("argument").items()}
        return found.annotated.copy.module

    def _export(self, leaves: list[Any], tree: Any) -> tuple[ModuleOp, _Rebuild]:
        """A function of the tensors among `leaves`, and how to rebuild its result."""
        model, signature, is_module, outputs = self._model, self._signature, self._is_module, []

        def filled(template: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
            given = iter(tensors)
            return [next(given) if torch.is_tensor(leaf) else leaf for leaf in template]

        def flat(*tensors: Any) -> Any:
            arguments, weights = tree.unflatten(filled(leaves, tensors))
            call = inspect.BoundArguments(signature, arguments)
            if is_module:
                result = torch.func.functional_call(model, weights, call.args, call.kwargs)
            else:
                result = model(*call.args, **call.kwargs)
            outputs[:] = pytree.tree_flatten(result)
            return tuple(filter(torch.is_tensor, outputs[0]))

        def rebuild(tensors: Sequence[Any]) -> Any:
            # An object such as a cache would hold the tracer's fake tensors.
            plain = (torch.Tensor, bool, int, float, str)
            template = [leaf if isinstance(leaf, plain) else None for leaf in outputs[0]]
            return outputs[1].unflatten(filled(template, tensors))

        # Copies, since the exporter takes one tensor in two places for one argument.
        examples = [
            v.detach().requires_grad_(v.requires_grad) for v in leaves if torch.is_tensor(v)
        ]
        # Unlike torch.export, this tracer sees a backward pass. torch-mlir lacks fused attention's.
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            graph = proxy.make_fx(flat, None, "fake", _allow_non_fake_inputs=True)(*examples)
        exported = fx.export_and_import(graph, *examples, output_type="linalg-on-tensors")
        module = read_module(str(exported), "<torch>")
        # The exporter returns each tensor that is changed in place, ahead of the results.
        returned = find_function(module, "main").function_type.outputs
        if len(returned) > sum(map(torch.is_tensor, outputs[0])):
            raise MeshError(
                "the model changes an input or a buffer in place; return the new value instead, "
                "and put batch norms in eval mode"
            )
        return module, rebuild

    def prepare(self, *args: Any, **kwargs: Any) -> tuple[Program, Any, list[Any]]:
        """Partitions for these shapes, unless that is done already."""
        arguments, weights = self._signature.bind(*args, **kwargs).arguments, {}
        if self._is_module:
            weights = dict((*self._model.named_parameters(), *self._model.named_buffers()))
        paths, tree = pytree.tree_flatten_with_path((dict(arguments), weights))
        leaves = [leaf for _, leaf in paths]
        kinds = ((v.shape, v.dtype) if torch.is_tensor(v) else (type(v), v) for v in leaves)
        modes = tuple(part.training for part in self._model.modules()) if self._is_module else ()
        key = repr(tree), modes, *kinds
        if key not in self._programs:
            module, rebuild = self._export(leaves, tree)
            names = [_name(path) for path, leaf in paths if torch.is_tensor(leaf)]
            if self._plan:
                annotate(module, plan := self._plan(names))
                # A plan without shardings does not declare its mesh.
                Copy.of(find_function(module, "main")).declare(plan.mesh)
            if self._devices is not None:
                module = self._autosharded(module, names, self._devices)
            self._partition.apply(make_context(), module)
            self._programs[key] = Program(module, "main"), rebuild
        program, rebuild = self._programs[key]
        self.module = program.module
        return program, rebuild, list(filter(torch.is_tensor, leaves))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, rebuild, tensors = self.prepare(*args, **kwargs)
        inputs = prepared_inputs(program, [*map(_to_numpy, tensors)])
        if self._backend == "sim":
            program.check_memory()
            return rebuild([*map(_to_torch, run_program(program, inputs).results)])
        run = backend_named(self._backend)
        tiles = run(program.module, program.name, program.mesh, Tiles(program, inputs))
        return rebuild([*map(_to_torch, join_results(program, tiles))]) if tiles else None

    def report(self) -> str:
        """As `mesh-report` prints it."""
        return report_on(self.module, "<torch>", self._partition)
