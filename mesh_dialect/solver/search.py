"""Solving a problem. Moves propose assignments by their summed cost, and solutions are ranked.

Bounds are kept by Lagrangian relaxation: what a solution uses too much of gets a rising price.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from math import inf

from mesh_dialect.solver import tuning
from mesh_dialect.solver.choice_moves import guessed_rise, is_small, leaner_offers, offers
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import BYTE
from mesh_dialect.solver.folding import Folding, fold
from mesh_dialect.solver.fragments import Fragments
from mesh_dialect.solver.graph import Assignment, Node
from mesh_dialect.solver.graph_cut import Mover, Prices
from mesh_dialect.solver.memory import MemoryPrice
from mesh_dialect.solver.problem import Problem, work_of
from mesh_dialect.solver.solution import Rank, Solution
from mesh_dialect.solver.sweeps import improve, sweep

_ROUNDS = range(tuning.PRICE_ROUNDS)


def solve(problem: Problem) -> Solution:
    """The best solution found within the bounds, or else the one that needs the least memory."""
    rival = _of_fewest_bytes(problem)
    search = _Search(problem, rival)
    limit = problem.memory_limit or search.default_limit()
    best = search.solution(search.best_within(limit), limit)
    if rival is None or rival == best.assignment:
        return best
    return min(best, Solution(problem, rival, limit, best.fragments), key=lambda own: own.rank)


def _of_fewest_bytes(problem: Problem) -> Assignment | None:
    """What we would choose without the machine. Naming one must never make the step slower."""
    is_open = not all(node.fixed for node in problem.graph.nodes)
    if problem.costs.machine is None or problem.costs.options.is_rough or not is_open:
        return None
    return solve(problem.without_machine()).carried_over(problem)


def _beats(new: Rank, old: Rank) -> bool:
    """Ignores gains that only save a few collectives."""
    return new <= old._replace(cost=old.cost - BYTE)


def _default_limit(leanest: int) -> int:
    return max(int(leanest * tuning.MEMORY_SLACK), leanest + tuning.MEMORY_ALLOWANCE)


class _Search:
    """Its moves change assignments of the folded problem, and the whole problem judges them."""

    def __init__(self, whole: Problem, rival: Assignment | None) -> None:
        self.whole = whole
        self.is_open = not all(node.fixed for node in whole.graph.nodes)
        folding = fold(whole) if self.is_open else Folding(whole, {})
        self.problem = folding.problem
        self._unfolded = folding.unfolded
        self._fragments = Fragments(whole.declaration, whole.costs, whole.lister)
        self._solution = lru_cache(maxsize=tuning.SOLUTIONS_KEPT)(self._finish)
        self._figures: dict[tuple[object, ...], tuple[Rank, int]] = {}
        self.cheapest = dict(self.problem.propagated)
        self.prices: list[Prices] = []
        """Those of the latest rounds, rising."""
        if rival and tuning.START == "rival":
            self.cheapest = dict(folding.folded(rival))
        if self.is_open:
            improve(Mover(self.problem, self.cheapest))
        self.candidates = [self.cheapest, self.problem.propagated]
        machine = whole.costs.machine
        if machine and machine.overlap and tuning.OVERLAP and self.is_open:
            hidden = dict(self.cheapest)
            improve(
                Mover(
                    self.problem, hidden, Prices(compute=round(1 / (1 - min(machine.overlap, 0.9))))
                ),
                tuning.OVERLAP,
            )
            self.candidates.append(hidden)

    def solution(self, assignment: Assignment, limit: float) -> Solution:
        return self._solution(tuple(assignment.values()), limit)

    def _finish(self, choices: tuple[Choice, ...], limit: float) -> Solution:
        assignment = dict(zip(self.problem.propagated, choices, strict=True))
        return Solution(self.whole, self._unfolded(assignment), limit, self._fragments)

    def _judged(self, assignment: Assignment, limit: float) -> tuple[Rank, int]:
        """The rank and the summed cost. They are kept for longer than their solution."""
        key = limit, *assignment.values()
        if key not in self._figures:
            solution = self.solution(assignment, limit)
            self._figures[key] = solution.rank, solution.summed_cost
        return self._figures[key]

    def _rank(self, assignment: Assignment, limit: float) -> Rank:
        return self._judged(assignment, limit)[0]

    def _overworks(self, assignment: Assignment) -> bool:
        return work_of(assignment) > self.whole.work_limit

    def _fits(self, assignment: Assignment, limit: float) -> bool:
        if self._overworks(assignment):
            return False
        return limit == inf or not self._rank(assignment, limit).excess_bytes

    def _may_beat(self, new: Assignment, old: Assignment, limit: float) -> bool:
        """Spares finishing a solution whose summed cost leaves it no chance."""
        if new == old:
            return False
        if not self._fits(old, limit):
            return True
        if self._overworks(new):
            return False
        bar = self.problem.summed_cost(old) if limit == inf else self._judged(old, limit)[1]
        if self.whole.costs.machine:
            bar = int(bar * tuning.MOST_HIDDEN)
        return self.problem.summed_cost(new) <= bar - BYTE

    def _better(self, old: Assignment, new: Assignment, limit: float) -> Assignment:
        if not self._may_beat(new, old, limit):
            return old
        return new if _beats(self._rank(new, limit), self._rank(old, limit)) else old

    def _best_of(self, candidates: Iterable[Assignment], limit: float) -> Assignment:
        """Of equals, the first."""
        best, *others = sorted(candidates, key=self.problem.summed_cost)
        for other in others:
            best = self._better(best, other, limit)
        return best

    def _is_free(self, assignment: Assignment, limit: float) -> bool:
        """Whether it keeps to the bounds, as cheaply as the assignment that ignores them."""
        if not self._fits(assignment, limit):
            return False
        own = self.problem.summed_cost(assignment)
        if limit < inf:
            own = self._judged(assignment, limit)[1]
        return own < self.problem.summed_cost(self.cheapest) + BYTE

    def _fits_for_free(self, limit: float) -> bool:
        return self._is_free(self._best_of(self.candidates, limit), limit)

    def default_limit(self) -> float:
        """The leanest solution is looked for only if a lower bound on it would cost something."""
        least = self.whole.least_bytes()
        limit = _default_limit(least)
        solution = self.solution(self.cheapest, limit)
        if solution.excess_bytes or solution.regathers:
            self._raise_prices(self.cheapest, limit, _ROUNDS[:1])
            if not self._fits_for_free(limit):
                enough = least * tuning.LEANEST_TOLERANCE
                self._raise_prices(self.cheapest, enough, _ROUNDS[-tuning.LEANEST_ROUNDS :])
                leanest = min(self._rank(each, enough).excess_bytes for each in self.candidates)
                return _default_limit(int(enough + leanest))
        return limit

    def best_within(self, limit: float) -> Assignment:
        if not self.is_open:
            return self.cheapest
        if self._is_free(self.cheapest, limit):
            self.prices = []
        elif not self._fits_for_free(limit):
            if self._overworks(self.cheapest):  # First, so that it wins a tie.
                self._raise_prices(self.problem.propagated, limit)
            self._raise_prices(self.cheapest, limit)
        best = self._best_of(self.candidates, limit)
        if not self._fits_for_free(limit) and not self._is_free(self.cheapest, limit):
            best = self._polished(best, limit)
        best = self._restarted(best, limit)
        if any(prices.memory for prices in self.prices) and not self._fits_for_free(limit):
            best = self._better(
                self._traded(best, limit), self._traded(self.cheapest, limit), limit
            )
        return best

    def _polished(self, start: Assignment, limit: float, pinned: Node | None = None) -> Assignment:
        """Undoes changes that the prices forced but the bounds do not need."""
        best = dict(start)
        approved = start
        budget = tuning.POLISH_BUDGET

        def is_better() -> bool:
            nonlocal approved, budget
            budget -= len(self.whole.graph.nodes)
            if budget < 0 or self._better(approved, best, limit) is approved:
                return False
            approved = dict(best)
            return True

        mover = Mover(self.problem, best, approves=is_better, pinned=pinned)
        if pinned:
            sweep(mover)
        else:
            improve(mover)
        return best

    def _restarted(self, start: Assignment, limit: float) -> Assignment:
        """Iterated local search: forces an offer on the best so far, and lets the rest adapt."""
        best = start
        count = tuning.RESTART_BUDGET // len(self.whole.graph.nodes)
        for offer in islice(offers(self.problem, start), count):
            if limit < inf and self._rank(best, limit).excess_bytes:
                ladders = [[Prices()], self.prices[-1:]]
            elif guessed_rise(best, offer) <= self.problem.summed_cost(best) * tuning.HOPELESS_RISE:
                ladders = [[Prices(), *self.prices[::-2][::-1]]]
            else:
                continue
            for ladder in ladders:
                best = self._adapted(best, offer, ladder, limit)
        return best if best is start else self._polished(best, limit)

    def _adapted(
        self, best: Assignment, offer: Assignment, ladder: list[Prices], limit: float
    ) -> Assignment:
        """The best of `best` and what sweeps at rising prices make of `offer`."""
        adapted = best | offer
        for prices in ladder:
            adapted = dict(adapted)
            sweep(Mover(self.problem, adapted, prices, pinned=next(iter(offer))))
            best = self._better(best, adapted, limit)
            cost = self.problem.summed_cost
            if self._fits(best, limit) and cost(adapted) > self._judged(best, limit)[1] - BYTE:
                break  # Higher prices would only add to its cost.
        return best

    def _traded(self, best: Assignment, limit: float) -> Assignment:
        """Frees memory at the peak, to fit or to spend it elsewhere. No one price may find that."""
        budget = tuning.TRADE_BUDGET // len(self.whole.graph.nodes)
        start = None
        while budget and best is not start:
            start = best
            peak = int(self.solution(best, limit).bytes_by_step().argmax())
            for offer in leaner_offers(self.problem, start, peak)[:budget]:
                budget -= 1
                traded = self._polished(start | offer, limit, pinned=next(iter(offer)))
                best = self._better(start, traded, limit)
                if best is not start:
                    break
        return best

    def _raise_prices(self, start: Assignment, limit: float, rounds: range = _ROUNDS) -> None:
        """Improves `start` at rising prices until it keeps to the bounds. Each is a candidate."""
        if not self.is_open:
            return
        current = dict(start)
        last = self.cheapest
        self.prices = []
        first_peak = self.solution(last, limit).peak_bytes
        # In round 0, all of the work or the memory costs a small part of what the solution does.
        spending = max(self.problem.summed_cost(last), BYTE * first_peak // tuning.LEAST_SPENDING)
        spending = spending * tuning.PRICE_STEP**rounds.start // tuning.PRICE_STEP**2
        by_step = [0] * (self.whole.graph.steps + 2)
        work_price = 0
        for _ in rounds:
            solution = self.solution(last, limit)
            overworks = self._overworks(last)
            lacks_memory = solution.excess_bytes or (solution.regathers and not any(by_step))
            if not overworks and not lacks_memory:
                break
            if overworks:
                work_price = spending // work_of(self.cheapest) + 1
            if solution.excess_bytes or solution.regathers:
                rises = _rises(solution, spending / first_peak)
                by_step = [old + int(rise) for old, rise in zip(by_step, rises, strict=True)]
            self.prices.append(Prices(work_price, MemoryPrice(by_step)))
            sweeps = 2 if is_small(self.problem) else 1
            improve(Mover(self.problem, current, self.prices[-1]), sweeps)
            spending *= tuning.PRICE_STEP**2 if current == last else tuning.PRICE_STEP
            last = dict(current)
            if last not in self.candidates:
                self.candidates.append(last)


def _rises(solution: Solution, total: float) -> list[float]:
    """The steps near the peak share a rise in the price of a byte."""
    held = solution.bytes_by_step()
    peak = held.max()
    near_limit = min(solution.memory_limit, peak) * tuning.PRICED_SHARE_OF_LIMIT
    excess = (held - max(near_limit, peak * tuning.PRICED_SHARE_OF_PEAK)).clip(0)
    return (excess * (total / max(excess.sum(), 1))).tolist()
