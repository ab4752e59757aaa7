"""The max-plus algebra, in which a trip of a loop is a matrix that maps clocks to clocks."""

from collections.abc import Iterable
from math import inf
from operator import add

Vector = list[float]

_MOST_SUMS_IN_PYTHON = 500_000
"""More take longer than importing NumPy does."""


def unit_vectors(size: int) -> list[Vector]:
    return [[0.0 if i == j else -inf for j in range(size)] for i in range(size)]


def latest(vectors: Iterable[Vector]) -> Vector:
    return [*map(max, zip(*vectors, strict=True))]


def later_by(vector: Vector, seconds: float) -> Vector:
    return [time + seconds for time in vector]


def after_trips(trip: list[Vector], clocks: list[Vector], trips: int) -> list[Vector]:
    """A trip sets clock i to the latest of all `clocks[j] + trip[i][j]`."""
    if trips * len(trip) ** 2 * len(clocks[0]) > _MOST_SUMS_IN_PYTHON:
        return _by_squaring(trip, clocks, trips)
    columns = [*zip(*clocks, strict=True)]
    for _ in range(trips):
        columns = [[max(map(add, row, column)) for row in trip] for column in columns]
    return [*map(list, zip(*columns, strict=True))]


def _by_squaring(trip: list[Vector], clocks: list[Vector], trips: int) -> list[Vector]:
    import numpy as np

    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if right.shape[1] == 1:
            return (left + right.T).max(1, keepdims=True)
        return np.stack([(row[:, None] + right).max(0) for row in left])

    power = np.array(trip)
    times = np.array(clocks)
    while trips * times.size > 2 * power.size:  # Below that, squaring costs more than it saves.
        if trips % 2:
            times = product(power, times)
        power = product(power, power)
        trips //= 2
    for _ in range(trips):
        times = product(power, times)
    return times.tolist()
