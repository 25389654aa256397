import pytest
import simulated_h100
import torch  # noqa: F401 (importing it starts any simulation)


def slow(*values):
    """A case that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


ON_SIMULATED_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not simulated_h100.is_active(), reason="only --simulated-gpu can show this"),
]
