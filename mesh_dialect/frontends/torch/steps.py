"""A call together with its backward pass, traced and planned as one program."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.donation import KEPT_COPIES
from mesh_dialect.frontends.torch.boundary import PartitionStepPass, gather_again
from mesh_dialect.frontends.torch.cross_entropy import shorten_cross_entropy
from mesh_dialect.frontends.torch.decompositions import decompositions
from mesh_dialect.frontends.torch.graphs import functional
from mesh_dialect.frontends.torch.guard import Guard
from mesh_dialect.frontends.torch.importing import Imported, import_graph, type_of
from mesh_dialect.frontends.torch.layouts import is_dtensor, sharding_of
from mesh_dialect.frontends.torch.packing import Packed, Packer, is_record, key_of
from mesh_dialect.frontends.torch.peers import pytree, torch
from mesh_dialect.frontends.torch.planning import Annotator, Planned, Request, plan
from mesh_dialect.frontends.torch.settings import settings_of
from mesh_dialect.frontends.torch.state import check_state
from mesh_dialect.frontends.torch.tracing import Call
from mesh_dialect.ir.spec_limits import SpecLimits, write_spec_limits
from mesh_dialect.ir.types import shape_of
from mesh_dialect.sharding.sharding import REPLICATED, Sharding


class Training(NamedTuple):
    optimizer_states: int
    param_dtype: Any


def _kind_of(tensor: Any) -> Hashable:
    placements = tensor.placements if is_dtensor(tensor) else None
    return tensor.shape, tensor.dtype, tensor.requires_grad, placements


class StepCall(Call):
    """The model may write to its inputs, which include the tensors inside objects like a cache."""

    keeps_state = True

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.direct = len(self.tensors)
        """How many of the tensors are inside no object."""
        packer = Packer([leaf for leaf in self.leaves if is_record(leaf)])
        self.records = packer.records
        self._packed = packer.packed
        self.tensors += packer.tensors
        self._others = [x for x in self.leaves if not (torch.is_tensor(x) or is_record(x))]
        self.settings = self.current_settings()

    def current_settings(self) -> Hashable:
        return settings_of([self.module, self.model, *self._others, *self._packed.atoms])

    @cached_property
    def key(self) -> Hashable:
        """Equal for calls that have one graph."""
        return (
            self.tree,
            tuple(map(torch.is_tensor, self.leaves)),
            tuple(map(key_of, self._others)),
            self._packed.key,
            tuple(map(_kind_of, self.inputs)),
            (self.is_grad_enabled, self.autocast, torch.get_default_dtype()),
            self.settings,
        )

    def _tensor_names(self) -> list[str]:
        inside = range(len(self.tensors) - self.direct)
        return [*super()._tensor_names(), *(f"<state {number}>" for number in inside)]

    def leaves_with(self, stand_ins: Sequence[Any]) -> list[Any]:
        copies = iter(self._packed.unpacked(stand_ins[self.direct :]))
        leaves = super().leaves_with(stand_ins)
        return [next(copies) if is_record(leaf) else leaf for leaf in leaves]


@dataclass
class Outputs:
    """What a step gives. Its *outputs* are the tensors in the result and in changed objects."""

    packed: Packed
    """The result, and then the attributes of each object among the arguments."""
    sources: list[tuple[bool, int]]
    """For each tensor in there: whether it is an input that is handed on, and its number."""
    is_whole: list[bool]
    """For each output: whether the caller gets a plain tensor."""
    differentiable: list[int]
    seeded: tuple[int, ...]
    """The outputs from whose gradients the backward pass starts."""
    gradients: list[int]
    """The inputs that it is asked for."""


def _cast(tensors: Sequence[Any], dtype: Any) -> list[Any]:
    return [x.to(dtype) if dtype and x.is_floating_point() else x for x in tensors]


def _outputs_of(
    call: StepCall, inputs: Sequence[Any], records: Sequence[Any], result: Any
) -> tuple[Outputs, list[Any]]:
    """With the outputs. Beside a loss, large results such as logits are left where they are."""
    packer = Packer((result, [vars(record) for record in records]), records)
    numbers = {id(each): number for number, each in enumerate(inputs)}
    outputs = [each for each in packer.tensors if id(each) not in numbers]
    places = {id(each): number for number, each in enumerate(outputs)}
    sources = [(id(x) in numbers, numbers.get(id(x), places.get(id(x), 0))) for x in packer.tensors]
    direct = sorted({places[id(x)] for x in pytree.tree_leaves(result) if id(x) in places})
    losses = [i for i in direct if not outputs[i].dim() and outputs[i].is_floating_point()]
    stays = losses or any(map(is_dtensor, call.tensors[: call.direct]))
    is_whole = [not x.dim() or (i in direct and not stays) for i, x in enumerate(outputs)]
    differentiable = [i for i, each in enumerate(outputs) if each.requires_grad]
    named = [i for i in losses if isinstance(result, Mapping) and outputs[i] is result.get("loss")]
    guesses = named, losses, direct, differentiable
    likely = ([i for i in each if i in differentiable] for each in guesses)
    seeded = tuple(next(filter(None, likely), ()))
    return Outputs(packer.packed, sources, is_whole, differentiable, seeded, []), outputs


def trace_step(
    call: StepCall, training: Training, seeded: tuple[int, ...] | None
) -> tuple[Outputs, Imported]:
    """The graph gives the outputs and then the gradients. `seeded` is guessed if it is None."""
    found = []

    def body(guard: Guard, weights: Sequence[Any], tensors: Sequence[Any]) -> Any:
        inputs = [*tensors, *weights]
        count = sum(isinstance(each, torch.nn.Parameter) for each in call.weights)
        with guard:
            weights = [*_cast(weights[:count], training.param_dtype), *weights[count:]]
            tensors = [
                *_cast(tensors[: call.direct], training.param_dtype),
                *tensors[call.direct :],
            ]
        leaves = call.leaves_with(tensors)
        records = Packer([leaf for leaf in leaves if is_record(leaf)]).records
        given, outputs = _outputs_of(call, inputs, records, call.run(guard, leaves, weights))
        found.append(given)
        given.seeded = given.seeded if seeded is None else seeded
        if not given.seeded:
            return outputs
        given.gradients = [number for number, each in enumerate(inputs) if each.requires_grad]
        roots = [outputs[number] for number in given.seeded]
        return [*outputs, *call.gradients(guard, weights, roots, inputs)]

    with call.undone() as before:
        graph = call.graph_of(body)
        changed = [change.name for change in before.changes()]
    if changed:
        check_state(call, changed)
    graph = functional(graph, decompositions())
    shorten_cross_entropy(graph)
    return found[0], import_graph(graph)


def gradient_results(given: Outputs, imported: Imported) -> dict[int, int]:
    """By input, for those that the seeded outputs depend on."""
    results = zip(given.gradients, imported.outputs[len(given.is_whole) :], strict=True)
    return {number: result for number, result in results if result is not None}


def _given(call: StepCall, request: Request, number: int) -> Sharding | None:
    tensor = call.inputs[number]
    if is_dtensor(tensor) and request.mesh:
        return sharding_of(tensor.placements, tensor.shape, request.mesh)
    is_state = number >= call.direct and not isinstance(tensor, torch.nn.Parameter)
    if is_state and request.mesh:  # A buffer that a pattern splits is a DTensor by now.
        return REPLICATED
    return request.given(call.names[number], tensor.shape)


def _limit_open_ends(function: FuncOp, closed: set[int]) -> None:
    """What the solver chooses for an argument or a result must be a layout of DTensor."""
    types = (*function.function_type.inputs, *function.function_type.outputs)
    limits = {i: SpecLimits(len(shape_of(type_))) for i, type_ in enumerate(types)}
    write_spec_limits(function, {i: own for i, own in limits.items() if i not in closed})


def plan_step(
    call: StepCall, given: Outputs, imported: Imported, request: Request, training: Training
) -> Planned:
    function = imported.function
    inputs = call.inputs
    annotator = Annotator(function, request.mesh)
    gradients = gradient_results(given, imported)
    annotations = {
        number: annotator.argument(number, _given(call, request, number), names[0])
        for number, names in enumerate(call.names)
    }
    for number in imported.constants:
        annotations[number] = annotator.argument(number, REPLICATED, "a constant")
    if gradients:  # An argument that nothing reads, under whose name memory counts the copies.
        last = len(function.args)
        imported.constants[last] = torch.zeros((), dtype=torch.int8, device="cpu")
        function.body.block.insert_arg(type_of(imported.constants[last]), last)
        function.update_function_type()
        annotations[last] = annotator.argument(last, REPLICATED, "optimizer state and gradients")
    closed = {number for number, op in annotations.items() if op}
    whole = [number for number, is_whole in enumerate(given.is_whole) if is_whole]
    for number in whole:
        annotator.whole_result(number, imported.backward)
    for number, result in (*imported.writes.items(), *gradients.items()):
        is_weight = isinstance(inputs[number], torch.nn.Parameter)
        if is_weight or is_dtensor(inputs[number]):
            annotator.tie(number, result)
            closed.add(len(function.args) + result)
        else:
            annotator.whole_result(result, None)
        if is_weight and number in gradients:  # The argument stands for the weight or its gradient.
            annotator.count(number, KEPT_COPIES, 1 + training.optimizer_states)
    if imported.backward is not None and request.options.limit is None:
        weights = (op for number, op in annotations.items() if number >= len(call.tensors))
        split = [op for op in weights if op and op.placement.sharding.split]
        gather_again(split, imported.backward, annotator)
    annotator.finish()
    _limit_open_ends(function, closed)
    return plan(
        imported.module,
        request,
        PartitionStepPass,
        device_type=call.device.type,
        tangents=tuple(imported.tangents),
        forward_results=(*range(len(given.is_whole)), *imported.writes.values()),
    )
