"""What all kernels of one run share: a cache, and the values that regions can see."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import SSAValue

Values = Mapping[SSAValue, np.ndarray]
_Key = TypeVar("_Key")
_T = TypeVar("_T")


@dataclass
class _Session:
    cache: dict[tuple[object, object], Any] = field(default_factory=dict)
    scope: Values = field(default_factory=dict)
    """What the regions of the running op can see."""


_SESSION: ContextVar[_Session | None] = ContextVar("session", default=None)


@contextmanager
def session() -> Iterator[_Session]:
    """A span in which the IR does not change, and overflow and NaN raise no warning."""
    if current := _SESSION.get():
        yield current
        return
    current = _Session()
    token = _SESSION.set(current)
    try:
        with np.errstate(all="ignore"):
            yield current
    finally:
        _SESSION.reset(token)


def once_per_session(analyse: Callable[[_Key], _T]) -> Callable[[_Key], _T]:
    """Caches what `analyse` says of an op or block, for all devices and loop trips of a run."""

    @wraps(analyse)
    def cached(key: _Key) -> _T:
        current = _SESSION.get()
        if current is None:
            return analyse(key)
        try:
            return current.cache[analyse, key]
        except KeyError:
            pass
        result = current.cache[analyse, key] = analyse(key)
        return result

    return cached
