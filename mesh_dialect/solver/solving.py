"""Solving a problem. Moves propose assignments by their summed cost, and solutions are ranked.

Bounds are kept by Lagrangian relaxation: what a solution uses too much of gets a rising price.
"""

from collections.abc import Iterable
from functools import cache, cached_property, lru_cache, partial
from heapq import nsmallest
from itertools import islice
from math import inf
from operator import itemgetter

from mesh_dialect.solver import tuning
from mesh_dialect.solver.choice_moves import (
    can_list_choices,
    can_pass_messages,
    guessed_rise,
    is_small,
    offers,
    repairs,
    small_offers,
)
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import BYTE
from mesh_dialect.solver.folding import Folding, fold
from mesh_dialect.solver.graph import Assignment
from mesh_dialect.solver.graph_cut import Mover, Prices
from mesh_dialect.solver.holdings import MemoryPrice
from mesh_dialect.solver.problem import Problem, work_of
from mesh_dialect.solver.solution import Rank, Solution
from mesh_dialect.solver.sweeps import improve, sweep, values_at

_ROUNDS = range(tuning.PRICE_ROUNDS)
_LAST_ROUNDS = _ROUNDS[-tuning.LEANEST_ROUNDS :]


def solve(problem: Problem) -> Solution:
    """The best solution found within the bounds, or else the one that needs the least memory."""
    rival = _of_fewest_bytes(problem)
    search = _Search(problem, rival if _has_two_starts(problem) else None)
    limit = problem.memory_limit or search.default_limit()
    best = search.solution(search.best_within(limit), limit)
    if rival is None or rival == best.assignment:
        return best
    return min(best, Solution(problem, rival, best.memory_limit), key=lambda own: own.rank)


def _has_two_starts(problem: Problem) -> bool:
    return is_small(problem) and len(problem.graph.nodes) <= tuning.MOST_OPS_FOR_TWO_STARTS


def _of_fewest_bytes(problem: Problem) -> Assignment | None:
    """What we would choose without the machine. Naming one must never make the step slower."""
    is_open = not all(node.fixed for node in problem.graph.nodes)
    options = problem.costs.options
    if options.machine is None or options.is_rough or not is_open:
        return None
    if options.is_forecast and not _has_two_starts(problem):
        return None
    return solve(problem.without_machine()).assignment_for(problem)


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
        self._solution = lru_cache(maxsize=tuning.SOLUTIONS_KEPT)(self._finish)
        self._figures: dict[tuple[float, tuple[Choice, ...]], tuple[Rank, int]] = {}
        starts = [self.problem.propagated] if rival is None else [rival, self.problem.propagated]
        self.cheapest = min(map(self._improved, starts), key=self.problem.summed_cost)
        """By the summed cost, and whatever the bounds are."""
        self.priced: list[Assignment] = []
        """What each round of prices has made of it."""
        self.prices: list[Prices] = []
        """Those of the latest rounds, rising."""
        self._at_prices = cache(self._improve_at)

    def _improved(self, start: Assignment) -> Assignment:
        assignment = dict(start)
        if self.is_open:
            improve(Mover(self.problem, assignment))
        return assignment

    @property
    def candidates(self) -> list[Assignment]:
        return [self.cheapest, self.problem.propagated, *self.priced]

    @cached_property
    def _unlimited(self) -> Solution:
        """That of `cheapest`. If it fits a limit, it need not be measured again."""
        return Solution(self.whole, self._unfolded(self.cheapest))

    def solution(self, assignment: Assignment, limit: float) -> Solution:
        return self._solution(tuple(assignment.values()), limit)

    def _assignment(self, choices: tuple[Choice, ...]) -> Assignment:
        return dict(zip(self.problem.propagated, choices, strict=True))

    def _finish(self, choices: tuple[Choice, ...], limit: float) -> Solution:
        assignment = self._assignment(choices)
        if assignment == self.cheapest:
            return self._unlimited.within(limit)
        return Solution(self.whole, self._unfolded(assignment), limit)

    def _judged(self, assignment: Assignment, limit: float) -> tuple[Rank, int]:
        """The rank and the summed cost. They are kept for longer than their solution."""
        key = limit, tuple(assignment.values())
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

    def _quickest_first(self, limit: float) -> list[Assignment]:
        """The candidates. Those that must drop copies to fit take longer to finish."""
        if self.priced and limit < inf and self._unlimited.peak_bytes > limit:
            return [*self.priced, self.cheapest, self.problem.propagated]
        return self.candidates

    def _free_candidate(self, limit: float) -> Assignment | None:
        """One that keeps to the bounds, as cheaply as the assignment that ignores them."""
        bar = self.problem.summed_cost(self.cheapest) + BYTE
        for each in self._quickest_first(limit):
            if self.problem.summed_cost(each) >= bar or not self._fits(each, limit):
                continue
            if limit == inf or self._judged(each, limit)[1] < bar:  # With its repeated gathers.
                return each
        return None

    def default_limit(self) -> float:
        """The leanest solution is looked for only if a lower bound on it would cost something."""
        least = self.whole.least_bytes()
        limit = _default_limit(least)
        if self._unlimited.peak_bytes <= limit:
            return limit
        self._raise_prices(self.cheapest, limit, _ROUNDS[:1])
        if self._free_candidate(limit):
            return limit
        enough = least * tuning.LEANEST_TOLERANCE
        self._raise_prices(self.cheapest, enough, _LAST_ROUNDS)
        excess = inf
        for each in reversed(self.candidates):  # The leanest is likely among the last.
            excess = excess and min(excess, self._rank(each, enough).excess_bytes)
        return _default_limit(int(enough + excess))

    def best_within(self, limit: float) -> Assignment:
        if not self.is_open:
            return self.cheapest
        best = self._free_candidate(limit)
        if best is self.cheapest:
            self.prices = []
        if best is None:
            if self._overworks(self.cheapest):  # First, so that it wins a tie.
                self._raise_prices(self.problem.propagated, limit)
            self._raise_prices(self.cheapest, limit, self._rounds_for(limit))
            best = self._free_candidate(limit)
        if best is None:
            best = self._polished(self._best_of(self.candidates, limit), limit)
        best = self._restarted(best, limit)
        machine = self.whole.costs.machine
        return self._overlapped(best, limit) if machine and machine.overlap else best

    def _rounds_for(self, limit: float) -> range:
        """Without those whose prices are too low to help."""
        if limit == inf:
            return _ROUNDS
        if self.whole.least_bytes() > limit:
            return _LAST_ROUNDS
        is_far_above = self._unlimited.peak_bytes > limit * tuning.FAR_ABOVE_LIMIT
        return _ROUNDS[1:] if is_far_above and not self.whole.has_wide_moves else _ROUNDS

    def _overlapped(self, start: Assignment, limit: float) -> Assignment:
        """Tries offers as they are. The summed cost cannot tell which collectives are hidden."""
        best = start
        budget = tuning.OVERLAP_BUDGET // len(self.whole.graph.nodes)
        if budget < 2 or not self.problem.has_wide_moves:
            return best
        rises = [(guessed_rise(start, offer), offer) for offer in small_offers(self.problem, start)]
        rises.sort(key=itemgetter(0))
        for _, offer in rises[:budget]:
            best = self._better(best, best | offer, limit)
        return best

    def _polished(self, start: Assignment, limit: float) -> Assignment:
        """Undoes changes that the prices forced but the bounds do not need."""
        best = dict(start)
        approved = start
        budget = tuning.POLISH_BUDGET if self.problem.has_wide_moves else tuning.ROUGH_POLISH_BUDGET

        def is_better(least_gain: float) -> bool:
            nonlocal approved, budget
            cost = self.problem.summed_cost
            if budget < 0 or (least_gain and cost(best) > cost(approved) * (1 - least_gain)):
                return False
            if not self._may_beat(best, approved, limit):
                return False
            budget -= len(self.whole.graph.nodes)
            if self._better(approved, best, limit) is approved:
                return False
            approved = dict(best)
            return True

        # A small gain could use up the memory that a large one needs.
        gains = (tuning.LARGE_GAIN, 0) if limit < inf else (0,)
        for least_gain in gains if is_small(self.problem) else (tuning.LEAST_GAIN,):
            improve(Mover(self.problem, best, approves=partial(is_better, least_gain)))
        return best

    def _weighed_whole(self, start: Assignment, limit: float) -> Assignment:
        """The best of `start` and what message passing proposes at each of the prices."""
        if not can_pass_messages(self.problem, start):
            return start
        from mesh_dialect.solver.message_passing import Network  # It loads NumPy.

        network = Network(self.problem, start)
        best = start
        seen = [start]
        for prices in (Prices(), *self.prices):
            proposal = network.best_at(prices)
            if proposal not in seen:
                seen.append(proposal)
                best = self._better(best, proposal, limit)
                best = self._adapted(best, proposal, [prices], limit)
            if self._is_past_gain(proposal, best, limit):
                break
        return best

    def _is_past_gain(self, priced: Assignment, best: Assignment, limit: float) -> bool:
        """Whether it costs as much as `best` already. Higher prices would only add to that."""
        if not self._fits(best, limit):
            return False
        return self.problem.summed_cost(priced) > self._judged(best, limit)[1] - BYTE

    def _repaired(self, start: Assignment, limit: float) -> Assignment:
        """Changes one op in each solution that just missed the limit.

        The best solution may fit so narrowly that it wins at no price on memory.
        """
        best = start
        if limit == inf or not can_list_choices(self.problem):
            return best
        bar = self._judged(best, limit)[1] if self._fits(best, limit) else inf
        misses = [
            (rank.excess_bytes, cost, choices)
            for (own_limit, choices), (rank, cost) in self._figures.items()
            if own_limit == limit
            and 0 < rank.excess_bytes < limit * tuning.NEAR_MISS
            and cost < bar
        ]
        for _, _, choices in nsmallest(tuning.MISSES_TO_REPAIR, misses, key=itemgetter(0, 1)):
            miss = self._assignment(choices)
            held = self.solution(miss, limit).bytes_by_step()
            for repair in repairs(self.problem, miss, held, limit)[: tuning.REPAIRS_OF_A_MISS]:
                best = self._better(best, miss | repair, limit)
        return best

    def _restarted(self, start: Assignment, limit: float) -> Assignment:
        """Iterated local search: forces an offer on the best so far, and lets the rest adapt."""
        best = self._weighed_whole(start, limit)
        count = tuning.RESTART_BUDGET // len(self.whole.graph.nodes)
        for offer in islice(offers(self.problem, start), count):
            if limit < inf and self._rank(best, limit).excess_bytes:
                ladders = [[Prices()], self.prices[-1:]]
            elif guessed_rise(best, offer) <= self.problem.summed_cost(best) * tuning.HOPELESS_RISE:
                every_other_price = self.prices[(len(self.prices) + 1) % 2 :: 2]  # With the last.
                ladders = [[Prices(), *every_other_price]]
            else:
                continue
            for ladder in ladders:
                best = self._adapted(best, offer, ladder, limit)
        best = self._repaired(best, limit)
        return best if best is start else self._polished(best, limit)

    def _adapted(
        self, best: Assignment, offer: Assignment, ladder: list[Prices], limit: float
    ) -> Assignment:
        """The best of `best` and what sweeps at rising prices make of `offer`."""
        adapted = best | offer
        for prices in ladder:
            adapted = dict(adapted)
            mover = Mover(self.problem, adapted, prices, pinned=next(iter(offer)))
            # Without prices, moves have failed already wherever the offer changes nothing.
            sweep(mover, None if self.prices else values_at(self.problem, offer))
            best = self._better(best, adapted, limit)
            if self._is_past_gain(adapted, best, limit):
                break
        return best

    def _raise_prices(self, start: Assignment, limit: float, rounds: range = _ROUNDS) -> None:
        """Improves `start` at rising prices until it keeps to the bounds. Each is a candidate."""
        if not self.is_open:
            return
        current = start
        last = self.cheapest
        solution = self._unlimited
        first_peak = solution.peak_bytes
        # What all of the work, or of the memory, costs in a round. In round 0 it is a small part of
        # the solution's own cost.
        own_cost = max(self.problem.summed_cost(last), BYTE * first_peak // tuning.LEAST_SPENDING)
        spending = own_cost * tuning.PRICE_STEP**rounds.start // tuning.PRICE_STEP**2
        by_step = [0] * (self.whole.graph.steps + 2)
        work_price = 0
        self.prices = []
        for number in rounds:
            if number > rounds.start:
                solution = self.solution(last, limit)
                self._judged(last, limit)  # Later it would have to be finished again.
            lacks_memory = limit < inf and solution.peak_bytes > limit
            if not lacks_memory and not self._overworks(last):
                break
            if self._overworks(last):
                work_price = spending // work_of(self.cheapest) + 1
            if lacks_memory:
                rises = _rises(solution, limit, spending / first_peak)
                by_step = [old + int(rise) for old, rise in zip(by_step, rises, strict=True)]
            prices, current = self._at_prices(tuple(current.values()), work_price, tuple(by_step))
            self.prices.append(prices)
            spending *= tuning.PRICE_STEP**2 if current == last else tuning.PRICE_STEP
            last = current
            if last not in self.candidates:
                self.priced.append(last)

    def _improve_at(
        self, start: tuple[Choice, ...], work_price: int, by_step: tuple[int, ...]
    ) -> tuple[Prices, Assignment]:
        """One round. Far above any limit, the first is the same for each."""
        prices = Prices(work_price, MemoryPrice(by_step))
        assignment = self._assignment(start)
        improve(Mover(self.problem, assignment, prices), 2 if is_small(self.problem) else 1)
        return prices, assignment


def _rises(solution: Solution, limit: float, total: float) -> list[float]:
    """The steps near the peak share a rise in the price of a byte."""
    held = solution.bytes_by_step()
    peak = max(held)
    near_limit = min(limit, peak) * tuning.PRICED_SHARE_OF_LIMIT
    least = max(near_limit, peak * tuning.PRICED_SHARE_OF_PEAK)
    excess = [max(own - least, 0) for own in held]
    share = total / max(sum(excess), 1)
    return [own * share for own in excess]
