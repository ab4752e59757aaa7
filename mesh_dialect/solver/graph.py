"""The solver's graph: ops that each take one choice, and the tensors between them.

Nothing here changes once a problem is built. A solution is an `Assignment`, kept beside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.control import Use
from mesh_dialect.dialects.shortcuts import all_ops, clone
from mesh_dialect.solver.choices import Choice, Signature
from mesh_dialect.solver.costs import Route, ShardingId, Tensor
from mesh_dialect.solver.instances import Instance


class NodeRole(Enum):
    COMPUTE = auto()
    FALLBACK = auto()
    """An op without a rule."""
    ANNOTATION = auto()
    ARGUMENT = auto()
    RESULT = auto()
    LINK = auto()
    """A value that passes into or out of a region or a callee."""


@dataclass(eq=False, repr=False, slots=True)
class Stretch:
    """A stretch of time. Each op is one step, and the reshards ahead of it are another."""

    first: int
    last: int


class Place(NamedTuple):
    """What lies around an op."""

    trips: int = 1
    branches: int = 0
    loops: tuple[Stretch, ...] = ()
    """Outermost first."""


@dataclass(eq=False, repr=False, slots=True)
class Node:
    role: NodeRole
    op: Operation
    signature: Signature
    trips: int
    time: int
    ports: list[Value | None]
    """The operands, then the results. None stands for a scalar."""
    links: list[tuple[int, Value]] = field(default_factory=list)
    """The ports at which sharding can cost something, each with its value."""
    fixed: Choice | None = None
    """The one choice that annotations leave."""
    constraints: tuple[Callable[[Choice], bool], ...] = ()
    work_port: int | None = None
    """Where a tile has an element for each operation of an op that is no matmul or convolution."""
    kernel_cost: Callable[[Choice], int] | None = None
    """The time of one run, if there is a machine."""
    absorbed: Sequence[Operation] = ()
    """The other ops of the chain that `op` ends."""
    _verdicts: dict[Choice, bool] = field(default_factory=dict)

    def constrain(self, constraint: Callable[[Choice], bool]) -> None:
        self.constraints += (constraint,)
        self._verdicts.clear()

    def allows(self, choice: Choice | None) -> bool:
        if choice is None or self.fixed is not None:
            return choice is not None and choice is self.fixed
        if not self.constraints:
            return True
        if (verdict := self._verdicts.get(choice)) is None:
            verdict = self._verdicts[choice] = all(holds(choice) for holds in self.constraints)
        return verdict

    def work(self, choice: Choice) -> int:
        return 0 if self.work_port is None else choice.elements[self.work_port] * self.trips

    def compute(self, choice: Choice) -> int:
        return self.kernel_cost(choice) * self.trips if self.kernel_cost else 0

    def results(self) -> Iterator[Value]:
        return filter(None, self.ports[self.signature.operands :])


Assignment = dict[Node, Choice]


@dataclass(eq=False, repr=False, slots=True)
class Reader:
    node: Node
    port: int
    place: Place
    time: int
    held: Stretch
    """For how long it needs a copy that is made ahead of the loops around it."""


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor. One without a producer is a constant: cheap to compute anew in any sharding."""

    ssa: SSAValue
    tensor: Tensor
    producer: Node | None
    port: int
    place: Place
    born: int
    splat: Any = None
    depth: int = 0
    """Of a constant: how many ops it takes to compute."""
    is_alias: bool = False
    """It is the buffer that its producer reads, and that someone else holds meanwhile."""
    is_fused: bool = False
    """Its users compute it as they go, so it takes no memory unless it is resharded."""
    kept_until: int = 0
    """For an argument that the caller keeps: the last step."""
    rearranged_by: tuple[Reader, ...] = ()
    """The readers that first copy it into the order which their library routine needs."""
    in_flight: int = 0
    """How many more of it a stage keeps, for other microbatches."""
    count: int = 1
    """How many like values it stands for."""
    readers: list[Reader] = field(default_factory=list)
    ends: list[tuple[Node, int]] = field(default_factory=list)
    """The producer and every user, also those that only take its shape."""
    footprints: dict[object, Any] = field(default_factory=dict)
    """What `MemoryPrice.of_holding` has found, at any price."""

    def source(self, assignment: Assignment) -> ShardingId:
        assert self.producer is not None
        return assignment[self.producer].ids[self.port]

    def route(self, assignment: Assignment) -> tuple[int, Route]:
        targets = frozenset([assignment[r.node].ids[r.port] for r in self.readers])
        return self.tensor.route(self.source(assignment), targets)

    def cost(self, assignment: Assignment) -> int:
        """Of making each copy once."""
        source = assignment[self.producer].ids[self.port]  # pyright: ignore[reportArgumentType]
        for reader in self.readers:
            if assignment[reader.node].ids[reader.port] != source:
                return self.count * self.place.trips * self.route(assignment)[0]
        return 0

    def guess(self, assignment: Assignment) -> int:
        """An optimistic `cost` that asks the planner nothing."""
        targets = frozenset([assignment[r.node].ids[r.port] for r in self.readers])
        once = self.tensor.guess_route(self.source(assignment), targets)
        return self.count * self.place.trips * once

    @property
    def last_use(self) -> int:
        return max(self.born, self.kept_until, *(reader.held.last for reader in self.readers))

    def is_in_branch(self, reader: Reader) -> bool:
        """Whether that use may not be reached."""
        return reader.place.branches > self.place.branches


@dataclass(repr=False)
class Frame:
    """One call of a function: what each of its ops and values is in the graph."""

    function: FuncOp
    start: int = 0
    values: dict[SSAValue, Value] = field(default_factory=dict)
    instances: dict[Operation, Instance] = field(default_factory=dict)
    nodes: dict[Operation, Node] = field(default_factory=dict)
    uses: dict[Use, tuple[Node, int]] = field(default_factory=dict)
    """For the operands of control flow, calls and returns: the port that they feed."""
    callees: dict[Operation, Frame] = field(default_factory=dict)
    absorbed: set[Operation] = field(default_factory=set)
    """The ops of chains, but for the last of each."""
    times: dict[Operation, int] = field(default_factory=dict)
    """The steps of control flow, calls and terminators."""
    original: Frame | None = None
    """If this one is of a copy of the function."""
    clones: dict[Operation, Operation] = field(default_factory=dict)
    """Then its op for each of the original's."""

    def cloned(self) -> Frame:
        """The same for a new copy of the function."""
        values: dict[SSAValue, SSAValue] = {}
        function = clone(self.function, values)
        ops = dict(zip(all_ops(self.function), all_ops(function), strict=True))
        return replace(
            self,
            function=function,
            values={values[ssa]: value for ssa, value in self.values.items()},
            instances={ops[op]: instance for op, instance in self.instances.items()},
            nodes={ops[op]: node for op, node in self.nodes.items()},
            uses={(ops[op], index): port for (op, index), port in self.uses.items()},
            callees={ops[call]: frame for call, frame in self.callees.items()},
            original=self,
            clones=ops,
        )


@dataclass(repr=False)
class Graph:
    root: Frame
    nodes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    """Those that have a producer."""
    steps: int = 0
    """The length of the program's time."""
    is_stage: bool = False
    """Then its calls are tasks, which run apart."""
    received: set[Value] = field(default_factory=set)
    """A stage's arguments that take no memory, since they only stand for what it will receive."""
