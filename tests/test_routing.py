import itertools

import numpy as np
import pytest

from moerl.errors import RunError
from moerl.routing import checked_routes

GOOD = np.tile(np.array([5, 2]), (4, 3, 1))


def with_row(row):
    routes = GOOD.copy()
    routes[2, 1] = row
    return routes


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (np.zeros_like(GOOD), "bypassing route capture"),
        (GOOD[:3], "every token but the last"),
        (np.concatenate([GOOD, GOOD[:1]]), "every token but the last"),
        (GOOD[:, :2], "every layer"),
        (GOOD.astype(float), "expected integers"),
        (with_row([8, 1]), r"outside 0..7: token 2, layer 1 has \[8, 1\]"),
        (with_row([-1, 1]), "outside 0..7"),
        (with_row([3, 3]), "repeat an expert: token 2, layer 1"),
    ],
)
def test_malformed_routes_are_an_error(routes, message):
    with pytest.raises(RunError, match=message):
        checked_routes(routes, (4, 3, 2), experts=8)


@pytest.mark.parametrize("experts", [8, 256, 384])
def test_good_routes_survive_their_compact_dtype(experts):
    routes = with_row([experts - 1, 0])
    compact = checked_routes(routes, (4, 3, 2), experts)
    assert np.array_equal(compact, routes) and compact.itemsize == (2 if experts > 256 else 1)


def test_a_repeat_is_found_between_any_two_of_eight_experts_late_in_a_long_response():
    for first, second in itertools.combinations(range(8), 2):
        routes = np.tile(np.arange(8, dtype=np.uint8), (700, 48, 1))
        routes[699, 47, second] = first
        with pytest.raises(RunError, match="repeat an expert: token 699, layer 47"):
            checked_routes(routes, routes.shape, experts=128)
