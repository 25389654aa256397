"""Two nodes on loopback, each a `moerl train` of its own."""

import signal
import time

import psutil
import pytest

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.runtime.background import in_thread
from moerl.supervisor.cluster import follow
from moerl.supervisor.main import supervising
from tests.support.jobs import TWO_NODES, assert_all_end, process_with, start_nodes
from tests.support.models import assert_identical, stored_tensors


@pytest.mark.slow
def test_two_nodes_train_as_one_does_and_a_warning_to_either_saves_and_stops_both(ranks, tiny_job):
    leader, follower = tiny_job(), tiny_job()
    (leader.folder / "pause").touch()
    start_nodes(leader, follower)
    leader.wait_for("step 4 ")
    for process in (psutil.Process(follower.process.pid), *follower.processes()):  # as Slurm does
        process.send_signal(signal.SIGUSR1)
    while not list(leader.folder.glob(".moerl-*/stop")):
        time.sleep(0.05)
    leader.unpause()
    for job in (leader, follower):
        status, output = job.finish()
        assert status == 138 and "Stopped as asked, and saved step" in output and "error" not in output, output
    assert leader.run.saved_progress().step in (4, 5) and not list(leader.folder.glob(".*"))

    leader.train_on(ranks(2))
    follower.train_on(ranks(2))
    assert leader.timeless_metrics() == follower.timeless_metrics()
    assert_identical(stored_tensors(leader.run.model), stored_tensors(follower.run.model))


@pytest.mark.parametrize(
    ("leaders", "followers", "message"),
    [([], ["seed=5"], "Node 1 has another recipe"), (["data.train=absent.jsonl"],) * 2 + ("absent.jsonl",)],
)
def test_bad_input_is_refused_on_every_node(tiny_job, monkeypatch, leaders, followers, message):
    monkeypatch.setenv("MOERL_ADDRESS", "127.0.0.1")
    job = tiny_job()
    following = in_thread(follow, load_recipe(job.recipe, [TWO_NODES, *followers]), 1)
    with pytest.raises(InputError, match=message), supervising(load_recipe(job.recipe, [TWO_NODES, *leaders])):
        pass
    with pytest.raises(InputError, match=message):
        following.result(30)


@pytest.mark.parametrize(("command", "message"), [("train", "its own MOERL_NODE"), ("verify", "runs on one node")])
def test_a_command_that_cannot_span_nodes_says_so(moerl, tiny_job, command, message):
    status, _, error = moerl(command, tiny_job().recipe, TWO_NODES)
    assert status == 2 and message in error


@pytest.mark.slow
def test_two_nodes_train_with_a_server_on_each(tiny_job):
    leader, follower = tiny_job("vllm"), tiny_job()
    start_nodes(leader, follower, "cluster.rollout_ranks=2")
    leader.wait_for("step 1 ")
    server = process_with(follower.processes(), "vllm.entrypoints")
    assert {
        connection.laddr.ip for connection in server.net_connections() if connection.status == psutil.CONN_LISTEN
    } == {"127.0.0.2"}
    assert [job.finish()[0] for job in (leader, follower)] == [0, 0], leader.finish()[1]
    rows = leader.run.read_metrics()[1:]
    assert len(rows) == 6 and all(row["mismatch/max_abs"] < 1e-3 and row["optim/grad_norm"] > 0 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "message"),
    [("leader", "Lost node 0"), ("follower", "Lost node 1"), ("rank", "on node 1, rank 0 was killed")],
)
def test_a_death_on_either_node_ends_both(tiny_job, victim, message):
    jobs = {"leader": tiny_job(), "follower": tiny_job()}
    start_nodes(*jobs.values(), "train.steps=1000")
    jobs["leader"].wait_for("step 1 ")
    processes = [process for job in jobs.values() for process in job.processes()]
    rank = next(process for process in jobs["follower"].processes() if "LOCAL_RANK" in process.environ())
    (rank if victim == "rank" else jobs.pop(victim).process).kill()
    for job in jobs.values():
        status, output = job.finish()
        assert status == 1 and message in output, output
    assert_all_end(processes)
