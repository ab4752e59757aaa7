"""What neighbours exchange when the tiles along a dimension move or change their length."""

from functools import lru_cache
from typing import NamedTuple

from mesh_dialect.sharding.tiles import ceil_div


class Halo(NamedTuple):
    """How the device k gets the rows `k * new + shift` onward from tiles of `old` rows."""

    old: int
    new: int
    shift: int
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
def halo(old_size: int, old: int, new_size: int, new: int, shift: int = 0) -> Halo:
    """For a tensor of `new_size` rows whose row i is row `i + shift` of one with `old_size`."""
    start, stop = max(shift, 0), min(old_size, new_size + shift)
    if start >= stop:
        return Halo(old, new, shift, 0, 0, 0, 0)
    first, last = (start - shift) // new, (stop - 1 - shift) // new
    # Between the ends, what a device lacks is linear in k.
    ends = {first, min(first + 1, last), max(last - 1, first), last}
    before = max(k * old - max(k * new + shift, start) for k in ends)
    after = max(min((k + 1) * new + shift, stop) - (k + 1) * old for k in ends)
    return Halo(old, new, shift, max(before, 0), max(after, 0), first, last)
