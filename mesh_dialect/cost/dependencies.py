"""Which items of a listing must stay behind which."""

from collections.abc import Sequence

from mesh_dialect.cost.listing import Item, Listing


def stored_items(listing: Listing) -> list[Item]:
    """Those that are neither fused nor views. The others run wherever they are read."""
    return [item for item in listing.items if not item.is_free]


def needs_of(listing: Listing) -> list[set[int]]:
    """For each of the `stored_items`, the numbers of those whose results it reads."""
    behind: dict[Item | None, set[int]] = {}
    needs = []
    for item in listing.items:
        own: set[int] = set()
        for buffer in (*item.operands, *item.captured):
            if buffer.producer in behind:
                own |= behind[buffer.producer]
        if item.is_free:
            behind[item] = own
        else:
            behind[item] = {len(needs)}
            needs.append(own)
    return needs


def readers_of(needs: Sequence[set[int]]) -> list[list[int]]:
    readers: list[list[int]] = [[] for _ in needs]
    for number, own in enumerate(needs):
        for earlier in own:
            readers[earlier].append(number)
    return readers


def inner_listings(item: Item) -> Sequence[Listing]:
    return item.bodies if item.callee is None else [item.callee]


class Effects:
    """Nothing moves past an item with an effect, such as an assertion or a write to a buffer."""

    def __init__(self) -> None:
        self._within: dict[Listing, bool] = {}

    def of(self, item: Item) -> bool:
        if inner := inner_listings(item):
            return any(map(self._is_within, inner))
        return not item.work.is_pure

    def _is_within(self, listing: Listing) -> bool:
        if listing not in self._within:
            self._within[listing] = any(map(self.of, listing.items[:-1]))
        return self._within[listing]

    def fences(self, items: Sequence[Item]) -> list[int]:
        """For each of `items`, the number of the first from there on that has an effect."""
        fences = []
        fence = len(items) - 1
        for number in reversed(range(len(items))):
            if self.of(items[number]):
                fence = number
            fences.append(fence)
        return fences[::-1]
