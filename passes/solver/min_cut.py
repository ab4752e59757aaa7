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
        """Pushes surplus toward the nearest deficits, in waves, until none can reach one."""
        surplus, arcs, head, room = self.surplus, self.arcs, self.head, self.room
        while True:
            order = [node for node, amount in enumerate(surplus) if amount < 0]
            distance = dict.fromkeys(order, 0)
            for node in order:
                for arc in arcs[node]:
                    if room[arc ^ 1] and head[arc] not in distance:
                        distance[head[arc]] = distance[node] + 1
                        order.append(head[arc])
            if not any(surplus[node] > 0 for node in order):
                break
            for node in reversed(order):
                nearer = distance[node] - 1
                for arc in arcs[node] if surplus[node] > 0 else ():
                    if room[arc] and distance.get(head[arc]) == nearer:
                        amount = min(surplus[node], room[arc])
                        surplus[node] -= amount
                        surplus[head[arc]] += amount
                        room[arc] -= amount
                        room[arc ^ 1] += amount
        reached = [node for node, amount in enumerate(surplus) if amount > 0]
        seen = set(reached)
        for node in reached:
            for arc in arcs[node]:
                if room[arc] and head[arc] not in seen:
                    seen.add(head[arc])
                    reached.append(head[arc])
        return reached
