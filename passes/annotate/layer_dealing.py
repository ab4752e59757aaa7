"""Dealing numbered layers out to the sub-meshes of a plan."""

import re
from collections.abc import Sequence
from itertools import groupby

from mesh_dialect.passes.annotate.naming import matches
from mesh_dialect.passes.annotate.runs import Run

NUMBER = "#"
"""In a pattern: the number of a layer."""


def layer_number(pattern: str, names: Sequence[str]) -> int | None:
    """The first whole number in one of `names` for which the `#` of `pattern` can stand."""
    before, _, after = pattern.partition(NUMBER)
    for name in names:
        for found in re.finditer("[0-9]+", name):
            if matches(before, [name[: found.start()]]) and matches(after, [name[found.end() :]]):
                return int(found[0])
    return None


def deal(layers: Sequence[int], meshes: Sequence[str], counts: Sequence[int]) -> dict[int, str]:
    """The mesh of each layer, in their order. Without `counts`, the first get any extra ones."""
    share, extra = divmod(len(layers), len(meshes))
    if not counts and not share:
        raise ValueError(f"there are {len(layers)} layers for {len(meshes)} meshes")
    counts = counts or [share + (i < extra) for i in range(len(meshes))]
    if sum(counts) != len(layers):
        raise ValueError(f"`layers` adds up to {sum(counts)}, but there are {len(layers)} layers")
    dealt = (mesh for mesh, count in zip(meshes, counts, strict=True) for _ in range(count))
    return dict(zip(sorted(layers), dealt, strict=True))


def runs_of(layers: int, meshes: Sequence[str], counts: Sequence[int]) -> tuple[Run, ...]:
    """As `deal`, for the rows of a stack."""
    dealt = deal(range(layers), meshes, counts)
    groups = ((mesh, [*rows]) for mesh, rows in groupby(dealt, dealt.__getitem__))
    return tuple(Run(range(rows[0], rows[-1] + 1), mesh) for mesh, rows in groups)
