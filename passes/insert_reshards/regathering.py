"""Staying within a memory limit by gathering a tensor again rather than keeping it."""

from itertools import count, groupby, pairwise
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue, Use

from mesh_dialect.analysis.calls import callees_first
from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.memory import Liveness
from mesh_dialect.descriptions.control import is_control_flow, is_loop
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.collective_base import REGATHERED
from mesh_dialect.ir.shard_op import ReshardOp
from mesh_dialect.ir.shardings import REASON, SHARDINGS, placements_in, write_shardings
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.types import element_of, is_tensor, known_product, shape_of
from mesh_dialect.rules.registry import is_repeatable
from mesh_dialect.sharding.tiles import local_shape
from mesh_dialect.solver import tuning
from mesh_dialect.solver.costs import CostModel
from mesh_dialect.solver.instances import Instances


class _Gap(NamedTuple):
    """Between the ops at `start` and `stop`, nothing reads a value that `chain` can make again."""

    start: int
    stop: int
    saving: int
    root: SSAValue
    chain: list[Operation]
    later_uses: list[Use]


def _is_data(value: SSAValue) -> bool:
    """Not a constant or an empty tensor."""
    owner = value.owner
    return is_tensor(value) and (
        isinstance(owner, Block) or any(map(is_tensor, owner.operands)) or not is_repeatable(owner)
    )


def _choose(gaps: list[_Gap], live: list[int], limit: int) -> list[_Gap]:
    """The longest gaps over the peak, until it is low enough."""
    import numpy as np

    held, chosen = np.array(live, dtype=float), []
    first_peak = int(held.argmax())
    gaps = sorted(gaps, key=lambda gap: (gap.start - gap.stop) * gap.saving)
    while held.max() > limit:
        # Even where the new peak is out of reach, what spans the old one is not worth keeping.
        peaks = [peak for peak in (int(held.argmax()), first_peak) if held[peak] > limit]
        gap = next((g for peak in peaks for g in gaps if g.start < peak < g.stop), None)
        if gap is None:
            break
        held[gap.start + 1 : gap.stop] -= gap.saving
        chosen.append(gap)
        gaps = [other for other in gaps if other is not gap]
    return sorted(chosen, key=lambda gap: gap.stop)


class _Regatherer:
    def __init__(self, function: FuncOp, limit: int, costs: CostModel) -> None:
        self.function, self.limit, self.instances = function, limit, Instances(costs)
        self.placements: dict[SSAValue, Placement] = {}
        for each in callees_first(function):
            self.placements |= placements_in(each) if SHARDINGS in each.attributes else {}
        self.is_stablehlo = any(op.name.startswith("stablehlo.") for op in all_ops(function))
        self._numbers, given_up = count(), donated(function)
        self._kept_arguments = {arg for arg in function.args if arg.index not in given_up}
        self._sizes: dict[tuple[int, Placement], int] = {}

    def _size(self, value: SSAValue) -> int:
        if (placement := self.placements.get(value)) is None:
            return 0
        if (key := (id(value.type), placement)) not in self._sizes:
            mesh = find_mesh(self.function, placement.mesh)
            tile = local_shape(mesh, placement.sharding, shape_of(value))
            self._sizes[key] = known_product(tile) * byte_size(element_of(value))
        return self._sizes[key]

    def _scratch(self, op: Operation) -> int:
        costs = self.instances.costs
        if not isinstance(op, ReshardOp) or (source := self.placements.get(op.src)) is None:
            return 0
        if any(find_mesh(op, end.mesh) is not costs.mesh for end in (source, op.placement)):
            return 0
        ends = (costs.id_of(end.sharding.normalized(costs.mesh)) for end in (source, op.placement))
        return self.instances.tensor(op.src).scratch_bytes(*ends)

    def _live_bytes(self) -> dict[Operation, int]:
        return Liveness(self._size, self._scratch).live_bytes(self.function)

    def run(self, block: Block) -> None:
        live = self._live_bytes()
        if max(live[op] for op in block.ops) <= self.limit:
            return
        self._drop_between_uses(block, live)
        for op in list(filter(is_control_flow, block.ops)):
            while is_loop(op) and self._gather_in_each_trip(op):
                self._drop_between_uses(block, self._live_bytes())
            for inner in (inner for region in op.regions for inner in region.blocks):
                self.run(inner)

    def _chain_to(self, value: SSAValue) -> tuple[SSAValue, list[Operation]] | None:
        """The smallest tensor from which gathers and ops of one input make `value`, and those."""
        chain: list[Operation] = []
        best, size, block = None, self._size(value), value.owner.parent
        while isinstance(value, OpResult) and value.op.parent is block:
            op = value.op
            inputs, moves = set(filter(_is_data, op.operands)), isinstance(op, ReshardOp)
            if (
                len(inputs) != 1
                or len(op.results) != 1
                or len(chain) == tuning.LONGEST_REGATHERED_CHAIN
            ):
                break
            value = inputs.pop()
            if value not in self.placements or self.placements[value].sharding.partial:
                break
            if REASON in op.attributes or is_control_flow(op) or not is_repeatable(op):
                break
            chain.insert(0, op)
            if moves and self._size(value) < size:
                best, size = (value, list(chain)), self._size(value)
        return best

    def _drop_between_uses(self, block: Block, live: dict[Operation, int]) -> None:
        ops = list(block.ops)
        place = {inner: i for i, op in enumerate(ops) for inner in all_ops(op)}
        gaps = []
        for op in ops:
            if len(op.results) != 1 or (found := self._chain_to(op.results[0])) is None:
                continue
            root, chain = found
            uses = sorted(op.results[0].uses, key=lambda use: place[use.operation])
            root_end = max(place.get(use.operation, len(ops)) for use in root.uses)
            for start, stop in pairwise([place[op], *(place[use.operation] for use in uses)]):
                is_held = root_end >= stop or root in self._kept_arguments
                saving = self._size(op.results[0]) - (not is_held) * self._size(root)
                if stop - start > 1 and saving > 0:
                    later = [use for use in uses if place[use.operation] >= stop]
                    gaps.append(_Gap(start, stop, saving, root, chain, later))
        for gap in _choose(gaps, [live[op] for op in ops], self.limit):
            self._repeat(gap.root, gap.chain, gap.later_uses, ops[gap.stop])
        erase_dead_ops(self.function)

    def _gather_in_each_trip(self, loop: Operation) -> bool:
        """Moves into `loop` the largest of the gathers that stand ahead of it for its sake."""
        live = self._live_bytes()
        if (excess := live[loop] - self.limit) <= 0:
            return False
        ops = [op for region in loop.regions for op in region.block.ops]
        place = {inner: i for i, op in enumerate(ops) for inner in all_ops(op)}
        peak = max(range(len(ops)), key=lambda i: live[ops[i]])
        operands = dict.fromkeys(value for op in place for value in op.operands)
        hoisted = [v for v in operands if isinstance(v, OpResult) and v.op.parent is loop.parent]
        moved = False
        for value in sorted(hoisted, key=self._size, reverse=True):
            uses = sorted(
                (u for u in value.uses if u.operation in place), key=lambda u: place[u.operation]
            )
            is_at_peak = any(place[use.operation] == peak for use in uses)
            if excess > 0 and not is_at_peak and (found := self._chain_to(value)):
                for _, group in groupby(uses, lambda use: ops[place[use.operation]].parent):
                    in_region = list(group)
                    self._repeat(*found, in_region, ops[place[in_region[0].operation]])
                excess, moved = excess - self._size(value) + self._size(found[0]), True
        erase_dead_ops(self.function)
        return moved

    def _behind_barrier(self, root: SSAValue, user: Operation, wanted: SSAValue) -> SSAValue:
        """XLA would merge the gathers, or run this one early, unless it waits for another input."""
        from mesh_dialect.dialects.stablehlo.ops import make_op

        is_other = (v is not wanted and _is_data(v) and v in self.placements for v in user.operands)
        others = [i for i, chosen in enumerate(is_other) if chosen][:1]
        operands = [root, *(user.operands[i] for i in others)]
        barrier = make_op("stablehlo.optimization_barrier", operands, [v.type for v in operands])
        barrier.location = user.location
        write_shardings(barrier, placements := [self.placements[value] for value in operands])
        self.placements.update(zip(barrier.results, placements, strict=True))
        assert user.parent is not None
        user.parent.insert_op_before(barrier, user)
        for i in others:
            user.operands[i] = barrier.results[1]
        return barrier.results[0]

    def _repeat(
        self, value: SSAValue, chain: list[Operation], uses: list[Use], user: Operation
    ) -> None:
        assert user.parent is not None
        if self.is_stablehlo:
            value = self._behind_barrier(value, user, uses[0].operation.operands[uses[0].index])
        number = IntegerAttr(next(self._numbers), i64)
        for op in chain:
            copy = op.clone(dict.fromkeys(filter(_is_data, op.operands), value))
            if isinstance(op, ReshardOp):
                copy.attributes[REGATHERED] = number
            user.parent.insert_op_before(copy, user)
            self.placements[value := copy.results[0]] = self.placements[op.results[0]]
        for use in uses:
            use.operation.operands[use.index] = value


def regather(function: FuncOp, limit: int, costs: CostModel) -> None:
    _Regatherer(function, limit, costs).run(function.body.block)
