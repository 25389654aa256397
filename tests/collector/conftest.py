import functools

import pytest

from tests.support.scripted import make_collector


@pytest.fixture
def collector(tiny_model, tmp_path, pool):
    return functools.partial(make_collector, tiny_model(), tmp_path, pool)
