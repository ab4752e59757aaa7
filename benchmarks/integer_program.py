"""The solver's problem as an integer program, which HiGHS solves to the optimum.

The program is exact for the summed cost. Its memory is what the solver's moves count on, and leaves
out how long a copy needs its source. So an optimum counts only if its `Solution` confirms it.
"""

from collections import defaultdict
from itertools import pairwise
from math import inf

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from mesh_dialect.solver.costs import BYTE
from mesh_dialect.solver.graph import Assignment, Node, Value
from mesh_dialect.solver.holdings import copy_footprint
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.solution import Solution

Sum = list[tuple[int, float]]
"""Variables, each with its coefficient."""
_TOLERANCE = 1e-3


def _times(factor: float, terms: Sum) -> Sum:
    return [(variable, factor * coefficient) for variable, coefficient in terms]


class _Program:
    def __init__(self, problem: Problem, memory_limit: float) -> None:
        self.problem, self.limit = problem, memory_limit
        self.costs: list[float] = []
        self.rows: list[tuple[Sum, float, float]] = []
        self.drops: list[int] = []
        self.held: dict[int, Sum] = defaultdict(list)
        """The bytes at each step."""
        self.picks = {
            node: {c: self.variable(c.cost * node.trips + node.compute(c)) for c in choices}
            for node in problem.graph.nodes
            if (choices := list(problem.choices(node)))
        }
        self.integers = len(self.costs)
        for picks in self.picks.values():
            self.rows.append(([(x, 1) for x in picks.values()], 1, 1))
        if problem.work_limit < inf:
            work = [(x, n.work(c)) for n, picks in self.picks.items() for c, x in picks.items()]
            self.rows.append((_times(1 / problem.work_limit, work), -inf, 1))
        for value in problem.graph.values:
            self.add_value(value)
        self.rows += [(_times(1 / self.limit, held), -inf, 1) for held in self.held.values()]

    def variable(self, cost: float = 0) -> int:
        self.costs.append(cost / BYTE)
        return len(self.costs) - 1

    def at_least(self, variable: int, terms: Sum, constant: float = 0) -> None:
        self.rows.append(([(variable, 1), *_times(-1, terms)], constant, inf))

    def shardings(self, node: Node, port: int) -> dict[int, Sum]:
        """For each sharding, what is 1 if the port has it."""
        found: dict[int, Sum] = defaultdict(list)
        for choice, variable in self.picks[node].items():
            found[choice.ids[port]].append((variable, 1))
        return found

    def add_value(self, value: Value) -> None:
        assert value.producer is not None
        sources = self.shardings(value.producer, value.port)
        ports = dict.fromkeys((reader.node, reader.port) for reader in value.readers)
        wanted = {port: self.shardings(*port) for port in ports}
        if len(wanted) == 1:
            self.add_reshard(value, sources, *wanted.values())
        elif wanted:
            self.add_tree(value, sources, list(wanted.values()))
        if self.limit < inf:
            self.add_memory(value, sources, [wanted[r.node, r.port] for r in value.readers])

    def add_reshard(self, value: Value, sources: dict[int, Sum], targets: dict[int, Sum]) -> None:
        cost, trips = value.tensor.cost, value.place.trips
        pairs = {(a, b): self.variable(cost(a, b) * trips) for a in sources for b in targets}
        for (a, b), pair in pairs.items() if self.limit < inf else ():
            if a != b:
                _, scratch = copy_footprint(value, a, b, value.readers).holdings
                self.hold([(pair, 1)], *scratch)
                # Elsewhere, a source is held only while it waits for its first reader.
                is_brief = value.is_fused or value.tensor.costs.shardings[a].partial
                if is_brief and not value.is_alias and scratch.first > value.kept_until:
                    first = value.born + (not value.is_fused)
                    self.hold([(pair, 1)], value.tensor.tile_bytes(a), first, scratch.first)
        for a, chosen in sources.items():
            self.rows.append(([(pairs[a, b], -1) for b in targets] + chosen, 0, 0))
        for b, chosen in targets.items():
            self.rows.append(([(pairs[a, b], -1) for a in sources] + chosen, 0, 0))

    def add_tree(self, value: Value, sources: dict[int, Sum], wanted: list[dict[int, Sum]]) -> None:
        """A unit flows to each reader, over reshards that are paid for once."""
        cost, trips = value.tensor.cost, value.place.trips
        targets = list(dict.fromkeys(b for own in wanted for b in own))
        places = list(dict.fromkeys((*sources, *targets)))
        made = {
            (a, b): self.variable(cost(a, b) * trips) for a in places for b in targets if a != b
        }
        for b in targets:  # Only a copy that somebody reads is made.
            readers = [term for own in wanted for term in own.get(b, ())]
            making = [(made[a, b], -1) for a in places if a != b]
            self.rows.append((making + readers, 0, inf))
        for own in wanted:
            balance = {a: sources.get(a, []) + _times(-1, own.get(a, [])) for a in places}
            for (a, b), reshard in made.items():
                self.at_least(reshard, [(flow := self.variable(), 1)])
                balance[a].append((flow, -1))
                balance[b].append((flow, 1))
            self.rows += [(terms, 0, 0) for terms in balance.values()]

    def hold(self, terms: Sum, size: int, first: int, last: int) -> None:
        for step in range(first, last + 1):
            self.held[step] += _times(size, terms)

    def any_of(self, conditions: list[Sum]) -> Sum:
        if len(conditions) < 2:
            return conditions[0] if conditions else []
        variable = self.variable()
        for condition in conditions:
            self.at_least(variable, condition)
        return [(variable, 1)]

    def add_memory(
        self, value: Value, sources: dict[int, Sum], wanted: list[dict[int, Sum]]
    ) -> None:
        """Between two events, a sharding is held if it is needed both before and after."""
        tensor, has_buffer = value.tensor, not (value.is_alias or value.is_fused)
        shardings, uses = tensor.costs.shardings, list(zip(value.readers, wanted, strict=True))
        events = [
            n
            for reader, _ in uses
            for n in (reader.held.first, reader.held.first + 1, reader.held.last + 1)
        ]
        steps = sorted({value.born, value.born + 1, max(value.born, value.kept_until) + 1, *events})
        for reader in value.rearranged_by:
            for b, wants in self.shardings(reader.node, reader.port).items():
                self.hold(wants, tensor.tile_bytes(b), reader.time, reader.time)
        is_partial = [t for a, terms in sources.items() if shardings[a].partial for t in terms]
        for b in dict.fromkeys((*sources, *(b for own in wanted for b in own))):
            is_source, readers = sources.get(b, []), [(r.held, w[b]) for r, w in uses if b in w]
            exempt = [] if has_buffer else _times(-1, is_source)
            for first, stop in pairwise(steps):
                live = self.variable()
                self.hold([(live, 1)], tensor.tile_bytes(b), first, stop - 1)
                later = self.any_of([w for held, w in readers if held.last >= first])
                for held, wants in readers:
                    if held.first <= first <= held.last:
                        self.at_least(live, wants + exempt)
                if earlier := later and self.any_of([w for h, w in readers if h.last < first]):
                    drop = self.drop(value, sources, b)
                    self.at_least(live, earlier + later + exempt + _times(-1, drop), -1)
                if first < value.born:
                    continue
                if first > value.born:
                    self.at_least(live, later + is_partial + exempt, -1)
                if has_buffer:
                    self.at_least(live, later + is_source, -1)
                    waits = uses and not shardings[b].partial and first <= events[0]
                    if first <= max(value.born, value.kept_until) or (
                        waits and stop <= events[0] + 1
                    ):
                        self.at_least(live, is_source)

    def drop(self, value: Value, sources: dict[int, Sum], target: int) -> Sum:
        """What is 1 if the copy is gathered again, from whichever source."""
        tensor, options = value.tensor, []
        for source, is_source in sources.items():
            is_gather = tensor.tile_bytes(source) < tensor.tile_bytes(target)
            if is_gather and not tensor.costs.shardings[source].partial:
                self.drops.append(
                    drop := self.variable(tensor.cost(source, target) * value.place.trips)
                )
                self.rows.append(([(drop, -1), *is_source], 0, inf))
                options.append((drop, 1))
        return options

    def solve(self, most_nodes: int) -> tuple[Assignment, float] | None:
        entries = [(i, *term) for i, (terms, _, _) in enumerate(self.rows) for term in terms]
        rows, columns, coefficients = zip(*entries, strict=True)
        matrix = coo_array((coefficients, (rows, columns)), (len(self.rows), len(self.costs)))
        _, lows, highs = zip(*self.rows, strict=True)
        is_integer = np.arange(len(self.costs)) < self.integers
        is_integer[self.drops] = True
        result = milp(
            self.costs,
            constraints=LinearConstraint(matrix.tocsr(), lows, highs),
            integrality=is_integer,
            bounds=Bounds(0, 1),
            options={"node_limit": most_nodes, "mip_rel_gap": _TOLERANCE / 2, "time_limit": 30},
        )
        if result.status != 0:
            return None
        picks = self.picks.items()
        assignment = {
            node: max(own, key=lambda choice: result.x[own[choice]]) for node, own in picks
        }
        return assignment, result.fun * BYTE


def optimum(problem: Problem, memory_limit: float = inf, most_nodes: int = 200) -> Solution | None:
    """Of the least summed cost. None if there is none, or HiGHS did not get to prove it."""
    solved = _Program(problem, memory_limit).solve(most_nodes)
    if solved is None:
        return None
    assignment, bound = solved
    solution = Solution(problem, assignment, memory_limit)
    fits = not solution.rank.excess_bytes and not solution.rank.overworks
    return solution if fits and solution.summed_cost <= bound * (1 + _TOLERANCE) + BYTE else None
