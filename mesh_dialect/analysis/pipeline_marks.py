"""What a stage's function says about the driver around it, while the solver sees it alone."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mesh_dialect.ir.attributes import Placement, ShardingAttr

TURN = "mesh.turn"
_FAR_END = "mesh.far_end"
_OWN_ARGUMENTS = "mesh.own_arguments"
_GIVEN_UP = "mesh.given_up"


class Pace(NamedTuple):
    """How a task goes through the microbatches. By default it takes one in each round.

    Otherwise they come in groups. A group makes several *laps* around the stages before the next
    one starts, and the task works in one of those laps.
    """

    lap: int = 0
    laps: int = 1
    group: int = 1
    """The microbatches in each."""
    larger_groups: int = 0
    """So many of the first have one more."""

    @property
    def first_regular(self) -> int:
        """The first microbatch after the larger groups."""
        return self.larger_groups * (self.group + 1)

    def delay(self, microbatch: int) -> int:
        """How many rounds after microbatch 0 the task works on this one."""
        if microbatch < self.first_regular:
            place = microbatch % (self.group + 1)
            return self.laps * (microbatch - place) + place
        place = (microbatch - self.first_regular) % self.group
        saved_by_shorter_laps = self.lap if self.larger_groups else 0
        return self.laps * (microbatch - place) + place - saved_by_shorter_laps


class Turn(NamedTuple):
    """When a task, a transfer or a loop runs, among those of its block."""

    phase: int
    """All microbatches go through one before the next begins."""
    start: int
    """The round of the phase in which it works on microbatch 0."""
    position: int
    """Within a round."""
    pace: Pace = Pace()


def mark_turn(op: Operation, turn: Turn) -> None:
    op.attributes[TURN] = DenseArrayBase.from_list(i64, [*turn[:-1], *turn.pace])


def turn_of(op: Operation) -> Turn | None:
    mark = op.attributes.get(TURN)
    if not isinstance(mark, DenseArrayBase):
        return None
    phase, start, position, *pace = map(int, mark.get_values())
    return Turn(phase, start, position, Pace(*pace))


def mark_far_end(call: Operation, placement: Placement) -> None:
    """`call` stands for one end of a transfer, and only the receiving one has a result."""
    call.attributes[_FAR_END] = ShardingAttr.of(placement)


def far_end_of(op: Operation) -> Placement | None:
    mark = op.attributes.get(_FAR_END)
    return mark.placement if isinstance(mark, ShardingAttr) else None


def mark_stage(function: FuncOp, own_arguments: int) -> None:
    """The further arguments only stand for what the stage will receive."""
    function.attributes[_OWN_ARGUMENTS] = IntegerAttr(own_arguments, i64)


def own_arguments_of(function: FuncOp) -> int | None:
    """None unless `function` is a stage."""
    mark = function.attributes.get(_OWN_ARGUMENTS)
    return mark.value.data if isinstance(mark, IntegerAttr) else None


def mark_given_up(function: FuncOp, arguments: Sequence[int]) -> None:
    """Those that the caller donates, also for the sake of a result on another stage."""
    function.attributes[_GIVEN_UP] = DenseArrayBase.from_list(i64, arguments)


def given_up_by(function: FuncOp) -> list[int]:
    mark = function.attributes.get(_GIVEN_UP)
    return [*map(int, mark.get_values())] if isinstance(mark, DenseArrayBase) else []
