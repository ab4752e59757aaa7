"""From the program of one device to this rank's FX graphs, of ATen ops and collectives."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects import aten as dialect
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.frontends.torch.collectives import Groups, Pending, Poster
from mesh_dialect.frontends.torch.helper_ops import HelperOps, Value, is_known
from mesh_dialect.frontends.torch.peers import aten, torch
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.collectives import AllSliceOp
from mesh_dialect.ir.queries import ProcessMultiIndexOp
from mesh_dialect.ir.types import is_tensor, shape_of
from mesh_dialect.runtime import aten_calls
from mesh_dialect.runtime.aten_tiles import OPS, RANDOM_CALLS
from mesh_dialect.sharding.mesh import Axis


class Graphs(NamedTuple):
    """Each takes a list, which it empties so that it can free each tensor after its last use."""

    forward: Any
    """From the arguments but the tangents, to its results and the tensors that it saves."""
    backward: Any
    """From the tangents and those tensors to the gradients. None without tangents."""


class _Emitter(HelperOps):
    def __init__(self, groups: Groups, device: Any, overwritten: Mapping[Operation, int]) -> None:
        super().__init__()
        self._groups = groups
        self._rank = torch.distributed.get_rank()
        self._device = device
        self._forward = self._graph = torch.fx.Graph()
        self._constants: dict[str, Any] = {}
        self._values: dict[SSAValue, Value] = {}
        self._pending: dict[SSAValue, Pending] = {}
        self._saved: dict[Any, Any] = {}
        """For each node of the forward graph that the backward one reads, its input there."""
        self._last_input = None
        self._unread: SSAValue | None = None
        self._overwritten = overwritten

    def _tensor(self, array: np.ndarray) -> Any:
        dtype = getattr(torch, array.dtype.name)
        if array.size and (array.size == 1 or not any(array.strides)):
            options = {"dtype": dtype, "device": self._device}
            return self.emit(aten.full.default, array.shape, array.flat[0].item(), **options)
        name = f"constant{len(self._constants)}"
        self._constants[name] = aten_calls.to_torch(array).to(self._device)
        return self._graph.create_node("get_attr", name)

    def _input(self) -> Any:
        with self._graph.inserting_after(self._last_input):
            self._last_input = self._graph.placeholder(f"input{len(self._graph.nodes)}")
        return self._last_input

    def _node(self, given: Any) -> Any:
        if is_known(given):
            return self._tensor(given)
        if not isinstance(given, torch.fx.Node) or given.graph is self._graph:
            return given
        if given not in self._saved:
            self._saved[given] = self._input()
        return self._saved[given]

    def emit(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), self._node)
        return self._graph.call_function(function, args, kwargs)

    def value(self, value: SSAValue) -> Value:
        if value in self._pending:
            self._values[value] = self._pending.pop(value).result(self.emit)
        return self._values[value]

    def define(self, value: SSAValue, given: Value) -> None:
        self._values[value] = given

    def _wait_for_all(self) -> None:
        for value in list(self._pending):
            self.value(value)

    def _collective(self, op: CollectiveOp) -> None:
        poster = Poster(op, self.emit, self._groups, self._rank)
        poster.overwrites = op in self._overwritten
        tile = self.value(op.input)
        if isinstance(op, AllSliceOp):
            return self.define(op.result, poster.own_piece(tile))
        if 0 in shape_of(op.result):
            return self.define(
                op.result, self.emit(aten.new_empty.default, tile, shape_of(op.result))
            )
        if all(use.operation.name == "func.return" for use in op.result.uses):
            # A collective holds its operand, such as a whole gradient, until it is waited for.
            if self._unread is not None:
                self.value(self._unread)
            self._unread = op.result
        self._pending[op.result] = poster.post(tile)

    def _random(self, op: Operation, operands: list[Value]) -> list[Value]:
        name = f"{op.name} {op.properties} {self._device}"
        RANDOM_CALLS[name] = partial(aten_calls.run, op.clone(), device=self._device)
        *tensors, seed = operands
        stream = dialect.argument(op, dialect.STREAM)
        drawn = self.emit(OPS.seeded.default, name, seed, stream, tensors, self._device)
        return [self.emit(operator.getitem, drawn, i) for i in range(len(op.results))]

    def _aten(self, op: Operation) -> list[Value]:
        operands = [
            self.value(each) if is_tensor(each) else int(self.value(each)) for each in op.operands
        ]
        if dialect.SEED in op.properties:
            return self._random(op, operands)
        for i, prepare in aten_calls.preparations(op).items():
            operands[i] = self.emit(prepare, operands[i])
        if self._overwritten.get(op) == 1:  # It commutes.
            # Saved tensors keep their order, so that any backward graph suits any forward one.
            operands = [*map(self._node, operands)][::-1]
        function, args, kwargs = aten_calls.call_of(op, operands, self._device)
        if op in self._overwritten:
            function = getattr(getattr(aten, f"{function._opname}_"), function._overloadname)
        result = self.emit(function, *args, **kwargs)
        if dialect.KEPT not in op.properties:
            return [result]
        return [self.emit(operator.getitem, result, i) for i in dialect.kept_results(op)]

    def _write(self, op: Operation) -> None:
        if isinstance(op, dialect.AtenOp):
            self._values.update(zip(op.results, self._aten(op), strict=True))
        elif isinstance(op, CollectiveOp):
            self._collective(op)
        elif isinstance(op, ProcessMultiIndexOp):
            mesh = op.find_mesh()
            position = list(mesh.devices).index(self._rank)
            for result, number in zip(op.results, op.asked_axes, strict=True):
                self.define(result, np.array(mesh.index_along([Axis(number)], position)))
        else:
            self.helper(op)

    def _nodes(self, values: Sequence[SSAValue]) -> list[Any]:
        self._wait_for_all()
        return [self._node(self.value(each)) for each in values]

    def _begin(self, graph: Any, arguments: Sequence[SSAValue]) -> None:
        self._graph = graph
        self._last_input = None
        for each in arguments:
            self.define(each, self._input())

    def _module(self, graph: Any, outputs: Any) -> Any:
        graph.output(outputs)
        graph.set_codegen(torch.fx.graph._BoxedCodeGen())
        return torch.fx.GraphModule(self._constants, graph)

    def graphs(self, function: FuncOp, tangents: Sequence[int], gradients: Sequence[int]) -> Graphs:
        *ops, end = ops_of(function.body.block)
        self._begin(self._forward, [x for x in function.args if x.index not in tangents])
        results = []
        for op in ops:
            if isinstance(op, dialect.BeginBackwardOp):
                results = self._nodes(op.operands)
                self._begin(torch.fx.Graph(), [function.args[number] for number in tangents])
            else:
                self._write(op)
        if not tangents:
            return Graphs(self._module(self._forward, (self._nodes(end.operands), [])), None)
        backward = self._module(self._graph, self._nodes([end.operands[i] for i in gradients]))
        return Graphs(self._module(self._forward, (results, list(self._saved))), backward)


def emit_graphs(
    function: FuncOp,
    tangents: Sequence[int],
    gradients: Sequence[int],
    overwritten: Mapping[Operation, int],
    *,
    groups: Groups,
    device: Any,
) -> Graphs:
    """`tangents` number arguments and `gradients` results. Some ops write over an operand."""
    return _Emitter(groups, device, overwritten).graphs(function, tangents, gradients)
