"""What neighbours exchange when the tiles along a dimension move or change their length."""

from functools import lru_cache
from typing import NamedTuple

from mesh_dialect.sharding.tiles import ceil_div


class Halo(NamedTuple):
    """How the device k gets the rows `k * new + shift` onward from tiles of `old` rows."""

    old: int
    new: int
    shift: int
    length: int
    """The rows that a device gets. Sliding windows make it differ from `new`."""
    before: int
    """The most rows that a device lacks ahead of its own."""
    after: int
    first: int
    """The first device that needs more than padding."""
    last: int

    @property
    def rows(self) -> int:
        return self.before + self.after

    @property
    def hops(self) -> int:
        """A halo wider than a tile comes from several devices."""
        return sum(ceil_div(rows, self.old) for rows in (self.before, self.after) if rows)


@lru_cache(maxsize=4096)
def halo(old_size: int, old: int, new_size: int, new: int, shift: int = 0, extra: int = 0) -> Halo:
    """For a tensor of `new_size` rows whose row i is row `i + shift` of one with `old_size`.

    Each new tile, and so the tensor, goes on for `extra` rows more.
    """
    start, stop, length = max(shift, 0), min(old_size, new_size + extra + shift), new + extra
    nothing = Halo(old, new, shift, length, 0, 0, 0, 0)
    if start >= stop:
        return nothing
    first = max((start - shift - length) // new + 1, 0)
    last = min(stop - shift - 1, new_size - 1) // new
    if first > last:
        return nothing
    # Between the devices that reach past an end, what a device lacks is linear in k.
    turns = first, last, (start - shift) // new, (stop - shift - length) // new
    ends = {min(max(k + step, first), last) for k in turns for step in (0, 1)}
    before = max(k * old - max(k * new + shift, start) for k in ends)
    after = max(min(k * new + shift + length, stop) - (k + 1) * old for k in ends)
    return Halo(old, new, shift, length, max(before, 0), max(after, 0), first, last)
