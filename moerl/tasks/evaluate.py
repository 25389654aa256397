"""The sampling of `moerl eval`. One rank streams the stored weights to the sampler; no trainer is built."""

from collections.abc import Callable, Iterator
from contextlib import closing

import torch
from torch import Tensor

from moerl import heartbeat
from moerl.backend import parallel
from moerl.backend.checkpoints import StoredModel
from moerl.errors import RunError
from moerl.inference.vllm_engine import VllmEngine
from moerl.models.checkpoint_folder import is_checkpoint
from moerl.models.sources import WeightSource, open_model, require_finite
from moerl.models.weight_map import Weight
from moerl.runs.directory import RunDirectory
from moerl.runtime.job import Job
from moerl.training.rollout_client import RolloutClient, take_gpus
from moerl.training.sampler_check import check_sampler_weights, expected_in_sampler


class _StoredPolicy:
    """A `Policy` that reads each weight from the model's files, or from a checkpoint, as it is sent."""

    is_on_gpu = False

    def __init__(self, job: Job) -> None:
        self.device, self._dtype = parallel.device(), getattr(torch, job.placement.dtype)
        self._read: WeightSource
        if is_checkpoint(job.model_folder):
            stored = StoredModel(job.model_folder)
            self.spec, self._read = stored.spec, lambda entry, rows: stored.whole(entry)[rows]
        else:
            self.spec, self._read = open_model(job.model_folder, job.recipe, self._dtype)

    def offload(self, before_onload: Callable[[], None]) -> None:
        """Do nothing, since it keeps no weights on a GPU."""

    def gather_weights(self, only: list[Weight] | None = None) -> Iterator[tuple[Weight, Tensor]]:
        for entry in only or self.spec.weights:
            heartbeat.beat()
            values = self._read(entry, slice(None)).to(self.device, entry.dtype(self._dtype))
            require_finite(entry, values)
            yield entry, values


def evaluate(job: Job) -> None:
    """Send the weights, check that they arrived, and evaluate them as step 0."""
    parallel.set_layout(job.placement.layout)
    model = _StoredPolicy(job)
    if job.placement.time_shared:  # a sync begins by waking the servers
        take_gpus(job, VllmEngine.of(job, model.spec))
    with closing(RolloutClient(job, model)) as client:
        client.sync_weights(0)
        if job.recipe.mismatch.check_at_start and (
            fault := check_sampler_weights("at start-up", client, expected_in_sampler(job, model)).fault
        ):
            raise RunError(f"The sampler does not hold model.path: {fault}.")
        RunDirectory(job.recipe.run_dir).append_metrics(0, client.evaluate(0))
