"""The ways to split one op: which axes go to which of its rule's factors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import combinations, permutations, product, takewhile
from math import prod

from mesh_dialect.cost.links import bytes_sent
from mesh_dialect.resharding.terrain import NOMINAL_DIMENSION
from mesh_dialect.rules.rule import Dimensions, Rule
from mesh_dialect.sharding.factors import combine, distribute
from mesh_dialect.sharding.mesh import Axes, Axis, Mesh
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding, divides, merge_axes
from mesh_dialect.sharding.tiles import ceil_div, is_padded
from mesh_dialect.solver.costs import CostModel, ShardingId, Tensor

Shares = tuple[Axes, ...]
"""The axes of each factor, then those along which each of the rule's `linear` sets is partial."""


class Signature:
    """A rule with the shapes that it applies to. Its *ports* are the operands, then the results."""

    def __init__(
        self, costs: CostModel, rule: Rule, operands: int, ports: Sequence[Tensor]
    ) -> None:
        """Raises a ValueError if the rule does not describe these tensors."""
        self.costs = costs
        self.mesh = costs.mesh
        self.rule = rule
        self.operands = operands
        self.ports = ports
        self._pinned = dict(rule.pinned)
        listed = [*rule.operands, *[None] * (operands - len(rule.operands)), *rule.results]
        if len(listed) != len(ports):
            raise ValueError("it has another number of operands or results")
        self.dimensions: list[Dimensions] = [
            ((),) * len(port.shape) if own is None else own
            for own, port in zip(listed, ports, strict=True)
        ]
        if any(len(own) != len(p.shape) for own, p in zip(self.dimensions, ports, strict=True)):
            raise ValueError("it has another rank")
        in_operands, in_results = (
            {f for own in side for factors in own for f in factors}
            for side in (self.dimensions[:operands], self.dimensions[operands:])
        )
        used = in_operands | in_results
        self.factors = max((*used, *(f for f, _ in rule.sizes), *rule.reduced), default=-1) + 1
        self.sizes: list[int | None] = [None if f in used else 1 for f in range(self.factors)]
        self.must_divide = set(rule.even)
        self.whole = set(rule.whole) | (set(range(self.factors)) - in_results - rule.reduced)
        self._read_sizes()
        if rule.static_hook or rule.localize is None:  # Nothing would tell the op its tile's size.
            self.whole.update(f for f in in_results - in_operands if self.sizes[f] is None)
        self.static_only = rule.static_hook or (rule.localize is None and in_results > in_operands)
        self._choices: dict[tuple[Shares, Reduction], Choice | None] = {}
        self._choices_with: dict[tuple[int, tuple[Axes, ...]], list[Choice]] = {}
        self._fits: dict[tuple[Sharding | None, ...], Choice | None] = {}
        self._takes = cache(self._can_take)
        self.distributed = cache(self._distributed)
        replicated = self.choice(((),) * (self.factors + len(rule.linear)))
        assert replicated is not None
        self.replicated = replicated

    def _read_sizes(self) -> None:
        for factor, size in self.rule.sizes:
            self.sizes[factor] = size
        for number, (own, port) in enumerate(zip(self.dimensions, self.ports, strict=True)):
            flat = [f for factors in own for f in factors]
            self.whole.update(f for f in flat if flat.count(f) > 1)  # A diagonal.
            for factors, size in zip(own, port.shape, strict=True):
                if size == 0 and self.rule.static_hook:
                    self.whole.update(factors)
                if size is None:
                    self.must_divide.update(factors)
                elif len(factors) == 1 and number not in self._pinned:
                    self.sizes[factors[0]] = size

    def choice(self, shares: Shares, kind: Reduction = Reduction.SUM) -> Choice | None:
        """None if the op cannot be split like that. `kind` is that of the partial operands."""
        key = shares, kind if any(shares[self.factors :]) else Reduction.SUM
        if key not in self._choices:
            self._choices[key] = self._build(*key)
        return self._choices[key]

    def _can_take(self, factor: int, axes: Axes) -> bool:
        mesh = self.mesh
        size = self.sizes[factor]
        needs_sizes = self.static_only or factor in self.rule.static
        if factor in self.whole or (needs_sizes and mesh.group_size(axes) is None):
            return False
        if any(axis.is_unsplit for axis in axes):
            return factor not in self.rule.in_blocks and divides(mesh, axes, size)
        known = tuple(axis for axis in axes if mesh.axis_size(axis))
        return not (is_padded(mesh, known, size) and (factor in self.must_divide or known != axes))

    def _build(self, shares: Shares, kind: Reduction) -> Choice | None:
        rule = self.rule
        mesh = self.mesh
        every: Axes = sum(shares, ())
        if _has_clash(every):
            return None
        for factor, axes in enumerate(shares[: self.factors]):
            if axes and not self._takes(factor, axes):
                return None
        if (partials := self._partials(shares, kind)) is None:
            return None
        shardings = []
        for own, port, (axes, own_kind) in zip(self.dimensions, self.ports, partials, strict=True):
            split = []
            for factors in own:
                if len(factors) == 1:
                    split.append(shares[factors[0]])
                elif factors:
                    sizes = tuple([self.sizes[f] for f in factors])
                    split.append(combine(mesh, [shares[f] for f in factors], sizes))
                else:
                    split.append(())
            if None in split:
                return None
            sharding = self.costs.sharding(tuple(split), axes, own_kind)
            if (None in port.shape or None in mesh.shape) and sharding.has_unsplit_factor:
                return None
            if port.manual and any(axis.number in port.manual for axis in sharding.axes):
                return None
            shardings.append(sharding)
        for port, pinned in rule.pinned:
            rank = len(self.dimensions[port])
            free = shardings[port]
            split = (pinned.split_of(d) + free.split_of(d) for d in range(rank))
            shardings[port] = Sharding(split, pinned.partial + free.partial, pinned.kind)
        return Choice(self, shares, kind, shardings)

    def _partials(self, shares: Shares, kind: Reduction) -> list[tuple[Axes, Reduction]] | None:
        """For each port, the axes along which it is partial, and of what kind."""
        rule = self.rule
        reduced = tuple([a for f in rule.reduced for a in shares[f] if not a.is_unsplit])
        takes_partial = any(shares[self.factors :])
        if not reduced and not takes_partial:
            return [((), kind)] * len(self.ports)
        result_kinds = rule.kinds
        if kind == Reduction.SUM and takes_partial:  # Selections can join the sum.
            result_kinds = [kind if k == Reduction.SELECTION else k for k in rule.kinds]
        partial: list[Axes] = [()] * len(self.ports)
        kinds = [kind] * len(self.ports)
        results = range(self.operands, len(self.ports))
        for way, axes in zip(rule.linear, shares[self.factors :], strict=True):
            if axes and (kind not in way.kinds or (reduced and set(result_kinds) - {kind})):
                return None
            for port in (*way.operands, *results):
                partial[port] += axes
        for i, own_kind in enumerate(result_kinds if reduced else ()):
            accumulators = [operand for operand, result in rule.accumulators if result == i]
            for port in (self.operands + i, *accumulators) if own_kind else ():
                partial[port] += reduced
                kinds[port] = own_kind or kind
        return list(zip(partial, kinds, strict=True))

    @cached_property
    def choices(self) -> list[Choice]:
        """Every choice that gives whole mesh axes to factors, or lets them be partial sums."""
        return list(self._whole_axis_choices())

    def choices_with(self, port: int, split: tuple[Axes, ...]) -> list[Choice]:
        if (key := (port, split)) not in self._choices_with:
            self._choices_with[key] = [c for c in self.choices if c.shardings[port].split == split]
        return self._choices_with[key]

    def _whole_axis_choices(self) -> Iterator[Choice]:
        axes = [Axis(number) for number, size in enumerate(self.mesh.shape) if size != 1]
        slots = self.factors + len(self.rule.linear)
        for roles in product(range(-1, slots), repeat=len(axes)):
            groups = [[a for a, r in zip(axes, roles, strict=True) if r == i] for i in range(slots)]
            partial = [tuple(group) for group in groups[self.factors :]]
            for shares in product(*map(permutations, groups[: self.factors])):
                if choice := self.choice((*shares, *partial)):
                    yield choice

    def fit(self, wanted: Sequence[Sharding | None]) -> Choice | None:
        """The choice with these shardings, at the ports that give one.

        An accumulator may be whole where the choice has it partial.
        """
        if (key := tuple(wanted)) not in self._fits:
            self._fits[key] = self._fit({p: s for p, s in enumerate(wanted) if s is not None})
        return self._fits[key]

    def _fit(self, given: dict[int, Sharding]) -> Choice | None:
        shares: list[Axes] = [()] * (self.factors + len(self.rule.linear))
        for port, sharding in given.items():
            for d, axes in enumerate(sharding.split[: len(self.dimensions[port])]):
                for factor, share in self.distributed(port, d, axes):
                    shares[factor] = shares[factor] or share
        kind = Reduction.SUM
        taken = [axis for axes in shares for axis in axes]
        inputs = {p: s for p, s in given.items() if p < self.operands} or given
        for axis in sorted({a for s in inputs.values() for a in s.partial}):
            holders = {p for p, s in inputs.items() if _holds(s.partial, axis)}
            sets = (set(way.operands) or set(inputs) for way in self.rule.linear)
            way = next((i for i, own in enumerate(sets) if own & set(inputs) == holders), None)
            if way is not None and not _holds(taken, axis):
                shares[self.factors + way] += (axis,)
                kind = inputs[min(holders)].kind
                taken.append(axis)
        accumulators = {operand for operand, _ in self.rule.accumulators}
        if (choice := self.choice(tuple(shares), kind)) is None:
            return None
        for port, sharding in given.items():
            own = choice.shardings[port]
            if own != sharding and (port not in accumulators or own.split != sharding.split):
                return None
        return choice

    def _distributed(self, port: int, dimension: int, axes: Axes) -> list[tuple[int, Axes]]:
        """The share of `axes` that each factor of that dimension gets."""
        factors = self.dimensions[port][dimension]
        if port in self._pinned:
            axes = tuple(axis for axis in axes if axis not in self._pinned[port].axes)
        sizes = tuple(self.sizes[f] for f in factors)
        return list(zip(factors, distribute(self.mesh, axes, sizes), strict=True))


@lru_cache(maxsize=1024)
def _has_clash(axes: Axes) -> bool:
    return any(first.clashes_with(second) for first, second in combinations(axes, 2))


@lru_cache(maxsize=1024)
def _remaining(mesh: Mesh, axes: Axes, unwanted: Axes) -> Axes:
    return merge_axes(mesh, (axis for axis in axes if not _holds(unwanted, axis)))


def _holds(axes: Iterable[Axis], axis: Axis) -> bool:
    return any(axis.clashes_with(other) for other in axes)


def _continues(start: Axes, axes: Axes) -> bool:
    """Whether `axes` cut the blocks of `start` further."""
    if not start or len(start) > len(axes) or start[:-1] != axes[: len(start) - 1]:
        return not start
    last = start[-1]
    other = axes[len(start) - 1]
    is_major_part = last[:2] == other[:2] and bool(last.size) and other.size % last.size == 0
    return last == other or is_major_part


class Choice:
    """One way to split an op. There is one object for each, and it remembers its neighbours."""

    def __init__(
        self, signature: Signature, shares: Shares, kind: Reduction, shardings: list[Sharding]
    ) -> None:
        self.signature = signature
        self.shares = shares
        self.kind = kind
        self.shardings = shardings
        costs = signature.costs
        self.ids: list[ShardingId] = [*map(costs.id_of, shardings)]
        self.axes = tuple([axis for axes in shares for axis in axes if not axis.is_unsplit])
        self.work = 1
        for size, axes in zip(signature.sizes, shares, strict=False):
            whole = NOMINAL_DIMENSION if size is None else size
            self.work *= ceil_div(whole, costs.parts(axes)) if axes else whole
        self.sends = [send for each in signature.rule.exchanges for send in each.sends(self)]
        """The collectives within the op."""
        self.cost = 0
        for name, size, axes, devices in self.sends:
            sent = bytes_sent(name, size, devices or costs.parts(axes))
            self.cost += costs.of_collective(sent, axes, name)
        self.takes_partial = any(shares[signature.factors :])
        self.makes_partial = any(own.partial for own in shardings[signature.operands :])
        self._neighbours: dict[object, Choice | None] = {}
        self._changes: dict[Choice, list[tuple[int, int, Axes]]] = {}

    @cached_property
    def elements(self) -> list[int]:
        """Of the tile at each port."""
        ports = zip(self.signature.ports, self.ids, strict=True)
        return [prod(tensor.tile(sharding)) for tensor, sharding in ports]

    @property
    def portable(self) -> bool:
        return self.signature.costs.portable

    def axes_of(self, factors: Sequence[int]) -> Axes:
        return tuple(a for f in factors for a in self.shares[f] if not a.is_unsplit)

    def parts(self, axes: Axes) -> int:
        return self.signature.costs.parts(axes)

    def dimensions(self, operand: int) -> Dimensions:
        return self.signature.dimensions[operand]

    def tile(self, operand: int) -> tuple[int, ...]:
        return self.signature.ports[operand].tile(self.ids[operand])

    def element_bytes(self, operand: int) -> int:
        return self.signature.ports[operand].element_bytes

    def _without(self, unwanted: Axes) -> list[Axes]:
        mesh = self.signature.mesh
        return [axes and _remaining(mesh, axes, unwanted) for axes in self.shares]

    def extended(self, port: int, dimension: int, axes: Axes) -> Choice:
        """With as much of `axes` on that dimension as fits beside the axes that it has already."""
        key = "extended", port, dimension, axes
        if (choice := self._neighbours.get(key)) is None:
            choice = self
            for factor, offered in self.signature.distributed(port, dimension, axes):
                choice = choice._extend(factor, offered)
            self._neighbours[key] = choice
        return choice

    def _extend(self, factor: int, offered: Axes) -> Choice:
        shares = list(self.shares)
        others = [axis for f, axes in enumerate(shares) if f != factor for axis in axes]
        free = tuple(takewhile(lambda axis: not _holds(others, axis), offered))
        for count in range(len(free), 0, -1):
            shares[factor] = merge_axes(self.signature.mesh, free[:count])
            if not _continues(self.shares[factor], shares[factor]):
                break
            if choice := self.signature.choice(tuple(shares), self.kind):
                return choice
        return self

    def forced(self, port: int, dimension: int, axes: Axes) -> Choice | None:
        """With `axes` on that dimension, taken from wherever they were. None if nothing changes."""
        key = port, dimension, axes
        choice = self._neighbours.get(key, self)
        if choice is self:
            offered = self.signature.distributed(port, dimension, axes)
            taken = tuple([axis for _, share in offered for axis in share])
            shares = self._without(taken)
            for factor, share in offered:
                shares[factor] = share
            choice = self.signature.choice(tuple(shares), self.kind) if taken else None
            choice = self._neighbours[key] = None if choice is self else choice
        return choice

    def traded(self, factor: int, axis: Axis) -> Choice | None:
        """With `axis` alone on that factor, whose own axes take the place that it leaves."""
        shares = list(self.shares)
        held = shares[factor]
        for other, axes in enumerate(shares[: self.signature.factors]):
            if axis in axes:
                shares[other] = merge_axes(self.signature.mesh, (*axes, *held))
        shares = [tuple(own for own in axes if own != axis) for axes in shares]
        shares[factor] = (axis,)
        return self.signature.choice(tuple(shares), self.kind)

    def without(self, axis: Axis) -> Choice | None:
        """Repeated along `axis`. None if nothing changes."""
        if axis not in self._neighbours:
            choice = self.signature.choice(tuple(self._without((axis,))), self.kind)
            self._neighbours[axis] = None if choice is self else choice
        return self._neighbours[axis]

    def passing(self, way: int, axis: Axis, kind: Reduction) -> Choice | None:
        """With the operands of the rule's `linear[way]` partial along `axis`."""
        key = "passing", way, axis, kind
        if key not in self._neighbours:
            shares = self._without((axis,))
            first = self.signature.factors
            if kind != self.kind:
                shares[first:] = [()] * (len(shares) - first)
            shares[first + way] = merge_axes(
                self.signature.mesh, sorted((*shares[first + way], axis))
            )
            self._neighbours[key] = self.signature.choice(tuple(shares), kind)
        return self._neighbours[key]

    def splits_since(self, old: Choice) -> list[tuple[int, int, Axes]]:
        """(port, dimension, axes) for the dimensions that have gained an axis since `old`."""
        if old not in self._changes:
            self._changes[old] = [
                (port, d, axes)
                for port, (now, before) in enumerate(
                    zip(self.shardings, old.shardings, strict=True)
                )
                for d, axes in enumerate(now.split)
                if axes and axes != before.split_of(d) and not set(axes) < set(before.split_of(d))
            ]
        return self._changes[old]
