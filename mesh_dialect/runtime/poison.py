"""Values for padding and other undefined data, chosen to spoil whatever reads them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from mesh_dialect.runtime.guards import check_size
from mesh_dialect.runtime.numbers import is_float

_OTHER: ContextVar[bool] = ContextVar("other_poison", default=False)


@contextmanager
def other_poison() -> Iterator[None]:
    """Changes every poisoned element, to find out which results depend on one."""
    token = _OTHER.set(True)
    try:
        yield
    finally:
        _OTHER.reset(token)


def poison(shape: Sequence[int], dtype: np.dtype, phase: int = 0) -> np.ndarray:
    """NaN, or integers that take turns to be huge, zero and hugely negative.

    No one integer spoils a sum, a maximum, a minimum and a division alike. `phase` says where the
    turns start.
    """
    check_size(shape, dtype)
    if is_float(dtype):
        return np.broadcast_to(np.array(1 if _OTHER.get() else np.nan).astype(dtype), shape)
    if dtype.kind == "b":
        turns = np.array([True, False])
    else:
        limits = np.iinfo(dtype)
        turns = np.array([limits.max - 2, 0, limits.min + 5], dtype)
    # By the sum of the indices, so that the values change along every dimension.
    phase += _OTHER.get()
    turns = np.resize(np.roll(turns, -phase), sum(shape) + 1)
    return np.lib.stride_tricks.as_strided(
        turns, shape, (turns.itemsize,) * len(shape), writeable=False
    )
