import pytest
import simulated_h100
import torch  # noqa: F401 (importing it starts any simulation)

from moerl.errors import InputError
from moerl.runtime import machine


def slow(*values):
    """A case that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def skip_if_triton_miscompiles():
    """For a test of a recurrent layer's gradients on a GPU."""
    try:
        machine.require_sound_triton()
    except InputError as error:
        pytest.skip(str(error))


ON_SIMULATED_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not simulated_h100.is_active(), reason="only --simulated-gpu can show this"),
]
