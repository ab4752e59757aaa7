"""Which values of a function are needed, followed through loops, branches and calls."""

from collections import defaultdict
from collections.abc import Callable, Container
from functools import cache
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mesh_dialect.analysis.calls import callee_of
from mesh_dialect.analysis.pipeline_marks import own_arguments_of
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.descriptions.control import Use, is_branch, is_loop, links_of, loop_of
from mesh_dialect.dialects.shortcuts import all_ops, operands_in
from mesh_dialect.ir.types import is_dynamic


class Handover(NamedTuple):
    """An operand that a loop or a branch only passes on to `readers`."""

    use: Use
    readers: list[SSAValue]
    unchanged: SSAValue | None = None
    """For what a loop yields: the argument that it becomes."""


class _Needs:
    """What each value of one function is computed from."""

    def __init__(self, function: FuncOp, liveness: "Liveness") -> None:
        self.of: dict[SSAValue, list[SSAValue]] = defaultdict(list)
        self.always: list[SSAValue] = []
        self.handovers: list[Handover] = []
        self.calls: dict[Operation, FuncOp] = {}
        self.plain: list[Operation] = []
        """The ops that are no followed call, loop, branch or terminator."""
        self._passed: set[Use] = set()
        ops = all_ops(function)[1:]
        is_stage = own_arguments_of(function) is not None  # Its loops are the driver's.
        for op in () if is_stage else ops:
            if is_loop(op) or is_branch(op):
                self._add_handovers(op)
        for op in ops:
            if (callee := callee_of(op)) and callee in liveness.followed:
                self.calls[op] = callee
            elif op.next_op is not None and not (op.regions and links_of(op) is not None):
                self.plain.append(op)
                for result in op.results:
                    self.of[result] += operands_in(op)
            elif op.name != "func.return" or function not in liveness.followed:
                self.always += (v for i, v in enumerate(op.operands) if (op, i) not in self._passed)

    def _add_handovers(self, op: Operation) -> None:
        loop = loop_of(op)
        trips = trip_count(op) if loop and not loop.forwards else None
        for uses, targets in links_of(op) or ():
            for user, i in uses:
                value = user.operands[i]
                handover = Handover((user, i), [*targets])
                if user is op and trips:
                    handover.readers.pop()  # The result, which the first trip replaces.
                elif loop and not loop.forwards and user is not op:
                    argument = targets[-2]  # Of the body.
                    if trips == 1:
                        handover.readers.remove(argument)
                    if argument.type == value.type:
                        handover = handover._replace(unchanged=argument)
                if handover.unchanged or not is_dynamic([value]):
                    self.handovers.append(handover)
                    self._passed.add(handover.use)
                    for reader in handover.readers:
                        self.of[reader].append(value)


class Liveness:
    def __init__(self, followed: Container[FuncOp], may_go: Callable[[Operation], bool]) -> None:
        """Each call of a function in `followed` is taken on its own. None may be recursive."""
        self.followed = followed
        self.may_go = cache(may_go)
        self.needs = cache(lambda function: _Needs(function, self))
        self.live = cache(self._live)
        self.has_effect = cache(self._has_effect)

    def _has_effect(self, function: FuncOp) -> bool:
        needs = self.needs(function)
        is_pure = all(map(self.may_go, needs.plain))
        return not is_pure or any(map(self.has_effect, needs.calls.values()))

    def arguments_for(self, callee: FuncOp, results: tuple[int, ...]) -> tuple[int, ...]:
        live = self.live(callee, results)
        return tuple(argument.index for argument in callee.args if argument in live)

    def _live(self, function: FuncOp, results: tuple[int, ...]) -> set[SSAValue]:
        """Of a followed function, only `results` are wanted."""
        needs = self.needs(function)
        end = function.body.blocks[-1].last_op
        assert end is not None
        live: set[SSAValue] = set()

        def add(pending: list[SSAValue]) -> None:
            while pending:
                if (value := pending.pop()) not in live:
                    live.add(value)
                    pending += needs.of.get(value, ())

        add([*needs.always, *(end.operands[i] for i in results)])
        count = -1
        while count < len(live):  # Again, since a loop leads from a call to a later one.
            count = len(live)
            for call, callee in reversed(needs.calls.items()):
                wanted = tuple(result.index for result in call.results if result in live)
                add([call.operands[i] for i in self.arguments_for(callee, wanted)])
            for op in reversed(needs.plain):
                if live.isdisjoint(op.results) and not self.may_go(op):
                    add([*op.operands])
        return live
