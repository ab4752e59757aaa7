"""Minimizing a sum of costs on single and on pairs of yes-or-no variables, as a minimum cut."""


class BinaryProblem:
    """All costs count from the solution in which every variable is 0."""

    def __init__(self, variables: int) -> None:
        self.unary = [0] * variables
        self._pairs: dict[tuple[int, int], list[int]] = {}

    def add_variable(self) -> int:
        self.unary.append(0)
        return len(self.unary) - 1

    def add_pair(self, p: int, q: int, neither: int, only_p: int, only_q: int, both: int) -> None:
        if p == q:
            self.unary[p] += both - neither
            return
        if p > q:
            p, q, only_p, only_q = q, p, only_q, only_p
        table = self._pairs.setdefault((p, q), [0, 0, 0])
        table[0] += only_p - neither
        table[1] += only_q - neither
        table[2] += both - neither

    def solve(self) -> list[int]:
        """The fewest variables whose being 1 gives the least cost.

        A pair that is better off disagreeing than a cut can express is overcharged for that.
        """
        network = _Network(self.unary)
        for (p, q), (only_p, only_q, both) in self._pairs.items():
            share = min(max(both // 2, both - only_q), only_p)
            network.surplus[p] -= share
            network.surplus[q] -= both - share
            network.connect(p, q, only_p - share, max(only_q - both + share, 0))
        return network.source_side()


class _Network:
    """A node with a surplus hangs on the source, and one with a deficit on the sink."""

    def __init__(self, costs: list[int]) -> None:
        self.surplus = [-cost for cost in costs]
        self.arcs: list[list[int]] = [[] for _ in costs]
        self.head: list[int] = []
        self.room: list[int] = []
        """Arc a runs against arc a ^ 1."""

    def connect(self, p: int, q: int, forward: int, backward: int) -> None:
        if forward or backward:
            self.arcs[p].append(len(self.head))
            self.arcs[q].append(len(self.head) + 1)
            self.head += (q, p)
            self.room += (forward, backward)

    def source_side(self) -> list[int]:
        """Moves surplus to deficits until none can reach one, and returns what it still reaches.

        Each kind of wave is quick where the other would take a round for every node of a chain.
        """
        while True:
            reached, arrivals = self._reach()
            if all(self.surplus[node] >= 0 for node in reached):
                return reached
            self._share_out(reached, arrivals)
            self._gather_in()

    def _reach(self) -> tuple[list[int], dict[int, int]]:
        """The nodes that surplus can flow to, nearest first, and the arc by which it arrives."""
        reached = [node for node, amount in enumerate(self.surplus) if amount > 0]
        arrivals = dict.fromkeys(reached, -1)
        head, room = self.head, self.room
        for node in reached:
            for arc in self.arcs[node]:
                if room[arc] and head[arc] not in arrivals:
                    arrivals[head[arc]] = arc
                    reached.append(head[arc])
        return reached, arrivals

    def _push(self, arc: int, amount: int) -> None:
        self.surplus[self.head[arc ^ 1]] -= amount
        self.surplus[self.head[arc]] += amount
        self.room[arc] -= amount
        self.room[arc ^ 1] += amount

    def _share_out(self, reached: list[int], arrivals: dict[int, int]) -> None:
        """One large surplus serves the many small deficits below it."""
        surplus, head = self.surplus, self.head
        wanted = {node: max(-surplus[node], 0) for node in reached}
        for node in reversed(reached):
            if (arc := arrivals[node]) >= 0 and wanted[node]:
                wanted[node] = min(wanted[node], self.room[arc])
                wanted[head[arc ^ 1]] += wanted[node]
        for node in reached:
            if (arc := arrivals[node]) >= 0 and wanted[node] and surplus[head[arc ^ 1]] > 0:
                self._push(arc, min(wanted[node], surplus[head[arc ^ 1]]))

    def _gather_in(self) -> None:
        """Many small surpluses flow together toward the nearest deficit."""
        surplus, arcs, head, room = self.surplus, self.arcs, self.head, self.room
        order = [node for node, amount in enumerate(surplus) if amount < 0]
        distance = dict.fromkeys(order, 0)
        for node in order:
            for arc in arcs[node]:
                if room[arc ^ 1] and head[arc] not in distance:
                    distance[head[arc]] = distance[node] + 1
                    order.append(head[arc])
        for node in reversed(order):
            for arc in arcs[node] if surplus[node] > 0 else ():
                if room[arc] and distance.get(head[arc]) == distance[node] - 1:
                    self._push(arc, min(surplus[node], room[arc]))
