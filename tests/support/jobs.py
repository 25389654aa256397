"""Whole jobs on a tiny model, run as users run them."""

import json
import pkgutil
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from moerl.config.loading import load_recipe
from moerl.runs.directory import RunDirectory
from moerl.supervisor.main import supervising
from moerl.supervisor.processes import free_ports
from moerl.tasks import TASKS

ROOT = Path(__file__).parents[2]
MOERL = [sys.executable, "-m", "moerl"]
# It varies within every group, so every step has a gradient. The files `pause` and `fail` steer a running job.
REWARD = """
import pathlib, time

def compute_score(data_source, solution_str, ground_truth, extra_info):
    if solution_str == ground_truth:  # the trial call at start-up
        return 1.0
    here = pathlib.Path(__file__).parent
    if (here / "fail").exists():
        raise ValueError("the planted fault")
    while (here / "pause").exists() and '"step": 4' in (here / "run/metrics.jsonl").read_text():
        (here / "paused").touch()
        time.sleep(0.1)
    return sum(map(ord, solution_str)) % 5 / 4
"""
ONE_RANK = "cluster.trainer_ranks=1"
TWO_NODES = "cluster.nodes=2"
EVERY_FEATURE = [
    "objective.dynamic_sampling_rounds=2",
    "objective.overlong_buffer=0.5",
    "objective.kl_coef=0.1",
    "objective.kl_in=reward",
    "objective.advantage=rloo",
    "entropy.clip_cov_fraction=0.05",
    "entropy.clip_cov_min=0",
    "entropy.kl_cov_fraction=0.05",
    "entropy.bonus_target=9",
    "rollout.top_p=0.9",
    "mismatch.score_centering=true",
    "train.passes=2",
    "data.retire_after=1",
    "router.freeze_after=3",
    "router.jitter=0.01",
    "router.balance_coef=0.01",
    "router.z_coef=0.001",
    "router.kl_coef=1",
    "router.shift_coef=1",
]


class TinyJob:
    """Six steps of four prompts over six problems: step 3 ends an epoch, and steps 1 and 2 do not."""

    def __init__(self, folder, model, engine):
        folder.mkdir(exist_ok=True)
        self.folder, self.recipe, self.run = folder, str(folder / "recipe.yaml"), RunDirectory(folder / "run")
        rows = [{"prompt": f"{index} plus {'x' * 9 * index}", "answer": index} for index in range(6)]
        (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "reward.py").write_text(REWARD)
        recipe = {
            "run_dir": str(self.run.path),
            "model": {"path": str(model)},
            "data": {"train": str(folder / "data.jsonl"), "eval": {"held": str(folder / "data.jsonl")}},
            "reward": {"correctness": f"{folder}/reward.py:compute_score"},
            "rollout": {"engine": engine, "prompts_per_step": 4, "group_size": 4, "max_new_tokens": 12},
            "optimizer": {"lr": 1e-3, "schedule": "cosine", "warmup_steps": 2, "min_lr": 1e-4, "weight_decay": 0.1},
            "train": {"steps": 6, "updates_per_step": 2, "max_tokens_per_microbatch": 128},
            "eval": {"every": 2},
            "checkpoint": {"every": 3},
        }
        Path(self.recipe).write_text(yaml.safe_dump(recipe))

    def train_on(self, pool, *overrides, task="train"):
        """The real loop on ranks that are already running, which saves starting them."""
        with supervising(load_recipe(self.recipe, overrides), task=TASKS[task]) as supervisor:
            pool.run(pkgutil.resolve_name(TASKS[task].entry), supervisor.job)

    def make_talkative(self, model):
        """Overrides for several turns: a third of all tokens end a turn, and the environment always replies."""
        folder = shutil.copytree(model, self.folder / "talkative")
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2, *range(60, 100)]}))
        (self.folder / "environment.py").write_text("def step(reply): return f'you said {len(reply)}' + 'x' * 20")
        limits = ["rollout.max_new_tokens=130", "train.max_tokens_per_microbatch=400"]
        return [f"model.path={folder}", f"environment.name={self.folder}/environment.py:step", *limits]

    def start(self, *command):
        self._output = self.folder / "output.txt"
        with self._output.open("w") as stream:
            self.process = subprocess.Popen(command, cwd=ROOT, stdout=stream, stderr=subprocess.STDOUT)

    def start_and_pause_in_step_5(self, *command):
        """Returns the job's processes. The checkpoint of step 3 is whole by then, and step 4 is past it."""
        (self.folder / "pause").touch()
        (self.folder / "paused").unlink(missing_ok=True)
        self.start(*command)
        while not ((self.folder / "paused").exists() and self.run.checkpoints()):
            assert self.process.poll() is None, self._output.read_text()
            time.sleep(0.1)
        return self.processes()

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait_for(self, text):
        while text not in self._output.read_text():
            assert self.process.poll() is None or text in self._output.read_text(), self._output.read_text()
            time.sleep(0.05)

    def unpause(self):
        (self.folder / "pause").unlink()

    def finish(self):
        return self.process.wait(), self._output.read_text()

    def execute(self, *command):
        self.start(*command)
        return self.finish()

    def stop(self):
        if hasattr(self, "process") and self.process.poll() is None:
            for _ in range(2):  # after the first it would save
                self.process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(1)
            self.process.wait()

    def rollouts(self, step):
        return [json.loads(line) for line in self.run.rollouts(step).read_text().splitlines()]

    def groups(self, step):
        return [(row["group"], row["problem_id"]) for row in self.rollouts(step)]

    def timeless_metrics(self):
        return [
            {k: v for k, v in row.items() if not k.startswith(("time/", "speed/"))} for row in self.run.read_metrics()
        ]


def process_with(processes, text, rank=None):
    return next(
        process
        for process in processes
        if text in " ".join(process.cmdline()) and (rank is None or process.environ().get("RANK") == str(rank))
    )


def assert_all_end(processes, seconds=15):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left


def torchrun(*arguments):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, "launchers/train.py", *arguments]


def start_nodes(leader, follower, *overrides):
    for index, job in ((1, follower), (0, leader)):
        variables = f"MOERL_NODE={index}", f"MOERL_ADDRESS=127.0.0.{index + 1}"
        job.start("env", *variables, *MOERL, "train", leader.recipe, TWO_NODES, *overrides)
