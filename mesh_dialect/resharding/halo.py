"""What neighbours exchange when the tiles of an uneven dimension change their length."""

from mesh_dialect.sharding.tiles import ceil_div


def last_owner(size: int, length: int) -> int:
    """The last device whose tile of `length` holds more than padding."""
    return max(ceil_div(size, length) - 1, 0) if length else 0


def halo_width(size: int, old: int, new: int) -> int:
    """The most rows that a device lacks: before its tile if tiles shrink, after it if they grow."""
    last = last_owner(size, new)
    if new <= old:
        return last * (old - new)
    return max(last * (new - old), size - (last + 1) * old, 0)
