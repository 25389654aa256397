"""Kills a job's supervisor, a rank or vLLM at random moments, gives the same command again, and checks the result.

    python tools/kill_study.py [--kills 30] [--seed 0] [--folder runs/kill-study]

Each kill has a run of its own, on two ranks. It takes about 50 minutes on two cores, and exits 1 if any run differs
from an undisturbed one.
"""

import argparse
import itertools
import random
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from watched_job import WatchedJob

from moerl.runs import files
from moerl.runs.directory import RunDirectory

STEPS, _SAVES_EVERY = 8, 2
# The engine and the victim of each kill, in rotation.
_TARGETS = (
    ("transformers", "supervisor"),
    ("transformers", "rank"),
    ("vllm", "server"),
    ("transformers", "rank"),
    ("transformers", "supervisor"),
    ("vllm", "supervisor"),
    ("transformers", "rank"),
    ("vllm", "server"),
    ("vllm", "rank"),
)
# The longest wait between a phase's first sign and the kill.
_SECONDS = {"start-up": 8.0, "step": 0.3, "save": 0.05, "export": 0.005}


@dataclass(frozen=True)
class Kill:
    """One planned kill: which process of which kind of job, and when."""

    engine: str
    victim: str
    """`supervisor`, `rank` or `server`."""
    phase: str
    step: int
    delay: float
    """The seconds between the phase's first sign and the kill."""
    pick: float
    """A number from 0 to 1, which chooses among the ranks or among vLLM's processes."""

    def __str__(self) -> str:
        moment = f"{self.phase} {self.step}" if self.phase in ("step", "save") else self.phase
        return f"{self.engine}: the {self.victim}, {self.delay:.3f} s into {moment}"


def draw_kills(seed: int) -> Iterator[Kill]:
    """Yield random kills without end."""
    rng = random.Random(seed)
    for engine, victim in itertools.cycle(_TARGETS):
        (phase,) = rng.choices(list(_SECONDS), weights=(2, 4, 4, 1))
        step = rng.randrange(_SAVES_EVERY, STEPS + 1, _SAVES_EVERY) if phase == "save" else rng.randint(1, STEPS)
        yield Kill(engine, victim, phase, step, rng.uniform(0, _SECONDS[phase]), rng.random())


def new_job(folder: Path, engine: str) -> WatchedJob:
    saving = f"checkpoint.every={_SAVES_EVERY}", "checkpoint.keep=1"
    return WatchedJob(folder, f"rollout.engine={engine}", f"train.steps={STEPS}", "eval.every=4", *saving)


def strike(job: WatchedJob, kill: Kill) -> bool:
    """Start the job, and kill the victim at the planned moment. Returns False if the job or the victim ended first."""
    job.start()
    victims: list[psutil.Process] = []
    while job.process.poll() is None and not (victims and _has_begun(job, kill)):
        if len(victims) < (1 if kill.victim == "supervisor" else 2):
            victims = _victims(job, kill.victim)
            time.sleep(0.1)
        time.sleep(0.001)
    time.sleep(kill.delay)
    with suppress(psutil.NoSuchProcess, IndexError):
        if job.process.poll() is None:
            victims[int(kill.pick * len(victims))].kill()
            return True
    return False


def faults_after_resuming(job: WatchedJob, undisturbed: RunDirectory, is_exact: bool) -> list[str]:
    """Give a killed job's command again, and list how its run differs from `undisturbed` and what it left behind.

    The command comes at once, while the killed job's processes may still be ending. Weights and rollouts are compared
    only if `is_exact`.
    """
    job.finish()
    job.start()
    if status := job.finish():
        return [f"the same command then exited with {status}; see {job.folder}/output.txt"]

    def history(run: RunDirectory) -> dict[str, object]:
        rows, steps = run.read_metrics(), range(1, STEPS + 1)
        rollouts = [files.read_jsonl(run.rollouts(step)) for step in steps]
        exact = {"final weights": (run.model / "model.safetensors").read_bytes(), "rollouts": rollouts}
        return (exact if is_exact else {}) | {
            "steps logged": [row["step"] for row in rows],
            "learning rates": [row.get("optim/lr") for row in rows],
            "prompts": [[row["prompt_ids"] for row in step_rows] for step_rows in rollouts],
            "records": sorted(path.relative_to(run.path) for path in run.records()),
        }

    got, expected = history(job.run), history(undisturbed)
    faults = [f"the {name} differ" for name in expected if got[name] != expected[name]]
    leftovers = [*job.survivors(), *job.run.path.rglob("*.partial"), *job.temporary.glob("moerl-*")]
    return faults + [f"{leftover} is left" for leftover in leftovers]


def _victims(job: WatchedJob, victim: str) -> list[psutil.Process]:
    """The job's processes of this kind, told apart by their command lines."""
    if victim == "supervisor":
        return job.processes()[:1]
    found = []
    for process in job.processes():
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            is_rank = "moerl.tasks.main" in command and "torch.distributed.run" not in command
            is_server = "vllm.entrypoints" in command or "EngineCore" in command
            if (victim == "rank" and is_rank) or (victim == "server" and is_server):
                found.append(process)
    return found


def _has_begun(job: WatchedJob, kill: Kill) -> bool:
    """Whether the job has reached the phase in which it is to be killed."""
    run = job.run
    if kill.phase == "step":
        return job.steps_logged() >= kill.step - 1 and run.evaluation("addition", 0).exists()
    folder = run.model if kill.phase == "export" else run.checkpoint(kill.step)
    return kill.phase == "start-up" or files.partial_path(folder).exists() or folder.exists()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("runs/kill-study"), help="a new folder for the runs")
    arguments = parser.parse_args()
    if (folder := arguments.folder.absolute()).exists():
        parser.error(f"{folder} exists")

    undisturbed = new_job(folder / "undisturbed", "transformers")
    undisturbed.start()
    if undisturbed.finish():
        sys.exit(f"The undisturbed run failed. See {undisturbed.folder}/output.txt.")
    struck = failed = mid_write = 0
    for number, kill in enumerate(draw_kills(arguments.seed)):
        if struck == arguments.kills:
            break
        job = new_job(folder / str(number), kill.engine)
        if not strike(job, kill):
            job.finish()
            continue
        if any(job.run.path.rglob("*.partial")):
            mid_write += 1
        faults = faults_after_resuming(job, undisturbed.run, is_exact=kill.engine == "transformers")
        struck += 1
        if faults:
            failed += 1
        print(f"{struck}/{arguments.kills} {kill}: {'; '.join(faults) or 'as undisturbed'}", flush=True)
    print(f"{struck - failed} of {struck} runs ended as undisturbed. {mid_write} kills came during a write.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
