"""An op whose text has a `loc(...)` keeps that, and also where it stands in the input."""

from xdsl.dialects.builtin import ArrayAttr, FusedLoc, LocationAttr, StringAttr
from xdsl.ir import Attribute

_MARK = StringAttr("read at")


def read_at(position: LocationAttr, written: LocationAttr) -> FusedLoc:
    """The position comes first, so that diagnostics point at it."""
    return FusedLoc(ArrayAttr((position, written)), _MARK)


def position_and_written(location: Attribute) -> tuple[Attribute, ...]:
    """The two parts of `read_at`. Any other location serves as both."""
    if isinstance(location, FusedLoc) and location.metadata is _MARK:
        assert isinstance(location.locations, ArrayAttr)
        return location.locations.data
    return location, location
