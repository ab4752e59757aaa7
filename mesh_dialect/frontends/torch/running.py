"""Running a partitioned step on this rank, under autograd."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.aten import AtenOp
from mesh_dialect.frontends.torch.collectives import Groups
from mesh_dialect.frontends.torch.emitting import Graphs, emit_graphs
from mesh_dialect.frontends.torch.function import CHANGED
from mesh_dialect.frontends.torch.importing import Imported
from mesh_dialect.frontends.torch.layouts import Layout, is_dtensor
from mesh_dialect.frontends.torch.overwriting import overwritten_operands
from mesh_dialect.frontends.torch.packing import Identity
from mesh_dialect.frontends.torch.peers import torch
from mesh_dialect.frontends.torch.planning import Planned
from mesh_dialect.frontends.torch.steps import Outputs, gradient_results


def _address(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()


def _owned(tiles: Sequence[Any], taken: Container[int]) -> list[Any]:
    """None overlaps another or the memory that is `taken`, or keeps a much larger tensor alive."""
    used = Counter[int]()
    for tile in tiles:
        used[_address(tile)] += tile.nbytes
    owned = list(tiles)
    end = 0
    for number, tile in sorted(enumerate(tiles), key=lambda pair: pair[1].data_ptr()):
        is_shared = _address(tile) in taken or tile.data_ptr() < end
        is_part = tile.untyped_storage().nbytes() >= 2 * used[_address(tile)]
        if is_shared or is_part or not tile.is_contiguous():
            owned[number] = tile.clone(memory_format=torch.contiguous_format)
        else:
            end = tile.data_ptr() + tile.nbytes
            owned[number] = tile.detach()  # Autograd would not let the caller change a view.
    return owned


class Step:
    """One program, with the layouts of its arguments and results on this rank."""

    def __init__(
        self,
        outputs: Outputs,
        imported: Imported,
        planned: Planned,
        device_mesh: Any,
        device: Any,
        groups: Groups,
    ) -> None:
        self.outputs = outputs
        self.planned = planned
        self.writes = imported.writes
        self.is_random = imported.seed is not None
        self.has_run = False
        self._gradients = gradient_results(outputs, imported)
        self._device = device
        self._constants = imported.constants
        self._tangents = imported.tangents
        self._arguments, self._results = (
            [Layout(tensor, planned.mesh, device_mesh) for tensor in side if tensor]
            for side in (planned.interface.arguments, planned.interface.results)
        )
        function = find_function(planned.module, "main")
        self._emit = partial(
            emit_graphs,
            function,
            self._tangents,
            list(self._gradients.values()),
            groups=groups,
            device=device,
        )
        self._overwritten = partial(overwritten_operands, function, self.writes)
        self._graphs = self._emit(self._overwritten(keeps_saved=False))
        self._compiled: dict[Identity, Graphs] = {}

    @cached_property
    def _repeatable_graphs(self) -> Graphs:
        return self._emit(self._overwritten(keeps_saved=True))

    def graphs(self, backend: Any, keeps_saved: bool = False) -> Graphs:
        """Compiled, if there is a back end of `torch.compile`."""
        if backend is None:
            return self._repeatable_graphs if keeps_saved else self._graphs
        key = Identity(backend)
        if key not in self._compiled:
            # The compiler cannot make a collective functional again.
            overwritten = self._overwritten(keeps_saved=True).items()
            graphs = self._emit({op: i for op, i in overwritten if isinstance(op, AtenOp)})
            compiled = (g and torch.compile(g, backend=backend, dynamic=False) for g in graphs)
            self._compiled[key] = Graphs(*compiled)
        return self._compiled[key]

    def forward(
        self, inputs: Sequence[Any], seed: Any, backend: Any
    ) -> tuple[list[Any], dict[int, Any], list[Any]]:
        """The outputs, the new values of the inputs that change, and what `backward` needs."""
        tiles = [layout.tile_of(x) for layout, x in zip(self._arguments, inputs, strict=False)]
        old = {number: tiles[number] for number in self.writes}
        for number in range(len(inputs), len(self._arguments)):
            if number not in self._tangents:
                constant = self._constants.get(number)
                tiles.append(seed if constant is None else constant.to(self._device))
        taken = {_address(tile) for tile in tiles}
        with torch.autocast(self._device.type, enabled=False):  # The graph has its casts already.
            results, saved = self.graphs(backend).forward(tiles)
        count = len(self.outputs.is_whole)
        ends = zip(
            self._results, _owned(results[:count], taken), self.outputs.is_whole, strict=False
        )
        outputs = [x.whole(tile) if is_whole else x.distributed(tile) for x, tile, is_whole in ends]
        written = {}
        for (number, result), tile in zip(self.writes.items(), results[count:], strict=True):
            if tile is not old[number] and _address(tile) in taken:  # That input may change first.
                tile = tile.clone()
            written[number] = self._results[result].like(tile, inputs[number])
        return outputs, written, saved

    def backward(
        self,
        inputs: Sequence[Any],
        tangents: Sequence[Any],
        saved: list[Any],
        backend: Any,
        keeps_saved: bool,
    ) -> list[Any]:
        """The gradient of each input. It empties `saved`, and may write over those tensors."""
        layouts = (self._arguments[number] for number in self._tangents)
        tiles = [layout.tile_of(x) for layout, x in zip(layouts, tangents, strict=True)]
        taken = {_address(tile) for tile in tiles}
        saved[:0] = tiles
        with torch.autocast(self._device.type, enabled=False):
            results = self.graphs(backend, keeps_saved).backward(saved)
        gradients = [None] * len(inputs)
        for (number, result), tile in zip(
            self._gradients.items(), _owned(results, taken), strict=True
        ):
            gradients[number] = self._results[result].like(tile, inputs[number])
        return gradients


@dataclass
class Job:
    """One call."""

    step: Step
    inputs: Sequence[Any]
    """As they were when it began."""
    seed: Any
    backend: Any
    step_for: Callable[[tuple[int, ...]], Step]
    """The step whose backward pass starts from those outputs."""
    written: dict[int, Any] | None = None


def _wrappers(saved: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """The DTensors around saved tiles. Autograd notes a write to a DTensor, but not to its tile."""
    addresses = {*map(_address, saved)}
    return [x for x in tensors if is_dtensor(x) and _address(x.to_local()) in addresses]


def _versions(tensors: Sequence[Any]) -> list[int]:
    return [each._version for each in tensors if not each.is_inference()]


class Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *_: Any) -> Any:
        ctx.versions = _versions(job.inputs)
        outputs, job.written, saved = job.step.forward(job.inputs, job.seed, job.backend)
        ctx.job = job
        ctx.has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        ctx.tile_count = len(saved)
        ctx.save_for_backward(*saved, *_wrappers(saved, [*job.inputs, *outputs]))
        ctx.set_materialize_grads(False)
        differentiable = job.step.outputs.differentiable
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in differentiable))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Any) -> Any:
        job: Job = ctx.job
        step = job.step
        saved = list(ctx.saved_tensors[: ctx.tile_count])
        ctx.maybe_clear_saved_tensors()
        seeded = tuple(i for i in step.outputs.differentiable if tangents[i] is not None)
        if not seeded:
            return (None,) * (1 + len(job.inputs))
        if seeded != step.outputs.seeded:  # That step saves other tensors.
            if _versions(job.inputs) != ctx.versions:
                raise MeshError(CHANGED)
            saved.clear()
            step = job.step_for(seeded)
            saved = step.forward(job.inputs, job.seed, job.backend)[2]
        # A hook may have kept what it packed, and a retained graph is run again.
        keeps_saved = ctx.has_hooks or torch._C._autograd._get_current_graph_task_keep_graph()
        given = [tangents[i] for i in seeded]
        return None, *step.backward(job.inputs, given, saved, job.backend, keeps_saved)
