"""Finding the chains of movements that are planned as one op, together with their last op.

That op *absorbs* the others: they get no sharding of their own. Every pass finds the same chains
again, since what lies outside one is set apart by an annotation, or by having shardings.
"""

from collections.abc import Callable, Container, Iterator, Sequence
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
from mesh_dialect.descriptions.registry import describe, kind_of
from mesh_dialect.dialects.linalg.structured import indexing_maps
from mesh_dialect.dialects.shortcuts import operands_in, ops_of, users_of
from mesh_dialect.ir.regions import captured_values
from mesh_dialect.ir.shardings import SHARDINGS
from mesh_dialect.ir.types import is_dynamic, is_tensor, known_product, shape_of
from mesh_dialect.rules.borders import border_layers
from mesh_dialect.rules.chains import Chain, Reading, chain_rule
from mesh_dialect.rules.halo import Halo
from mesh_dialect.rules.layers import Layers, layers_of
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.pool_gradients import POOL_GRADIENT, pool_gradient_rule
from mesh_dialect.rules.registry import Constants, has_users_rule
from mesh_dialect.rules.rolls import roll_rule, rolled_dimension
from mesh_dialect.rules.rows import NoChain, Run
from mesh_dialect.rules.rule import Rule
from mesh_dialect.rules.tails import Stretches, tail_rule
from mesh_dialect.rules.views import Views
from mesh_dialect.rules.windows import window_rule
from mesh_dialect.solver.chain_merits import Reads, covers_its_input, ends_like_its_input, lines_up

if TYPE_CHECKING:
    from mesh_dialect.rules.rings import Ring
    from mesh_dialect.rules.size_proofs import SizeProofs
    from mesh_dialect.rules.size_sums import Lag, SizeSums, Sum

_MOST_OPS = 800
"""Enough for a `linalg.generic` that reads 9 x 9 x 9 slices."""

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
    return issubclass(kind_of(op), (Movement, Gather, Scatter)) or op.name == "builtin.unregistered"


def _has_unknown_size(op: Operation) -> bool:
    return is_dynamic(op.results) or is_dynamic(op.operands)


def _is_window(op: Operation) -> bool:
    is_window = op.name == POOL_GRADIENT or isinstance(describe(op), Window)
    captures = op.regions and any(map(is_tensor, captured_values(op)))
    is_plain = len(op.results) == 1 and not captures and not is_dynamic(op.operands)
    return is_window and is_plain and not has_users_rule(op)


def _writes(op: Operation) -> bool:
    return isinstance(describe(op), Update | Scatter | Pad | Concat)


def _is_shared(op: Operation, uses: list[Use]) -> bool:
    """Whether its result has other uses than those of a chain, which it does not end."""
    return bool(uses) and op.results[0].uses.get_length() > len(uses)


def _elements(op: Operation) -> int:
    return sum(known_product(shape_of(result)) for result in op.results)


def _is_most(run: "Run | Lag", size: int) -> bool:
    return isinstance(run, Run) and 2 * len(run.source) > size


def _skips_rows(layers: Layers | None) -> bool:
    runs = (run for layer in layers.layers for run in layer.runs) if layers else ()
    return any(isinstance(run, Run) and abs(run.source.step) > 1 for run in runs)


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
        self._reached: list[Operation] = []
        """All that may be part of a chain, or end one."""
        for op in self.order:
            follows = not self.shifted.isdisjoint([value.owner for value in operands_in(op)])
            if follows or _may_move(op):
                self._reached.append(op)
                if self._is_free(op) and self._shifts(op, self.shifted):
                    self.shifted.add(op)

    def _shifts(self, op: Operation, earlier: Container[Operation | Block]) -> bool:
        """Whether `op` moves rows, or follows one of the `earlier` ops that do."""
        if (layers := self.layers(op)) is None:
            return False
        if layers.is_pointwise or not isinstance(describe(op), Update | Scatter):
            follows = any(value.owner in earlier for value in op.operands)
            moves = not layers.is_pointwise or bool(layers.moved(op))
            return follows or (moves and _may_move(op))
        # An update counts if it pads: with a large piece on a splat, or with more on the like.
        table, *pieces = layers.layers
        under = op.operands[table.operand].owner
        if _has_unknown_size(op) or not isinstance(under, Operation):
            return False
        if isinstance(under, EmptyOp) and not any(map(_writes, users_of(op))):
            return False  # A stencil stores its result so, and its chain ends there.
        if under in earlier and isinstance(describe(under), Update | Scatter):
            return True
        sizes = static_shape(op.results[0])
        is_large = any(all(map(_is_most, piece.runs, sizes)) for piece in pieces)
        return is_large and self._is_uniform(under)

    @cached_property
    def _has_windows(self) -> bool:
        """Only then is it worth looking for one ahead of each chain."""
        sources = {value.owner for op in self._reached for value in op.operands} - self.shifted
        return any(map(self._is_behind_window, sources))

    def _is_behind_window(self, op: Operation | Block) -> bool:
        if not isinstance(op, Operation) or not self._is_free(op):
            return False
        if (layers := self.layers(op)) is None:
            return _is_window(op)
        is_reshape = not layers.is_pointwise and not layers.moved(op)
        return is_reshape and self._is_behind_window(op.operands[0].owner)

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
                own = layers_of(op, self.constants)
                self._layers[op] = own or border_layers(op, self.constants)
        return self._layers[op]

    def _is_free(self, op: Operation | Block) -> bool:
        return op in self.order and isinstance(op, Operation) and SHARDINGS not in op.attributes

    def _is_uniform(self, op: Operation | Block, depth: int = 4) -> bool:
        """Whether all elements of its result are the same, so that it can take any shape."""
        if not depth or not isinstance(op, Operation) or not self._is_free(op):
            return False
        layers = self.layers(op)
        if layers is None or layers.is_positional:
            return False
        if not all(self._is_uniform(op.operands[i].owner, depth - 1) for i in self._data(op)):
            return False
        if layers.is_pointwise:
            return not layers.moved(op)
        return op in self.shifted and isinstance(describe(op), Slice)

    def _data(self, op: Operation) -> list[int]:
        layers = self.layers(op)
        return list(dict.fromkeys(layer.operand for layer in layers.layers)) if layers else [0]

    def _takes(self, op: Operation, is_alone: bool, is_needed_once: bool) -> bool:
        """A movement may be copied into the chain. Other ops must feed nothing else."""
        layers = self.layers(op)
        assert layers is not None
        if layers.is_pointwise:
            return is_alone and is_needed_once
        # A copy would send every tile a second time.
        return is_alone or not isinstance(describe(op), Reverse | Scatter)

    def _behind(self, start: Operation, allowed: Container[Operation]) -> _Found:
        """Takes splats, and those of `allowed` that it can."""
        found: _Found = {}
        uses: _Found = {start: []}
        pending = [(-self.order[start], start)]
        takes_unknown_sizes = is_dynamic(start.results)
        first = self.layers(start)
        # These take each row of their operands once, whatever lies behind those.
        computing = {start} if first and (first.is_pointwise or _writes(start)) else set()
        copied: set[Operation] = set()
        views = Views()
        reads = {start: Reads(frozenset([(0,) * len(shape_of(start.results[0]))]))}
        while pending:
            _, op = heappop(pending)
            if op is not start and not takes_unknown_sizes and _has_unknown_size(op):
                continue
            if op is not start and not self._is_uniform(op):
                is_computing = computing >= dict(uses[op]).keys()
                # What has the result's size has good tiles of its own, and is not computed again.
                has_other_size = _elements(op) != _elements(start)
                is_once = is_computing or bool(first and has_other_size and reads[op].is_once)
                is_alone = not _is_shared(op, uses[op]) and copied.isdisjoint(dict(uses[op]))
                if op not in allowed or not self._takes(op, is_alone, is_once):
                    continue
                is_cropped = any(isinstance(describe(user), Slice) for user, _ in uses[op])
                if first is None and not is_cropped and _skips_rows(self.layers(op)):
                    continue  # The window's halo would include the rows between.
                if not is_alone:
                    copied.add(op)
            if (layers := self.layers(op)) is not None:
                is_seen_otherwise = any(layer.shape for layer in layers.layers)
                if takes_unknown_sizes and is_seen_otherwise:
                    continue
                if (layers := views.of(op, layers)) is None:
                    continue
                if layers.is_pointwise and computing >= dict(uses[op]).keys():
                    computing.add(op)
            found[op] = uses[op]
            if len(found) > _MOST_OPS:
                return {}
            for i in self._data(op):
                if isinstance(source := op.operands[i].owner, Operation) and self._is_free(source):
                    if source not in uses:
                        heappush(pending, (-self.order[source], source))
                        reads[source] = Reads(frozenset())
                    uses.setdefault(source, []).append((op, i))
            for layer in layers.layers if layers else ():
                source = op.operands[layer.operand].owner
                if layers and isinstance(source, Operation) and source in reads:
                    reads[source] = reads[source].joined(reads[op].through(op, layers, layer))
        return found

    def _fed(self, last: Operation) -> tuple[_Found, set[Operation]]:
        """The chain without the ops that its own movements do not feed, and all that they feed."""
        allowed = self.shifted
        while True:
            found = self._behind(last, allowed)
            fed: set[Operation] = set()
            for op in reversed(found):
                if self._shifts(op, fed):
                    fed.add(op)
            if all(op in fed or op is last or self._is_uniform(op) for op in found):
                return found, fed
            allowed = fed

    def _candidate(self, last: Operation) -> _Found:
        owners = [value.owner for value in operands_in(last)]
        first = owners[0] if owners else None
        if isinstance(first, Operation) and first in self.shifted and self._roll(last) is not None:
            return {last: [], first: [(last, 0)]}
        sources = self.shifted.intersection(owners)
        # Alone, an update such as that of a boundary could not split a `?`.
        is_boundary = last.name == "tensor.insert_slice" and is_dynamic(last.results)
        if not sources and not is_boundary and not _may_move(last):
            return {}
        if (layers := self.layers(last)) is None:
            return self._fed(last)[0] if first in sources and _is_window(last) else {}
        if not layers.is_pointwise:
            return self._fed(last)[0] if _may_move(last) else {}
        if not sources or (len(sources) < 2 and not layers.moved(last)):
            return {}
        # A stencil ends where its terms meet.
        found, fed = self._fed(last)
        return found if len(sources & fed) > 1 or layers.moved(last) else {}

    def _from_window(self, last: Operation) -> _Found:
        """The candidate, with the window that makes its only input, and what lies ahead of that."""
        found = self._candidate(last)
        if not found or is_dynamic(last.results) or not all(map(self.layers, found)):
            return {}
        if any(_is_shared(op, uses) and not self._is_uniform(op) for op, uses in found.items()):
            return {}  # A copy would need the window's own result.
        while len(uses := self._reads_from_outside(found)) == 1:
            ((value, own),) = uses.items()
            op = value.owner
            if not isinstance(op, Operation) or not self._is_free(op) or _has_unknown_size(op):
                break
            if _is_shared(op, own):
                break
            if (layers := self.layers(op)) is None:
                ahead = self._fed(op)[0] if _is_window(op) else {}
                return found | ahead | {op: own} if ahead and found.keys().isdisjoint(ahead) else {}
            if layers.is_pointwise or layers.moved(op):
                break
            found[op] = own  # A reshape.
        return {}

    def _reads_from_outside(self, found: _Found) -> dict[SSAValue, list[Use]]:
        uses: dict[SSAValue, list[Use]] = {}
        for op in found:
            for i in self._data(op):
                if op.operands[i].owner not in found:
                    uses.setdefault(op.operands[i], []).append((op, i))
        return uses

    def _roll(self, op: Operation) -> int | None:
        return None if has_users_rule(op) or self.layers(op) else rolled_dimension(op)

    def _chain(self, ops: Sequence[Operation], inputs: Sequence[SSAValue]) -> Chain:
        """`ops` go from the last backwards."""
        views = Views()
        seen = {}
        for op in ops:
            if (layers := views.of(op, self.layers(op) or Layers([]))) is None:
                raise NoChain
            seen[op] = layers
        return Chain(inputs, self.constants, dict(reversed(seen.items())))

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
        if len(found) < 2:
            return None, []
        last = next(iter(found))
        window = next((op for op in found if self.layers(op) is None), None)
        if not (ports := self._ports(found, window)):
            return None, ports
        inputs = [user.operands[i] for (user, i), *_ in ports]
        if (d := self._roll(last)) is not None:
            return roll_rule(last, d, inputs), ports
        ops = list(found)
        if window is None:
            chain = self._chain(ops, inputs)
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
                return len(moves) > 1 and (is_composed or shares_a_halo) and lines_up(reading)

            return chain_rule(chain, is_worth_it, self._rings(last.results[0], inputs)), ports
        place = ops.index(window)
        head = self._chain(ops[place + 1 :], inputs)
        description = describe(window)

        def stretched(stretches: Stretches) -> Rule | None:
            if not isinstance(description, Window):
                return pool_gradient_rule(window, head, stretches)
            return window_rule(window, description, head, stretches) if description.encode else None

        rule = stretched({})
        is_pool_gradient = window.name == POOL_GRADIENT
        if rule is None or not (is_pool_gradient or covers_its_input(rule, window)):
            return None, ports
        if window is last:
            return rule, ports
        tail = self._chain(ops[:place], [*inputs, window.results[0]])
        if not is_pool_gradient and not ends_like_its_input(rule, window, tail):
            return None, ports
        return tail_rule(window, tail, rule, stretched), ports

    def _own(self, found: _Found) -> bool:
        """Copies the ops that others use too. Returns whether there were any."""
        copies: dict[Operation, Operation] = {}
        for op, uses in found.items():
            if _is_shared(op, uses):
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

    def _planned(
        self, last: Operation, candidate: Callable[[Operation], _Found]
    ) -> tuple[_Found, Rule, list[list[Use]]] | None:
        try:
            rule, ports = self._rule(found := candidate(last))
            if rule is not None and self._own(found):
                rule, ports = self._rule(found := candidate(last))
            if rule is not None and self._cut_off_unread(found, rule, ports):
                rule, ports = self._rule(found := candidate(last))
        except NoChain:
            return None
        return rule and (found, rule, ports)

    def chains(self) -> Iterator[tuple[Operation, Rule, Absorbed]]:
        absorbed: set[Operation] = set()
        for last in reversed(self._reached):
            if last in absorbed or not last.parent:
                continue
            planned = self._planned(last, self._from_window) if self._has_windows else None
            if planned := planned or self._planned(last, self._candidate):
                found, rule, ports = planned
                absorbed.update(found)
                numbers = {op: number for number, op in enumerate(found)}
                places = [
                    tuple((numbers[op], i) for op, i in uses) for uses in (*found.values(), *ports)
                ]
                links = tuple(uses[0] for uses in places[1 : len(found)])
                yield last, rule, Absorbed(links, tuple(places[len(found) :]))
