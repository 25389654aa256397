"""What a run decides from its own metrics: when to check the sampler, which step is best, and when to give up."""

import shutil
from dataclasses import asdict
from typing import NoReturn

import torch
from safetensors.torch import save
from torch import Tensor

from moerl.analysis.comparison import best_step
from moerl.backend import parallel
from moerl.batch import MicroBatch, RankBatch
from moerl.doctor.diagnosis import fatal_finding
from moerl.doctor.findings import describe_finding
from moerl.doctor.history import History, Row
from moerl.errors import DoctorStopError, JobEndingError, SamplerError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runtime.job import Job
from moerl.training.rollout_client import Policy, RolloutClient
from moerl.training.sampler_check import expected_in_sampler
from moerl.training.verification import check_weights

_CHECK_EVERY, _CHECK_GROWTH, _ROUNDING_KL = 20, 3, 1e-7


class HealthMonitor:
    """The ranks' watch over a run, which runs the doctor's fatal detectors after every step.

    All ranks call every method together. Rank 0 keeps the history.
    """

    def __init__(self, job: Job, trainer: Policy, client: RolloutClient, run: RunDirectory) -> None:
        self._job, self._trainer, self._client, self._run = job, trainer, client, run
        self._history = History(run, job.recipe, run.read_metrics() if parallel.rank() == 0 else [])
        self.best: int | None = parallel.on_first_rank(self._best)
        """The step to keep under `promotion`."""
        self.is_fatal = False

    def check_sync(self, step: int, kl: float) -> dict[str, float]:
        """Compare the weights' fingerprints after a sync, when due. In bfloat16, log-probs hide stale ones for long."""
        if not parallel.on_first_rank(lambda: self._is_check_due(step, kl)):
            return {}
        expected = expected_in_sampler(self._job, self._trainer)

        def compare() -> dict[str, float]:
            try:
                held = self._client.sampler_fingerprints()
            except (
                SamplerError,
                JobEndingError,
            ):  # every server is restarting and will be filled afresh, or the job ends
                return {}
            faults = (check_weights("after a sync", holder, found, expected).fault for holder, found in held.items())
            return {"mismatch/wrong_weights": int(any(faults))}

        return parallel.on_first_rank(compare)

    def observe(self, row: Row) -> None:
        """Take in a step's metrics, and update `best` and `is_fatal`."""

        def decide() -> tuple[int | None, bool]:
            self._history.add(row)
            is_evaluated = any(name.startswith("eval/") for name in row)
            is_fatal = self._job.recipe.doctor.stop_on_fatal and fatal_finding(self._history) is not None
            return self._best(self.best, row["step"]) if is_evaluated else self.best, is_fatal

        self.best, self.is_fatal = parallel.on_first_rank(decide)

    def give_up(self, step: int, rank_batches: list[RankBatch]) -> NoReturn:
        """Record the incident and raise, once the step is saved. A step resumed in its evaluation has no batches."""
        folder = self._run.incident(step)
        tensors = {
            f"update_{update}.micro_batch_{number}.{name}": value.cpu().contiguous().clone()
            for update, rank_batch in enumerate(rank_batches)
            for number, batch in enumerate(rank_batch.micro_batches)
            for name, value in _tensors_of(batch).items()
        }
        folder.mkdir(parents=True, exist_ok=True)
        if rank_batches:
            files.write_bytes(folder / f"batch_rank_{parallel.rank()}.safetensors", save(tensors))
        parallel.barrier()

        def record() -> str:
            finding = fatal_finding(self._history)
            assert finding is not None
            shutil.copy(self._run.rollouts(step), folder / "rollouts.jsonl")
            files.write_json(folder / "finding.json", asdict(finding))
            return (
                f"The doctor stopped the run after step {step}: {finding.symptom}. Its state is in "
                f"{self._run.checkpoint(step)}, and its last batch in {folder}.\n"
                f"{describe_finding(finding, self._history)}"
            )

        raise DoctorStopError(parallel.on_first_rank(record))

    def _is_check_due(self, step: int, kl: float) -> bool:
        checks = self._history["mismatch/wrong_weights"]
        if not checks or checks.values[-1] or step - checks.steps[-1] >= _CHECK_EVERY:
            return True
        return kl > max(_CHECK_GROWTH * self._history["mismatch/kl"].around(checks.steps[-1], 1), _ROUNDING_KL)

    def _best(self, *unsaved: int | None) -> int | None:
        """The best step for promotion, among the saved ones and those `unsaved` still on their way to the disk."""
        config = self._job.recipe.promotion
        if config.validation is None:
            return None
        return best_step(self._history.rows, config, {*self._run.checkpoint_steps(), *unsaved})


def _tensors_of(batch: MicroBatch) -> dict[str, Tensor]:
    fields = vars(batch) | {"routes": batch.routes}
    if (kept := batch.kept_sets) is not None:
        fields |= {"kept_sizes": torch.from_numpy(kept.sizes), "kept_ids": torch.from_numpy(kept.ids)}
    return {name: value for name, value in fields.items() if isinstance(value, Tensor)}
