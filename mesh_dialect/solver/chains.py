"""Finding the chains of movements that are planned as one op, together with their last op.

That op *absorbs* the others: they get no sharding of their own. Every pass finds the same chains
again, since what lies outside one is set apart by an annotation, or by having shardings.
"""

from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from heapq import heappop, heappush
from typing import TYPE_CHECKING, NamedTuple

from xdsl.dialects.tensor import EmptyOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.descriptions.arithmetic import Window
from mesh_dialect.descriptions.control import Use
from mesh_dialect.descriptions.movement import (
    Concat,
    Gather,
    Movement,
    Pad,
    Reverse,
    Scatter,
    Slice,
    Update,
)
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.linalg.structured import indexing_maps
from mesh_dialect.dialects.shortcuts import operands_in, ops_of
from mesh_dialect.ir.regions import captured_values
from mesh_dialect.ir.shardings import SHARDINGS
from mesh_dialect.ir.types import is_dynamic, is_tensor, shape_of
from mesh_dialect.rules.chains import Chain, Reading, chain_rule
from mesh_dialect.rules.halo import Halo
from mesh_dialect.rules.layers import Layers, layers_of
from mesh_dialect.rules.pool_gradients import POOL_GRADIENT, pool_gradient_rule
from mesh_dialect.rules.registry import Constants, has_users_rule
from mesh_dialect.rules.rolls import roll_rule, rolled_dimension
from mesh_dialect.rules.rows import NoChain, Run
from mesh_dialect.rules.rule import Rule
from mesh_dialect.rules.windows import window_rule

if TYPE_CHECKING:
    from mesh_dialect.rules.rings import Ring
    from mesh_dialect.rules.size_proofs import SizeProofs
    from mesh_dialect.rules.size_sums import SizeSums, Sum

_MOST_OPS = 800
"""Enough for a `linalg.generic` that reads 9 x 9 x 9 slices."""

_IS_MOVEMENT: dict[str, bool] = {"builtin.unregistered": True}

_Place = tuple[int, int]
"""An operand of one of a chain's ops, which are numbered from the last backwards."""


_Found = dict[Operation, list[Use]]
"""From the last op of a chain backwards, each with the uses that the chain makes of its result."""


class Absorbed(NamedTuple):
    """The shape of a chain. It holds no ops, so that it serves a copy of the function too."""

    absorbed: tuple[_Place, ...]
    """A use of each absorbed op."""
    ports: tuple[tuple[_Place, ...], ...]
    """The uses of each input."""

    def ops(self, last: Operation) -> list[Operation]:
        """From `last` backwards."""
        ops = [last]
        for user, operand in self.absorbed:
            value = ops[user].operands[operand]
            assert isinstance(value, OpResult)
            ops.append(value.op)
        return ops

    def inputs(self, last: Operation) -> list[SSAValue]:
        ops = self.ops(last)
        return [ops[user].operands[operand] for (user, operand), *_ in self.ports]

    def set_inputs(self, last: Operation, inputs: Sequence[SSAValue]) -> None:
        """The new inputs are made right ahead of `last`, so the other ops move there."""
        ops = self.ops(last)
        block = last.parent
        assert block is not None
        for op in reversed(ops[1:]):
            block.insert_op_before(block.detach_op(op), last)
        for uses, value in zip(self.ports, inputs, strict=True):
            for user, operand in uses:
                ops[user].operands[operand] = value


def _may_move(op: Operation) -> bool:
    """A quick test, since most ops do not."""
    if op.name == "linalg.generic":
        maps = indexing_maps(op)
        return any(isinstance(index, AffineBinaryOpExpr) for own in maps for index in own.results)
    if op.name not in _IS_MOVEMENT:
        _IS_MOVEMENT[op.name] = isinstance(describe(op), Movement | Gather)
    return _IS_MOVEMENT[op.name]


def _has_unknown_size(op: Operation) -> bool:
    return is_dynamic(op.results) or is_dynamic(op.operands)


def _is_window(op: Operation) -> bool:
    is_window = op.name == POOL_GRADIENT or isinstance(describe(op), Window)
    captures = op.regions and any(map(is_tensor, captured_values(op)))
    is_plain = len(op.results) == 1 and not captures and not is_dynamic(op.operands)
    return is_window and is_plain and not has_users_rule(op)


def _is_large(part: range, whole: int) -> bool:
    return 2 * (abs(part[-1] - part[0]) + 1) > whole


def _lines_up(reading: Reading) -> bool:
    """Whether some input that moves is about as large as the result.

    Other movements are better off alone, as lookups or as equal pieces that split alike.
    """
    for halo in reading.halos:
        sizes = [
            (along.size, shape_of(reading.value)[along.dimension] or 0) for along in halo.dimensions
        ]
        for runs in halo.reads:
            moves = any(run != Run.of(old) for run, (old, _) in zip(runs, sizes, strict=True))
            if moves and all(
                old < 2 * new < 4 * old or (_is_large(run.source, old) and _is_large(run.rows, new))
                for run, (old, new) in zip(runs, sizes, strict=True)
            ):
                return True
    return False


def _covers_its_input(rule: Rule, window: Operation) -> bool:
    """A window on a small part of a tensor is better off with tiles of that part."""
    return all(
        along.size < 2 * (shape_of(window.operands[0])[along.dimension] or 0)
        or all(_is_large(runs[i].source, along.size) for runs in halo.reads)
        for halo in rule.exchanges
        if isinstance(halo, Halo)
        for i, along in enumerate(halo.dimensions)
    )


class ChainFinder:
    """For one block. A movement or a splat that others use too is copied into the chain."""

    def __init__(self, block: Block, constants: Constants) -> None:
        self._block = block
        self.constants = constants
        self.order: dict[Operation, float] = {op: i for i, op in enumerate(ops_of(block))}
        """A copy stands between its original and the next op."""
        self._layers: dict[Operation, Layers | None] = {}
        self.shifted: set[Operation] = set()
        """The movements, and the pointwise ops that they feed."""
        for op in self.order:
            follows = not self.shifted.isdisjoint([value.owner for value in operands_in(op)])
            if (follows or _may_move(op)) and self._is_free(op) and (layers := self.layers(op)):
                is_update = isinstance(describe(op), Update | Scatter)
                if not is_update and (follows or self._moves(op, layers)):
                    self.shifted.add(op)

    @staticmethod
    def _moves(op: Operation, layers: Layers) -> bool:
        return not layers.is_pointwise or bool(layers.moved(op))

    @cached_property
    def _sums(self) -> "SizeSums":
        """Programs without a `?` do not pay for loading it."""
        from mesh_dialect.rules.size_sums import SizeSums

        return SizeSums()

    @cached_property
    def _proofs(self) -> "SizeProofs":
        from mesh_dialect.rules.size_proofs import SizeProofs

        return SizeProofs(self._block, self._sums)

    def _are_equal(self, first: "Sum", second: "Sum") -> bool:
        """Only a chain on tensors of unrelated sizes pays for the proofs."""
        return self._proofs.are_equal(first, second)

    def _rings(self, result: SSAValue, inputs: Sequence[SSAValue]) -> "list[Ring]":
        if not is_dynamic([result]):
            return []
        from mesh_dialect.rules.rings import Ring

        unknown = (d for d, size in enumerate(shape_of(result)) if size is None)
        return [Ring(d, result, inputs, self._sums, self._are_equal) for d in unknown]

    def layers(self, op: Operation) -> Layers | None:
        if op not in self._layers:
            if has_users_rule(op):
                self._layers[op] = None
            elif _has_unknown_size(op):
                from mesh_dialect.rules.dynamic_layers import dynamic_layers_of

                self._layers[op] = dynamic_layers_of(op, self._sums)
            else:
                self._layers[op] = layers_of(op, self.constants)
        return self._layers[op]

    def _is_free(self, op: Operation | Block) -> bool:
        return op in self.order and isinstance(op, Operation) and SHARDINGS not in op.attributes

    def _is_uniform(self, op: Operation | Block, depth: int = 4) -> bool:
        """Whether all elements of its result are the same, so that it can take any shape."""
        if not depth or not isinstance(op, Operation) or not self._is_free(op):
            return False
        layers = self.layers(op)
        if layers is None or not layers.is_pointwise or layers.is_positional or layers.moved(op):
            return False
        return all(self._is_uniform(op.operands[i].owner, depth - 1) for i, _ in layers.layers)

    def _data(self, op: Operation) -> list[int]:
        layers = self.layers(op)
        return [operand for operand, _ in layers.layers] if layers else [0]

    def _behind(self, start: Operation, pointwise: Container[Operation]) -> _Found:
        """Takes those of `pointwise` that feed nothing else, and no movement but `start`."""
        found: _Found = {}
        uses: _Found = {start: []}
        pending = [(-self.order[start], start)]
        computing = {start}
        takes_unknown_sizes = is_dynamic(start.results)
        while pending:
            _, op = heappop(pending)
            if op is not start and not takes_unknown_sizes and _has_unknown_size(op):
                continue
            if op is not start and not self._is_uniform(op):
                if (layers := self.layers(op) if op in self.shifted else None) is None:
                    continue
                is_alone = op.results[0].uses.get_length() == len(uses[op])
                if not is_alone and isinstance(describe(op), Reverse):
                    continue  # A copy would send every tile a second time.
                if layers.is_pointwise:
                    if not (op in pointwise and is_alone and computing >= dict(uses[op]).keys()):
                        continue
                    computing.add(op)
            found[op] = uses[op]
            if len(found) > _MOST_OPS:
                return {}
            for i in self._data(op):
                if isinstance(source := op.operands[i].owner, Operation) and self._is_free(source):
                    if source not in uses:
                        heappush(pending, (-self.order[source], source))
                    uses.setdefault(source, []).append((op, i))
        return found

    def _with_pointwise(self, last: Operation) -> tuple[_Found, set[Operation]]:
        """With the pointwise ops that the chain's own movements feed, and those of either kind."""
        fed: set[Operation] = set()
        for op in reversed(self._behind(last, self.shifted)):
            layers = self.layers(op)
            follows = any(value.owner in fed for value in op.operands)
            if layers and (follows or self._moves(op, layers)):
                fed.add(op)
        return self._behind(last, fed), fed

    def _candidate(self, last: Operation) -> _Found:
        owners = [value.owner for value in operands_in(last)]
        first = owners[0] if owners else None
        if isinstance(first, Operation) and first.name == POOL_GRADIENT and self._crops(last):
            is_alone = self._is_free(first) and first.results[0].has_one_use() and _is_window(first)
            found = self._behind(first, ()) if is_alone else {}
            return found and {last: []} | found | {first: [(last, 0)]}
        if isinstance(first, Operation) and first in self.shifted and self._roll(last) is not None:
            return {last: [], first: [(last, 0)]}
        sources = self.shifted.intersection(owners)
        # Alone, an update such as that of a boundary could not split a `?`.
        if not sources and not (last.name == "tensor.insert_slice" and is_dynamic(last.results)):
            return {}
        if (layers := self.layers(last)) is None:
            return self._behind(last, ()) if first in sources and _is_window(last) else {}
        if not layers.is_pointwise:
            writes = isinstance(describe(last), Update | Scatter | Pad | Concat)
            return self._with_pointwise(last)[0] if writes else self._behind(last, ())
        if len(sources) < 2 and not layers.moved(last):
            return {}
        # A stencil ends where its terms meet.
        found, fed = self._with_pointwise(last)
        return found if len(sources & fed) > 1 or layers.moved(last) else {}

    def _roll(self, op: Operation) -> int | None:
        return None if has_users_rule(op) or self.layers(op) else rolled_dimension(op)

    def _crops(self, op: Operation) -> dict[int, range]:
        layers = self.layers(op) if isinstance(describe(op), Slice) else None
        if layers is None or _has_unknown_size(op):
            return {}
        runs = enumerate(layers.layers[0].runs)
        rows = {d: run.source for d, run in runs if d in layers.moved(op) and isinstance(run, Run)}
        return rows if all(own.step == 1 for own in rows.values()) else {}

    def _ports(self, found: _Found, window: Operation | None) -> list[list[Use]]:
        """A window's operands keep their numbers. The chain's one tensor stands for the first."""
        inside = {use for uses in found.values() for use in uses}
        by_value: dict[tuple[SSAValue, bool], list[Use]] = {}
        own: list[list[Use]] = []
        for op in reversed(found):
            for i, value in enumerate(op.operands):
                if op is window and i:
                    own.append([(op, i)])
                elif (op, i) not in inside:
                    by_value.setdefault((value, i in self._data(op)), []).append((op, i))
        data = [uses for (_, is_data), uses in by_value.items() if is_data]
        others = [uses for (_, is_data), uses in by_value.items() if not is_data]
        is_ambiguous = len({value for value, _ in by_value}) < len(by_value)
        return [] if is_ambiguous or (window and len(data) != 1) else [*data, *own, *others]

    def _rule(self, found: _Found) -> tuple[Rule | None, list[list[Use]]]:
        last = next(iter(found))
        window = next((op for op in found if self.layers(op) is None), None)
        if not (ports := self._ports(found, window)):
            return None, ports
        inputs = [user.operands[i] for (user, i), *_ in ports]
        if (d := self._roll(last)) is not None:
            return roll_rule(last, d, inputs), ports
        moving = (op for op in reversed(found) if not window or op not in (last, window))
        ops = {op: self.layers(op) or Layers([]) for op in moving}
        chain = Chain(inputs, self.constants, ops)
        if window is None:
            moves = [op for op, layers in chain.ops.items() if layers.moved(op)]
            is_composed = any(u in moves for op in moves for u, _ in found[op]) or last in moves

            def is_worth_it(reading: Reading) -> bool:
                if reading.rings:
                    read = {halo.operand for halo in reading.halos}
                    tensors = {i for i, value in enumerate(inputs) if shape_of(value)}
                    if not read or read != tensors:
                        return False
                    if any(ring.dimension in chain.moved for ring in reading.rings):
                        return True  # Its ops alone would gather.
                shares_a_halo = any(len(halo.reads) > 1 for halo in reading.halos)
                return len(moves) > 1 and (is_composed or shares_a_halo) and _lines_up(reading)

            return chain_rule(chain, is_worth_it, self._rings(last.results[0], inputs)), ports
        if window.name == POOL_GRADIENT:
            crops = {} if window is last else self._crops(last)
            return pool_gradient_rule(window, chain, crops), ports
        description = describe(window)
        assert isinstance(description, Window)
        rule = window_rule(window, description, chain) if description.encode else None
        return rule if rule and _covers_its_input(rule, window) else None, ports

    def _own(self, found: _Found) -> bool:
        """Copies the ops that others use too. Returns whether there were any."""
        copies: dict[Operation, Operation] = {}
        for op, uses in found.items():
            if uses and op.results[0].uses.get_length() > len(uses):
                assert op.parent is not None
                op.parent.insert_op_after(copy := op.clone(), op)
                copies[op], self.order[copy] = copy, self.order[op] + 1 / (2 + len(self.order))
                self.shifted.update([copy] if op in self.shifted else [])
                for user, i in uses:
                    copies.get(user, user).operands[i] = copy.results[0]
        return bool(copies)

    def _cut_off_unread(self, found: _Found, rule: Rule, ports: list[list[Use]]) -> bool:
        """An input that is cropped away whole needs no work. Returns whether there was one."""
        if any(self.layers(op) is None for op in found):
            return False
        read = {halo.operand for halo in rule.exchanges if isinstance(halo, Halo)}
        data = (uses for i, uses in enumerate(ports) if i not in read)
        unread = [use for uses in data for use in uses if use[1] in self._data(use[0])]
        for user, i in unread:
            old = user.operands[i]
            Rewriter.insert_op(blank := EmptyOp([], old.type), InsertPoint.before(user))
            blank.location = user.location
            user.operands[i] = blank.tensor
            self.order[blank] = self.order[user] - 1 / (2 + len(self.order)) ** 2
            erase_behind([old], user.parent)
        return bool(unread)

    def chains(self) -> Iterator[tuple[Operation, Rule, Absorbed]]:
        absorbed: set[Operation] = set()
        for last in reversed(list(self.order)):
            if last in absorbed or not last.parent or len(found := self._candidate(last)) < 2:
                continue
            try:
                rule, ports = self._rule(found)
                if rule is not None and self._own(found):
                    rule, ports = self._rule(found := self._candidate(last))
                if rule is not None and self._cut_off_unread(found, rule, ports):
                    rule, ports = self._rule(found := self._candidate(last))
            except NoChain:
                continue
            if rule is not None:
                absorbed.update(found)
                numbers = {op: number for number, op in enumerate(found)}
                places = [
                    tuple((numbers[op], i) for op, i in uses) for uses in (*found.values(), *ports)
                ]
                links = tuple(uses[0] for uses in places[1 : len(found)])
                yield last, rule, Absorbed(links, tuple(places[len(found) :]))
