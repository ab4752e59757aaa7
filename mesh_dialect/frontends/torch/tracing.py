"""One call of a model as a graph of ATen ops. It runs on fake tensors, and leaves no trace."""

import copy
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from mesh_dialect.diagnostics import MeshError, Position
from mesh_dialect.frontends.torch.peers import attention, dispatch, fakes, proxy, pytree, torch
from mesh_dialect.frontends.torch.snapshot import Snapshot, default_generators

IN_PLACE = (
    "the model changes an input or a buffer in place; return the new value instead, "
    "and put batch norms in eval mode"
)


def _users_line() -> Position | None:
    """The innermost frame outside of PyTorch and of this package."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "mesh_dialect"):
            return Position(frame.f_code.co_filename, line, 1)
    return None


def _refuse_masks(indices: Sequence[Any]) -> None:
    """torch-mlir cannot lower these, and on one of several dimensions it never ends."""
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        message = "the size of `x[mask]` depends on the data; use `torch.where` or `masked_fill`"
        raise MeshError(message, _users_line())


class Guard(dispatch.TorchDispatchMode):
    """Hands each op fakes in place of the user's tensors, and refuses a write to those."""

    supports_higher_order_operators = True

    def __init__(self, weights: Sequence[Any], stand_ins: Sequence[Any]) -> None:
        super().__init__()
        self._stand_ins = dict(zip(map(id, weights), stand_ins, strict=True))
        self._protected: set[Any] = set()

    def protect(self, tensors: Sequence[Any]) -> None:
        """Their views too."""
        self._protected.update(tensor.untyped_storage() for tensor in tensors)

    def _fake(self, tensor: Any) -> Any:
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        if fakes.is_fake(tensor):
            return tensor
        constant = tensor.detach()  # This op is traced, and gives a fake.
        self.protect([constant])
        return constant

    def swapped(self, values: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._fake, values)

    def _check_writes(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for index, formal in enumerate(op._schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(formal.name)
            for tensor in filter(torch.is_tensor, pytree.tree_leaves(given)):
                if formal.is_write and tensor.untyped_storage() in self._protected:
                    raise MeshError(IN_PLACE, _users_line())

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # The data of a `torch.tensor(...)`.
            return op(*args)
        args, kwargs = self.swapped((args, kwargs or {}))
        if op is torch.ops.aten.index.Tensor:
            _refuse_masks(args[1])
        if isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable:
            self._check_writes(op, args, kwargs)
        return op(*args, **kwargs)


class _NoDataAssignment(torch.overrides.TorchFunctionMode):
    """`tensor.data = ...` is no op, so the graph would go on with the old value."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__:
            message = "the model replaces a tensor's `.data` in place; use the new tensor instead"
            raise MeshError(message, _users_line())
        return function(*args, **(kwargs or {}))


def _module_behind(model: Any) -> Any:
    """The `nn.Module` that `model` is, or whose method it is."""
    while isinstance(model, partial):
        model = model.func
    owner = model.__self__ if inspect.ismethod(model) else model
    return owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()


def _stand_in(tensor: Any) -> Any:
    """A tensor of its own, since the tracer takes one tensor in two places for one input."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


class Call:
    """A model with its arguments. The *inputs* are the tensors among those, then its weights."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.model = model
        self.module = _module_behind(model)
        self._signature = inspect.signature(model.forward if model is self.module else model)
        self.arguments = dict(self._signature.bind(*args, **kwargs).arguments)
        paths, self._tree = pytree.tree_flatten_with_path(self.arguments)
        self._leaves = [leaf for _, leaf in paths]
        self.tensors = list(filter(torch.is_tensor, self._leaves))
        weights: dict[Any, list[str]] = {}
        for named in (self.module.named_parameters, self.module.named_buffers):
            for name, weight in named(remove_duplicate=False):
                weights.setdefault(weight, []).append(name)
        if any(map(torch.nn.parameter.is_lazy, weights)):
            raise MeshError("the model has lazy layers without weights; call it once first")
        self.weights = list(weights)
        self.inputs = [*self.tensors, *self.weights]
        self.names = [
            [".".join(str(*astuple(key)) for key in path)]
            for path, leaf in paths
            if torch.is_tensor(leaf)
        ]
        """Those of each input, such as `params.fc.weight`. A tied weight has several."""
        self.names += weights.values()

    def snapshot(self) -> Snapshot:
        return Snapshot([("", self.model), *self.arguments.items(), *default_generators()])

    @contextmanager
    def undone(self) -> Iterator[Snapshot]:
        """Puts back whatever the model changes meanwhile."""
        snapshot = self.snapshot()
        try:
            yield snapshot
        finally:
            snapshot.restore()

    def _run(self, guard: Guard, stand_ins: Sequence[Any]) -> Any:
        given = iter(stand_ins)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        bound = inspect.BoundArguments(self._signature, self._tree.unflatten(leaves))
        with _NoDataAssignment(), guard:
            result = self.model(*bound.args, **bound.kwargs)
        # The model got new lists and dictionaries, so the snapshot does not see these changes.
        after, tree = pytree.tree_flatten(bound.arguments)
        if tree != self._tree or any(a is not b for a, b in zip(leaves, after, strict=True)):
            raise MeshError(
                "the model changes a list, a dictionary or a cache among its arguments in place; "
                "return the new values instead"
            )
        return result

    def graph_of(self, body: Callable[..., Any], copies: int = 1) -> Any:
        """Traces `body(guard, *runs)`, where each run calls the model on inputs of its own."""
        count = len(self.tensors)

        def flat(*stand_ins: Any) -> Any:
            guard = Guard(self.weights, stand_ins[copies * count :])
            guard.protect(stand_ins)
            own = (stand_ins[k * count : (k + 1) * count] for k in range(copies))
            return guard.swapped(body(guard, *(partial(self._run, guard, each) for each in own)))

        # Unlike torch.export, this tracer sees a backward pass. torch-mlir lacks fused attention's.
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            tracer = proxy.make_fx(flat, None, "fake", _allow_non_fake_inputs=True)
            return tracer(*self.examples(copies))

    def examples(self, copies: int = 1) -> tuple[Any, ...]:
        return tuple(map(_stand_in, [*self.tensors * copies, *self.weights]))


def tensors_in(result: Any, before: Snapshot) -> list[Any]:
    """The leaves of a pytree, and the new tensors inside other objects, such as a cache."""
    tensors = []
    for leaf in pytree.tree_leaves(result):
        tensors += [leaf] if torch.is_tensor(leaf) else before.new_fakes_in(leaf)
    return tensors


@dataclass(frozen=True)
class Trace:
    graph: Any
    """From the call's inputs to `outputs`."""
    outputs: list[Any]
    result: Any
    """As the model returned it, with `outputs` inside."""
    changed: tuple[str, ...]
    """The names of what the call changed. All of it has been put back."""
    before: Snapshot

    def rebuild(self, values: Sequence[Any]) -> Any:
        """The result, with a value for each of the outputs."""
        replaced = dict(zip(map(id, self.outputs), values, strict=True))
        memo = self.before.objects | replaced
        result = pytree.tree_map(lambda leaf: copy.deepcopy(leaf, memo), self.result)
        if self.before.new_fakes_in(result):
            raise MeshError("the model returns tensors inside an object that cannot be copied")
        return result


def trace(call: Call) -> Trace:
    results = []
    outputs = []
    with call.undone() as before:

        def body(_: Guard, run: Callable[[], Any]) -> Any:
            results.append(run())
            outputs.extend(tensors_in(results[0], before))
            return tuple(outputs)

        graph = call.graph_of(body)
        changed = tuple(change.name for change in before.changes())
    return Trace(graph, outputs, results[0], changed, before)
