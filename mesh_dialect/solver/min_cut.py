"""Minimizing a sum of costs on single and on pairs of yes-or-no variables, as a minimum cut."""

from collections.abc import Iterable

_FORBIDDEN = 1 << 400
_FROM_SOURCE = -1


class BinaryProblem:
    """All costs count from the solution in which every variable is 0.

    A variable is a node of a flow network. One with a surplus, which gains by being 1, hangs on the
    source, and one with a deficit on the sink.
    """

    def __init__(self, variables: int) -> None:
        self.surplus = [0] * variables
        self.arcs: list[list[int]] = [[] for _ in range(variables)]
        self.head: list[int] = []
        self.room: list[int] = []
        """Arc a runs against arc a ^ 1."""

    def add_variable(self) -> int:
        self.surplus.append(0)
        self.arcs.append([])
        return len(self.arcs) - 1

    def add_cost(self, p: int, cost: int) -> None:
        self.surplus[p] -= cost

    def add_pair(self, p: int, q: int, only_p: int, only_q: int, both: int) -> None:
        """A pair that is better off disagreeing than a cut can express is overcharged for that."""
        if p == q:
            self.surplus[p] -= both
            return
        if p > q:
            p, q, only_p, only_q = q, p, only_q, only_p
        share = both // 2
        if share < both - only_q:
            share = both - only_q
        if share > only_p:
            share = only_p
        self.surplus[p] -= share
        self.surplus[q] -= both - share
        forward = only_p - share
        backward = only_q - both + share
        if forward or backward > 0:
            self._connect(p, q, forward, backward if backward > 0 else 0)

    def forbid(self, p: int, q: int) -> None:
        """That p is 1 while q is 0."""
        self._connect(p, q, _FORBIDDEN, 0)

    def _connect(self, p: int, q: int, forward: int, backward: int) -> None:
        arc = len(self.head)
        self.arcs[p].append(arc)
        self.arcs[q].append(arc + 1)
        self.head += (q, p)
        self.room += (forward, backward)

    def solve(self) -> list[int]:
        """The fewest variables whose being 1 gives the least cost.

        They are those that surplus still reaches, once none can flow to a deficit. This is a
        pseudoflow method with two phases: `_share_out` is quick where one surplus serves many
        deficits, and `_gather_in` where many surpluses serve one.
        """
        reached = range(len(self.surplus))
        while True:
            reached, arrivals = self._reach(reached)
            deficits = [node for node in reached if self.surplus[node] < 0]
            if not deficits:
                return reached
            self._share_out(reached, arrivals)
            self._gather_in(deficits, arrivals)

    def saving(self) -> int:
        """Of the solution, once it is found: the surplus that no deficit has taken."""
        return sum([own for own in self.surplus if own > 0])

    def _reach(self, among: Iterable[int]) -> tuple[list[int], list[int | None]]:
        """The nodes that surplus can flow to, nearest first, and the arc by which it arrives."""
        surplus = self.surplus
        arcs = self.arcs
        head = self.head
        room = self.room
        reached = [node for node in among if surplus[node] > 0]
        arrivals: list[int | None] = [None] * len(surplus)
        for node in reached:
            arrivals[node] = _FROM_SOURCE
        for node in reached:
            for arc in arcs[node]:
                if room[arc] and arrivals[head[arc]] is None:
                    arrivals[head[arc]] = arc
                    reached.append(head[arc])
        return reached, arrivals

    def _push(self, arc: int, amount: int) -> None:
        self.surplus[self.head[arc ^ 1]] -= amount
        self.surplus[self.head[arc]] += amount
        self.room[arc] -= amount
        self.room[arc ^ 1] += amount

    def _share_out(self, reached: list[int], arrivals: list[int | None]) -> None:
        """One large surplus serves the many small deficits below it."""
        surplus = self.surplus
        head = self.head
        room = self.room
        wanted_below = [0] * len(surplus)
        requests = []
        for node in reversed(reached):
            arc = arrivals[node]
            if arc is None or arc == _FROM_SOURCE:
                break
            wanted = wanted_below[node] - surplus[node]
            if wanted:
                if wanted > room[arc]:
                    wanted = room[arc]
                wanted_below[head[arc ^ 1]] += wanted
                requests.append((arc, wanted))
        for arc, wanted in reversed(requests):
            offered = surplus[head[arc ^ 1]]
            if offered > 0:
                self._push(arc, wanted if wanted < offered else offered)

    def _gather_in(self, deficits: list[int], arrivals: list[int | None]) -> None:
        """Many small surpluses flow together toward the nearest deficit."""
        surplus = self.surplus
        arcs = self.arcs
        head = self.head
        room = self.room
        order = [node for node in deficits if surplus[node] < 0]
        distance = [0] * len(surplus)
        for node in order:
            distance[node] = 1
        for node in order:
            farther = distance[node] + 1
            for arc in arcs[node]:
                other = head[arc]
                if not distance[other] and room[arc ^ 1] and arrivals[other] is not None:
                    distance[other] = farther
                    order.append(other)
        for node in reversed(order):
            nearer = distance[node] - 1
            for arc in arcs[node] if nearer and surplus[node] > 0 else ():
                if room[arc] and distance[head[arc]] == nearer and surplus[node]:
                    self._push(arc, min(surplus[node], room[arc]))
