import functools
import gc
import logging
import os
import signal
import sys
from pathlib import Path

import pytest
import simulated_h100

pytest.register_assert_rewrite("tests.support.loss_terms")

# A test that uses one of these, even through another fixture, is left out of `make test-unit`.
INTEGRATION_FIXTURES = {"ranks", "served", "tiny_job", "bubblewrap"}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests marked gpu, and only those, on the GPU")
    parser.addoption("--simulated-gpu", action="store_true", help="the same on two simulated H100s of 8 GiB")


def pytest_configure(config):
    # Before torch is imported: a process uses Megatron either on a CPU or on a GPU.
    if config.getoption("--gpu") or config.getoption("--simulated-gpu"):
        config.option.markexpr = f"gpu and ({config.option.markexpr or 'gpu'})"
        if config.getoption("--simulated-gpu"):
            _simulate_gpus()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # ranks and servers outnumber the cores
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or jobs inherit a background shell's deafness
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def _simulate_gpus():
    if simulated_h100.obstacle() is None and simulated_h100.VARIABLE not in os.environ:  # or a parent has done it
        simulation = simulated_h100.Simulation(gpus=2, gib=8)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(simulation.environment())
        simulation.install()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") or not INTEGRATION_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.integration)


def pytest_runtest_setup(item):
    if item.config.getoption("--simulated-gpu") and (reason := simulated_h100.obstacle()):
        pytest.skip(reason)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch, Megatron and transformers


@pytest.fixture(scope="session")
def shared_file():
    """Finds public data and reference values, which are not part of the project."""
    root = Path(os.environ.get("MOERL_TEST_DATA", Path(__file__).parents[2] / "shared"))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"{name} is not under MOERL_TEST_DATA ({root})")
        return root / name

    return find


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(name) is the folder of one of `support.models.VARIANTS`. Treat it as read-only."""
    from tests.support import models

    return functools.cache(lambda name="qwen": models.save_variant(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """ranks(n).run(function, ...) calls it on n real Megatron ranks. One rank is this process."""
    from tests.support.ranks import RankPools

    pools = RankPools(tmp_path_factory)
    yield pools.get
    pools.close()


@pytest.fixture
def moerl(monkeypatch, capsys):
    """moerl(*arguments) runs the command in this process, and returns its status, stdout and stderr."""
    from moerl.cli import main

    monkeypatch.setattr("signal.signal", lambda *_: None)
    # A nemo-run experiment in an earlier test leaves a handler that prints every library's log to stdout.
    monkeypatch.setattr(
        logging.root, "handlers", [kept for kept in logging.root.handlers if "rich" not in type(kept).__module__]
    )

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moerl", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def tiny_job(tiny_model, tmp_path):
    """tiny_job(...) lays out a `support.jobs.TinyJob`, and stops it if the test does not."""
    from tests.support.jobs import TinyJob

    jobs = []

    def create(engine="transformers", variant="qwen"):
        jobs.append(TinyJob(tmp_path / f"job {len(jobs)}", tiny_model(variant), engine))
        return jobs[-1]

    yield create
    for job in jobs:
        job.stop()


@pytest.fixture(scope="session")
def pool():
    from moerl.isolation.pool import WorkerPool

    with WorkerPool(2, seconds=60) as workers:
        yield workers


@pytest.fixture(scope="session")
def bubblewrap():
    from moerl.config.task import SandboxConfig
    from moerl.errors import InputError
    from moerl.isolation.sandbox import Sandbox

    try:
        return Sandbox(SandboxConfig())
    except InputError as error:
        pytest.skip(str(error))
