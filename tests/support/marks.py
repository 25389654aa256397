import pytest


def slow(*values):
    """A case that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
