import functools
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="package")
def served(tiny_model, tmp_path_factory):
    """served(variant) is a real server, its model's spec and its log."""
    # Not at the top: pytest may read this file before the simulated GPUs, which must precede torch, are installed.
    from moerl.models.spec import ModelSpec
    from moerl.supervisor.processes import Children
    from tests.support.servers import SERVED, start_server

    @functools.cache
    def start(variant):
        spec, scratch = ModelSpec.read(tiny_model(variant)), tmp_path_factory.mktemp("vllm")
        server = start_server(spec, SERVED[variant], stack.enter_context(Children(scratch)), scratch)
        return server, spec, scratch / "vllm.log"

    with ExitStack() as stack:
        yield start
