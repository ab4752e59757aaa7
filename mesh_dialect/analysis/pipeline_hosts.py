"""Which task runs each reshard that stands between the calls of a block.

A reshard joins the task that first reads it, or else the one that made its operand. A reduction
joins the latter in any case, which frees the partial sums.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_Op = TypeVar("_Op", bound=Hashable)


@dataclass(frozen=True)
class Reshard(Generic[_Op]):
    source: _Op | None
    """The op of the block that makes its operand."""
    users: Sequence[_Op]
    """The ops of the block that read its result, themselves or in their bodies."""
    reduces: bool
    stage: int = 0


@dataclass
class Guests(Generic[_Op]):
    """The reshards that a task runs first and last."""

    before: list[_Op] = field(default_factory=list)
    after: list[_Op] = field(default_factory=list)


def guests_by_host(
    ops: Sequence[_Op], calls: Container[_Op], reshards: Mapping[_Op, Reshard[_Op]]
) -> dict[_Op, Guests[_Op]]:
    """A host is a call, or else a reshard in whose place a new task is to run its guests."""
    order: dict[_Op | None, int] = {op: number for number, op in enumerate(ops)}
    readers: dict[_Op, _Op] = {}
    for op in reversed(list(reshards)):
        reached = (readers.get(user, user) for user in reshards[op].users)
        first = min(reached, key=order.__getitem__, default=None)
        if first is not None and first in calls:
            readers[op] = first
    guests: dict[_Op, Guests[_Op]] = defaultdict(Guests[_Op])
    makers: dict[_Op | None, _Op] = {op: op for op in ops if op in calls}
    for op, reshard in reshards.items():
        maker = makers.get(reshard.source)
        if op in readers and (maker is None or not reshard.reduces):
            guests[readers[op]].before.append(op)
            continue
        neighbour = makers.get(ops[order[op] - 1]) if order[op] else None
        if maker is None and neighbour is not None and neighbour in reshards:
            is_beside = reshards[neighbour].stage == reshard.stage
            is_ready = order.get(reshard.source, -1) < order[neighbour]
            maker = neighbour if is_beside and is_ready else None
        makers[op] = op if maker is None else maker
        guests[makers[op]].after.append(op)
    return dict(guests)
