"""The `Job` that every process is given, which is a recipe resolved against its machines, and the job's shutdown.

In a graceful shutdown a job does without its sampler, saves its last finished step, and ends. Any process may call for
that, through a file that every node sees. The ranks then stop waiting for the sampler and discard what it had begun,
the supervisors end the servers and the collector, and node 0's reports the cause.
"""

import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from moerl.config.schema import Recipe
from moerl.errors import GradingError, InputError, JobEndingError, MoerlError, RunError, SamplerError

SECRET_VARIABLE = "MOERL_SECRET"
_JOB_VARIABLE = "MOERL_JOB"
_JOB_FILE = "job.json"
_CAUSE_FILE = "cause.json"
_ERROR_KINDS = {kind.__name__: kind for kind in (InputError, GradingError, SamplerError)}


@dataclass(frozen=True)
class Layout:
    """The trainer's parallel layout: its ranks, and its expert (EP), tensor (TP), pipeline (PP) and context (CP) sizes.

    TP ranks are neighbours, CP ranks come next, and pipeline stages are furthest apart. Experts divide a whole stage.
    """

    ranks: int = 1
    expert: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1

    @property
    def sequence(self) -> int:
        """The number of ranks, TP times CP, that divide a micro-batch's tokens between blocks and its heads within."""
        return self.tensor * self.context

    @property
    def data(self) -> int:
        """The data-parallel (DP) size: the number of groups of ranks that see different tokens."""
        return self.ranks // (self.sequence * self.pipeline)

    def data_rank(self, rank: int) -> int:
        """The index of the data-parallel group that `rank` is in."""
        return rank // self.sequence % self.data

    def stage_layers(self, stage: int, layers: int) -> range:
        """The layers of a pipeline stage. Earlier stages take any odd ones, because the last has the output head."""
        return range(math.ceil(layers * stage / self.pipeline), math.ceil(layers * (stage + 1) / self.pipeline))

    def __str__(self) -> str:
        sizes = {"expert": self.expert, "tensor": self.tensor, "pipeline": self.pipeline, "context": self.context}
        return ", ".join(f"{name} parallel {size}" for name, size in sizes.items() if size > 1 or name == "expert")


class Placement(BaseModel):
    """Where a job's trainer, servers and teacher run, in which dtypes, and how they share the GPUs' memory."""

    model_config = ConfigDict(frozen=True)

    device: Literal["cpu", "cuda"]
    dtype: Literal["float32", "bfloat16"]
    sampler_dtype: Literal["float32", "bfloat16"]
    layout: Layout
    sampler_shares_device: bool
    """Whether the sampler is colocated with the trainer."""
    servers: tuple[tuple[int, ...], ...] = ()
    """The GPUs of each vLLM server that the job starts. GPUs count on through the nodes, and rank r has GPU r."""
    time_shared: bool = False
    """Whether the trainer is offloaded while vLLM samples, and vLLM sleeps while it trains."""
    optimizer_stays: bool = False
    """Whether Adam's state stays on the GPU while the rest of the trainer is offloaded."""
    recomputed: float = 0.0
    """The share of each stage's blocks that are recomputed. `Architecture.recomputed_blocks` says which."""
    offloads_activations: bool = False
    """Whether those blocks' inputs wait for the backward pass in host memory."""
    concurrency: int = 256
    """The number of responses that the engine, or each server, decodes at once."""
    vllm_share: float = 0.85
    """The share of a GPU's memory that vLLM takes, where it sizes its own KV cache."""
    max_kv_cache_bytes: int = 2 * 2**30
    """The most bytes of KV cache that vLLM takes by default beside a trainer or a teacher."""
    teacher_gpu: int = 0
    gpus_per_node: int = 1
    """The GPUs of each node. In a CPU job, a GPU's number is only a slot for a process."""

    def node_of(self, gpu: int) -> int:
        return gpu // self.gpus_per_node

    def ranks_on(self, node: int) -> range:
        return range(self.layout.ranks)[node * self.gpus_per_node : (node + 1) * self.gpus_per_node]

    @property
    def server_gpus(self) -> list[int]:
        return [gpu for gpus in self.servers for gpu in gpus]


class Endpoints(BaseModel):
    """The addresses of a job's vLLM servers and of its collector."""

    model_config = ConfigDict(frozen=True)

    servers: dict[str, str]
    """Each sampling server's address by its name. The job's own are in the order of `Placement.servers`."""
    collector: str | tuple[str, int]


class Job(BaseModel):
    """Everything that the supervisor tells a job's processes, with the files through which they signal each other."""

    model_config = ConfigDict(frozen=True)

    task: str
    """A key of `moerl.tasks.TASKS`."""
    recipe: Recipe
    placement: Placement
    model_folder: Path
    data: Path
    """The file of the checked `Dataset`."""
    max_length: int
    """The most tokens that any prompt and its response can have, outside an evaluation."""
    eval_length: int = 0
    """The same in an evaluation."""
    created: datetime
    """When the run first started."""
    scratch: Path
    """A folder that all of the job's processes see, and that goes when it ends."""
    secret: str = Field(repr=False)
    """The token with which a caller authenticates to the servers and the collector."""
    endpoints: Endpoints | None
    """The sampler's addresses, or None without a vLLM sampler."""
    teacher_folder: Path | None
    teacher_url: str | None
    stop_ids: tuple[int, ...] = ()
    """The tokens that end a response."""

    @property
    def stop_request(self) -> Path:
        """The file that asks the ranks to finish their step, save and end. It holds the signal's number."""
        return self.scratch / "stop"

    @property
    def shutting_down(self) -> Path:
        """The file that tells the ranks to do without the sampler: they save their last finished step and end."""
        return self.scratch / "shutting-down"

    def servers_ended(self, node: int) -> Path:
        """The file that exists once a job that is shutting down has no server left on that node's GPUs."""
        return self.scratch / f"servers-ended-{node}"

    @property
    def stepping(self) -> Path:
        """The file that exists once the ranks have begun their steps, and so have something to save."""
        return self.scratch / "stepping"

    @property
    def gpus_taken(self) -> Path:
        """The file that exists while the trainer has the time-shared GPUs, so that no server could start."""
        return self.scratch / "gpus-taken"

    @property
    def heartbeat(self) -> Path:
        """The file that the job's processes touch as they make progress."""
        return self.scratch / "heartbeat"

    def pid_file(self, rank: int) -> Path:
        """Where a rank notes its process id, so that the supervisor can ask for its stack."""
        return self.scratch / f"pid-{rank}"

    def save(self) -> None:
        """Write the job, less its secret, for its other processes. A recipe may be too long for their environment."""
        (self.scratch / _JOB_FILE).write_text(self.model_dump_json(exclude={"secret"}))

    def to_environment(self) -> dict[str, str]:
        """The variables that give a child the job and its secret. Other users see a command line, but not these."""
        return {_JOB_VARIABLE: str(self.scratch / _JOB_FILE), SECRET_VARIABLE: self.secret}

    @classmethod
    def from_environment(cls) -> Self:
        """Read the job and remove its variables, so that a reward's process does not inherit the secret."""
        fields = json.loads(Path(os.environ.pop(_JOB_VARIABLE)).read_bytes())
        return cls.model_validate_json(json.dumps(fields | {"secret": os.environ.pop(SECRET_VARIABLE)}))


def shut_down(job: Job, cause: MoerlError | None = None) -> None:
    """Begin a graceful shutdown. Without a `cause`, the job was told to end.

    Only the first call counts, since later failures follow from it.
    """
    if job.shutting_down.exists():
        return
    if cause is not None:
        with suppress(FileExistsError), (job.scratch / _CAUSE_FILE).open("x") as stream:
            json.dump({"kind": type(cause).__name__, "message": str(cause)}, stream)
    job.shutting_down.touch()


def cause_of_shutdown(job: Job) -> MoerlError | None:
    """The error that `shut_down` recorded, if any."""
    try:
        noted = json.loads((job.scratch / _CAUSE_FILE).read_bytes())
    except (FileNotFoundError, ValueError):  # a full disk leaves it empty, and is reported as such
        return None
    return _ERROR_KINDS.get(noted["kind"], RunError)(noted["message"])


def raise_if_shutting_down(job: Job) -> None:
    """Raise `JobEndingError` if the job is shutting down."""
    if job.shutting_down.exists():
        raise JobEndingError("The job is ending.")
