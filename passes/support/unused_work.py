"""Removing the work behind a loop's carried tensors, and a callee's results, that nobody uses."""

from collections import defaultdict
from collections.abc import Collection

from xdsl.dialects.builtin import ArrayAttr, FunctionType
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import callee_of, calls_in, is_private, symbols_used_by
from mesh_dialect.analysis.dead_code import erase_behind, is_removable
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.descriptions.control import LOOPS, Use, links_of, loop_of
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.types import is_tensor


class _Liveness:
    def __init__(self, functions: Collection[FuncOp], calls: dict[FuncOp, list[CallOp]]) -> None:
        self.needs: dict[SSAValue, list[SSAValue]] = defaultdict(list)
        self.carries: list[tuple[Use, SSAValue, list[SSAValue]]] = []
        """What a loop yields, the argument that it becomes, and all who may read it."""
        self._passed: set[Use] = set()
        ops = [op for function in functions for op in all_ops(function)]
        for op in ops:
            self._loop(op)
        for callee, own in calls.items():
            for call in own:
                self._call(call, callee)
        pending = []
        for op in ops:
            operands = [v for i, v in enumerate(op.operands) if (op, i) not in self._passed]
            if is_removable(op) and loop_of(op) is None and not isinstance(op, CallOp):
                for result in op.results:
                    self.needs[result] += operands
            else:
                pending += operands
        self.live: set[SSAValue] = set()
        while pending:
            if (value := pending.pop()) not in self.live:
                self.live.add(value)
                pending += self.needs.get(value, ())

    def _pass(self, use: Use, target: SSAValue) -> None:
        self._passed.add(use)
        self.needs[target].append(use[0].operands[use[1]])

    def _loop(self, op: Operation) -> None:
        loop = loop_of(op)
        links = links_of(op) if loop and not loop.forwards else None
        runs_once = links and trip_count(op) == 1
        for (_, yielded), targets in links or ():
            argument = targets[-2]  # Of the body.
            readers = [target for target in targets if not runs_once or target is not argument]
            if argument.type == yielded[0].operands[yielded[1]].type:
                self.carries.append((yielded, argument, readers))
                for reader in readers:
                    self._pass(yielded, reader)

    def _call(self, call: CallOp, callee: FuncOp) -> None:
        end = callee.body.block.last_op
        assert end is not None
        for i, argument in enumerate(callee.args):
            self._pass((call, i), argument)
        for i, result in enumerate(call.results):
            if is_tensor(result):
                self._pass((end, i), result)


def _own_calls(functions: Collection[FuncOp]) -> dict[FuncOp, list[CallOp]]:
    """For the private ones among `functions` that nothing else refers to."""
    calls: dict[FuncOp, list[CallOp]] = defaultdict(list)
    for op in (op for function in functions for op in calls_in(function)):
        if (callee := callee_of(op)) and isinstance(op, CallOp) and callee in functions:
            calls[callee].append(op)
    known = {call for own in calls.values() for call in own}
    block = next(iter(functions)).parent
    named = (
        {name for op in block.ops for name in symbols_used_by(op, known)} if known and block else ()
    )
    return {
        callee: own
        for callee, own in calls.items()
        if is_private(callee) and callee.sym_name.data not in named and len(callee.body.blocks) == 1
    }


def _keep_results(callee: FuncOp, calls: list[CallOp], kept: list[int]) -> None:
    end = callee.body.block.last_op
    assert end is not None
    end.operands = [end.operands[i] for i in kept]
    types = [callee.function_type.outputs.data[i] for i in kept]
    callee.function_type = FunctionType.from_lists(callee.function_type.inputs.data, types)
    if callee.res_attrs is not None:
        callee.res_attrs = ArrayAttr(callee.res_attrs.data[i] for i in kept)
    for call in calls:
        new = CallOp(call.callee, call.operands, types)
        new.location, new.attributes = call.location, call.attributes
        results = dict(zip(kept, new.results, strict=True))
        Rewriter.replace_op(call, new, [results.get(i) for i in range(len(call.results))])


def remove_unused_work(functions: Collection[FuncOp]) -> bool:
    """A carried tensor that nobody uses is handed on as it is. Returns whether any was."""
    calls, orphans = _own_calls(functions), []
    if any(op.name in LOOPS for function in functions for op in all_ops(function)):
        liveness = _Liveness(functions, calls)
        for (user, i), argument, readers in liveness.carries:
            if liveness.live.isdisjoint(readers) and user.operands[i] is not argument:
                orphans.append(user.operands[i])
                user.operands[i] = argument
    changed = bool(orphans)
    erase_behind(orphans)
    for callee, own in calls.items():
        end, count = callee.body.block.last_op, len(own[0].results)
        unused = {
            i
            for i in range(count)
            if is_tensor(own[0].results[i]) and not any(call.results[i].first_use for call in own)
        }
        if end is not None and unused:
            orphans, changed = [end.operands[i] for i in unused], True
            _keep_results(callee, own, [i for i in range(count) if i not in unused])
            erase_behind(orphans)
    return changed
