"""What can be reached in a graph that a function describes."""

from collections.abc import Callable, Hashable, Iterable, KeysView
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)


def reached(
    starts: Iterable[_Node], neighbours: Callable[[_Node], Iterable[_Node]]
) -> KeysView[_Node]:
    """With the starts, in the order in which they are found."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        fresh = dict.fromkeys(node for node in neighbours(pending.pop()) if node not in found)
        found.update(fresh)
        pending += fresh
    return found.keys()
