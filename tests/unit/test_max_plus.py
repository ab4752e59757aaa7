from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_dialect.cost import max_plus

_ROW = st.lists(st.sampled_from([-inf, 0.0, 1.0, 2.5, 7.0]), min_size=3, max_size=3)


@settings(derandomize=True, max_examples=40)
@given(st.lists(_ROW, min_size=3, max_size=3), st.integers(0, 60), st.integers(1, 3))
def test_both_ways_to_many_trips_give_what_each_trip_in_turn_does(trip, trips, width):
    start = [own[:width] for own in max_plus.unit_vectors(3)]
    clocks = start
    for _ in range(trips):
        clocks = [max_plus.latest(map(max_plus.later_by, clocks, row)) for row in trip]
    assert max_plus.after_trips(trip, start, trips) == clocks
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(max_plus, "_MOST_SUMS_IN_PYTHON", -1)
        assert max_plus.after_trips(trip, start, trips) == clocks
