"""What `mesh-schedule` makes of a listing: its small collectives joined, and then its order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf

from mesh_dialect.cost.buffers import Memory, Usage
from mesh_dialect.cost.bundling import bundles_in
from mesh_dialect.cost.listing import Item, Listing, called_listings
from mesh_dialect.cost.ordering import Orderer
from mesh_dialect.cost.scheduler import StepTime
from mesh_dialect.cost.sequences import Bundle, BundleFragments, Sequences, rearranged
from mesh_dialect.machine.machine import Machine


class Arranger:
    def __init__(
        self,
        machine: Machine,
        fragments: Callable[[Bundle], BundleFragments],
        given_up: frozenset[int] | None,
        memory: Memory | None = None,
    ) -> None:
        """`given_up` has the arguments that a function may overwrite, or is None for a callee."""
        self.machine = machine
        self.fragments = fragments
        self._given_up = given_up
        self._memory = memory or Memory()

    def usages(self, entry: Listing) -> list[Usage]:
        if self._given_up is None:
            return self._usages_when_called(entry)
        return [self._memory.usage(entry, self._given_up)]

    def _usages_when_called(self, callee: Listing) -> list[Usage]:
        """A call may or may not be the last to read its operands."""
        return [self._memory.of_callee(callee), self._memory.usage(callee, frozenset())]

    def ordered(self, entry: Listing, headroom: float) -> "Arrangement":
        """The peak may grow by `headroom`."""
        room = self._room(entry, headroom) if self.machine.overlap else {}
        orderer = Orderer(self.machine, room)
        return Arrangement(self, {}, entry, orderer.step(entry), orderer.sequences, headroom)

    def arranged(self, entry: Listing, headroom: float) -> "Arrangement":
        """With bundles, if they fit and make the step faster."""
        plain = self.ordered(entry, headroom)
        bundles = bundles_in(entry, self.machine)
        if not bundles:
            return plain
        bundled = rearranged(entry, bundles, self.fragments)
        pairs = zip(self.usages(bundled), self.usages(entry), strict=True)
        growth = max(new.peak - old.peak for new, old in pairs)
        if growth > headroom:
            return plain
        joined = self.ordered(bundled, headroom - growth)
        joined.bundles = bundles
        return joined if joined.step.seconds < plain.step.seconds else plain

    def _room(self, entry: Listing, headroom: float) -> dict[Item, float]:
        """How many more bytes may be held at each item of the functions that communicate."""
        functions = called_listings(entry, {})
        sending = set()
        for function in functions:
            if any(item.work.send or item.callee in sending for item in function.walk()):
                sending.add(function)
        room: dict[Item, float] = {}
        at_peak = {entry: headroom}
        for function in filter(sending.__contains__, reversed(functions)):
            is_entry = function is entry
            for usage in self.usages(entry) if is_entry else self._usages_when_called(function):
                ceiling = usage.peak + at_peak[function]
                for item, held in usage.live.items():
                    room[item] = min(room.get(item, inf), ceiling - held)
            for item in function.walk():
                if item.callee is not None:
                    at_peak[item.callee] = min(at_peak.get(item.callee, inf), room[item])
        return room


@dataclass
class Arrangement:
    arranger: Arranger
    bundles: Sequences
    """For the listing as it was."""
    bundled: Listing
    step: StepTime
    order: Sequences
    """For `bundled`."""
    headroom: float
    """By how much that order may raise the peak."""

    @cached_property
    def peak_bytes(self) -> int:
        final = rearranged(self.bundled, self.order, self.arranger.fragments)
        return max(usage.peak for usage in self.arranger.usages(final))
