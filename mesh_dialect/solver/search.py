"""Solving a problem by Lagrangian relaxation: what a plan uses too much of gets a rising price."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import inf

from mesh_dialect.ir.attributes import Placement
from mesh_dialect.solver import tuning
from mesh_dialect.solver.choice_moves import guessed_rise, is_small, leaner_offers, offers
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import BYTE
from mesh_dialect.solver.folding import Folding, fold
from mesh_dialect.solver.graph import Assignment, Node
from mesh_dialect.solver.graph_cut import Mover, Prices
from mesh_dialect.solver.memory import Footprint, MemoryPrice
from mesh_dialect.solver.problem import Estimate, Problem, work_of
from mesh_dialect.solver.sweeps import improve, sweep


@dataclass(frozen=True, eq=False)
class Solution:
    problem: Problem
    assignment: Assignment
    memory_limit: int | None
    """Given if the plan must gather copies again to keep to it."""
    peak_bytes: int | None
    """An estimate, if memory matters to the problem."""

    def placement(self, node: Node, port: int) -> Placement:
        return Placement(self.problem.meshes[0], self.assignment[node].shardings[port])


def solve(problem: Problem) -> Solution:
    """The cheapest plan found within the bounds, or else the one that needs the least memory."""
    search = _Search(problem)
    limit = problem.memory_limit or search.default_limit()
    best = search.best_within(limit)
    if limit == inf:
        return Solution(problem, search.unfolded(best), None, None)
    peak, drops = search.footprint(best).peak_within(limit)
    binds = drops or peak > limit
    return Solution(problem, search.unfolded(best), int(limit) if binds else None, peak)


_ROUNDS = range(tuning.PRICE_ROUNDS)
_Rank = tuple[float, bool, int]
"""The bytes by which a plan misses the limit, whether it works too much, and its cost."""


def _beats(new: _Rank, old: _Rank) -> bool:
    """By more than a few collectives, which are not worth what a bound has left to spare."""
    return new <= (old[0], old[1], old[2] - BYTE)


def _default_limit(leanest: int) -> int:
    return max(int(leanest * tuning.MEMORY_SLACK), leanest + tuning.MEMORY_ALLOWANCE)


class _Search:
    """Its moves change plans of the folded problem, and the whole problem judges them."""

    def __init__(self, whole: Problem) -> None:
        self.whole, self.is_open = whole, not all(node.fixed for node in whole.graph.nodes)
        folding = fold(whole) if self.is_open else Folding(whole, {})
        self.problem, self.unfolded = folding.problem, folding.unfolded
        self.cheapest = dict(self.problem.propagated)
        self.prices: list[Prices] = []
        """Those of the latest rounds, rising."""
        if self.is_open:
            improve(Mover(self.problem, self.cheapest))
        self._footprint = lru_cache(maxsize=6)(self._measure)
        self._latest: Footprint | None = None
        self._estimates: dict[tuple[object, ...], Estimate] = {}
        self.plans = [self.cheapest, self.problem.propagated]

    def footprint(self, plan: Assignment) -> Footprint:
        return self._footprint(tuple(plan.values()))

    def _measure(self, choices: tuple[Choice, ...]) -> Footprint:
        plan = dict(zip(self.problem.propagated, choices, strict=True))
        self._latest = Footprint(self.whole.graph, self.unfolded(plan), self._latest)
        return self._latest

    def _evaluate(self, plan: Assignment, limit: float = inf) -> Estimate:
        if (key := (limit, *plan.values())) not in self._estimates:
            self._estimates[key] = self.problem.evaluate(plan, limit, self.footprint(plan))
        return self._estimates[key]

    def _overworks(self, plan: Assignment) -> bool:
        return work_of(plan) > self.whole.work_limit

    def default_limit(self) -> float:
        """The leanest plan is looked for only if a lower bound on it would cost something."""
        least = self.whole.least_bytes()
        if self.footprint(self.cheapest).peak > (limit := _default_limit(least)):
            self._collect_plans(self.cheapest, limit, _ROUNDS[:1])
            if not self._fits_for_free(limit):
                enough = least * tuning.LEANEST_TOLERANCE
                self._collect_plans(self.cheapest, enough, _ROUNDS[-tuning.LEANEST_ROUNDS :])
                leanest = min(self.footprint(plan).peak_within(0)[0] for plan in self.plans)
                return _default_limit(leanest)
        return limit

    def _best_so_far(self, limit: float) -> Assignment:
        return min(self.plans, key=lambda plan: self._rank(plan, limit))

    def _fits_for_free(self, limit: float) -> bool:
        """Whether a plan so far keeps to the bounds, as cheaply as the one that ignores them."""
        ideal = 0, False, self._evaluate(self.cheapest).cost
        return not _beats(ideal, self._rank(self._best_so_far(limit), limit))

    def best_within(self, limit: float) -> Assignment:
        if not self.is_open:
            return self.cheapest
        best, overworks = self.cheapest, self._overworks(self.cheapest)
        if overworks or (limit < inf and self.footprint(best).peak > limit):
            if not self._fits_for_free(limit):
                if overworks:  # First, so that it wins a tie.
                    self._collect_plans(self.problem.propagated, limit)
                self._collect_plans(best, limit)
            best = self._best_so_far(limit)
            best = best if self._fits_for_free(limit) else self._polished(best, limit)
        else:
            self.prices = []
        best = self._restarted(best, limit)
        if any(prices.memory for prices in self.prices) and not self._fits_for_free(limit):
            best = self._better(
                self._traded(best, limit), self._traded(self.cheapest, limit), limit
            )
        return best

    def _polished(self, start: Assignment, limit: float, pinned: Node | None = None) -> Assignment:
        """Takes back what the prices overdid, with whole plans evaluated to keep to the bounds."""
        best, rank, budget = dict(start), self._rank(start, limit), tuning.POLISH_BUDGET

        def is_better() -> bool:
            nonlocal rank, budget
            budget -= len(self.whole.graph.values)
            if budget < 0 or not _beats(new := self._rank(best, limit), rank):
                return False
            rank = new
            return True

        (sweep if pinned else improve)(Mover(self.problem, best, approves=is_better, pinned=pinned))
        return best

    def _restarted(self, start: Assignment, limit: float) -> Assignment:
        """Iterated local search: forces an offer on the best plan, and lets the rest adapt."""
        best, count = start, tuning.RESTART_BUDGET // len(self.whole.graph.nodes)
        for offer in islice(offers(self.problem, start), count):
            excess, _, cost = self._rank(best, limit)
            if excess:
                ladders = [[Prices()], self.prices[-1:]]
            else:
                has_hope = guessed_rise(best, offer) <= cost * tuning.HOPELESS_RISE
                ladders = [[Prices(), *self.prices[::-2][::-1]]] * has_hope
            for ladder in ladders:
                best = self._adapted(best, offer, ladder, limit)
        return best if best is start else self._polished(best, limit)

    def _adapted(
        self, best: Assignment, offer: Assignment, ladder: list[Prices], limit: float
    ) -> Assignment:
        """The best of `best` and what sweeps at rising prices make of `offer`."""
        plan = best | offer
        for prices in ladder:
            sweep(Mover(self.problem, plan := dict(plan), prices, pinned=next(iter(offer))))
            best = self._better(best, plan, limit)
            if not _beats((0, False, self._evaluate(plan).cost), self._rank(best, limit)):
                break  # Higher prices would only add to its cost.
        return best

    def _traded(self, best: Assignment, limit: float) -> Assignment:
        """Frees memory at the peak, to fit or to spend it elsewhere. No one price may find that."""
        budget, start = tuning.TRADE_BUDGET // len(self.whole.graph.nodes), None
        while budget and best is not start:
            start, peak = best, int(self.footprint(best).within(limit)[0].argmax())
            for offer in leaner_offers(self.problem, start, peak)[:budget]:
                budget -= 1
                plan = self._polished(start | offer, limit, pinned=next(iter(offer)))
                if (best := self._better(start, plan, limit)) is not start:
                    break
        return best

    def _better(self, old: Assignment, new: Assignment, limit: float) -> Assignment:
        return new if _beats(self._rank(new, limit), self._rank(old, limit)) else old

    def _rank(self, plan: Assignment, limit: float) -> _Rank:
        estimate = self._evaluate(plan, limit)
        return max(estimate.peak_bytes - limit, 0), self._overworks(plan), estimate.cost

    def _collect_plans(self, start: Assignment, limit: float, rounds: range = _ROUNDS) -> None:
        """Improves `start` at rising prices, until it keeps to the bounds."""
        plan, last, self.prices = dict(start), self.cheapest, []
        first = self._evaluate(last)
        # In round 0, all of the work or the memory costs a small part of what the plan does.
        spending = max(first.cost, BYTE * first.peak_bytes // tuning.LEAST_SPENDING)
        spending = spending * tuning.PRICE_STEP**rounds.start // tuning.PRICE_STEP**2
        by_step, work_price = [0] * (self.whole.graph.steps + 2), 0
        for _ in rounds if self.is_open else ():
            live, drops = self.footprint(last).within(limit)
            peak, overworks = float(live.max()), self._overworks(last)
            if peak <= limit and not overworks and (not drops or any(by_step)):
                break
            if overworks:
                work_price = spending // first.work + 1
            if peak > limit or drops:  # The steps near the peak share the rise.
                near_limit = min(limit, peak) * tuning.PRICED_SHARE_OF_LIMIT
                excess = (live - max(near_limit, peak * tuning.PRICED_SHARE_OF_PEAK)).clip(0)
                rises = (excess * (spending / first.peak_bytes / excess.sum())).tolist()
                by_step = [old + int(rise) for old, rise in zip(by_step, rises, strict=True)]
            self.prices.append(prices := Prices(work_price, MemoryPrice(by_step)))
            improve(Mover(self.problem, plan, prices), 2 if is_small(self.problem) else 1)
            spending *= tuning.PRICE_STEP**2 if plan == last else tuning.PRICE_STEP
            if (last := dict(plan)) not in self.plans:
                self.plans.append(last)
