"""A listing's items in a new order, in which some collectives run as one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mesh_dialect.cost.fusion import fuse
from mesh_dialect.cost.listing import INDEX, Buffer, Extent, Item, Listing, called_listings

Bundle = tuple[Item, ...]
"""Collectives that run as one. Each member stands later too, where its result is unpacked."""
Sequences = Mapping[Listing, Sequence[Item | Bundle]]
"""For the functions and bodies that change."""


class BundleFragments(NamedTuple):
    sending: Listing
    """It takes the operand of each member, and gives one result."""
    unpacking: Sequence[Listing]
    """For each member, from that result to its own."""


def completed(listing: Listing, stored: Sequence[Item | Bundle]) -> list[Item | Bundle]:
    """`stored` with the other items, each just ahead of its first reader.

    So nothing waits for a collective earlier than it must.
    """
    pending = {item: number for number, item in enumerate(listing.items)}
    sequence: list[Item | Bundle] = []

    def add_behind(readers: Iterable[Item]) -> None:
        found = {}
        stack = list(readers)
        while stack:
            reader = stack.pop()
            for buffer in (*reader.operands, *reader.captured):
                if (producer := buffer.producer) is not None and producer in pending:
                    found[producer] = pending.pop(producer)
                    stack.append(producer)
        sequence.extend(sorted(found, key=found.__getitem__))

    for entry in stored[:-1]:
        if isinstance(entry, Item):
            del pending[entry]
        add_behind([entry] if isinstance(entry, Item) else entry)
        sequence.append(entry)
    return [*sequence, *pending]


def rearranged(
    entry: Listing, sequences: Sequences, fragments: Callable[[Bundle], BundleFragments]
) -> Listing:
    """The listing that the code will have once `sequences` are written."""
    copier = _Copier(sequences, fragments)
    for function in called_listings(entry, {}):
        copier.add_function(function)
    return copier.functions[entry]


class _Copier:
    def __init__(
        self, sequences: Sequences, fragments: Callable[[Bundle], BundleFragments]
    ) -> None:
        self.functions: dict[Listing, Listing] = {}
        self._sequences = sequences
        self._fragments = fragments
        self._buffers: dict[Buffer, Buffer] = {INDEX: INDEX}
        self._packed: dict[Item, tuple[Listing, list[Buffer]]] = {}
        """For each member of a bundle, how it is unpacked and from what."""

    def add_function(self, function: Listing) -> None:
        """After its callees."""
        changes = function in self._sequences or any(map(self._changes, function.walk()))
        self.functions[function] = self._copy(function) if changes else function

    def _changes(self, item: Item) -> bool:
        if item.callee is not None:
            return self.functions[item.callee] is not item.callee
        return any(body in self._sequences for body in item.bodies)

    def _own(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        return [self._buffers[buffer] for buffer in buffers]

    def _copy(self, old: Listing) -> Listing:
        new = Listing()
        for argument in old.arguments:
            self._buffers[argument] = new.add_argument(Extent(argument.size, argument.is_scalar))
        for entry in self._sequences.get(old, old.items):
            if isinstance(entry, Item):
                self._buffers.update(zip(entry.results, self._add(new, entry), strict=True))
            else:
                self._add_bundle(new, entry)
        new.kept = frozenset(self._own(old.kept))
        return fuse(new)

    def _add_bundle(self, new: Listing, bundle: Bundle) -> None:
        sending, unpacking = self._fragments(bundle)
        operands = self._own(member.operands[0] for member in bundle)
        packed = new.paste(sending, operands, bundle[0].origin)
        for member, own in zip(bundle, unpacking, strict=True):
            self._packed[member] = own, packed

    def _add(self, new: Listing, old: Item) -> Sequence[Buffer]:
        if old in self._packed:
            return new.paste(*self._packed[old], old.origin)
        operands = self._own(old.operands)
        if old.flow is not None:
            bodies = [self._copy(body) for body in old.bodies]
            return new.add_flow(old.origin, old.work, operands, old.flow, bodies).results
        item = new.add(old.origin, old.work, operands)
        item.captured = self._own(old.captured)
        item.callee = old.callee and self.functions[old.callee]
        return item.results
