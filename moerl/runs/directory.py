"""`RunDirectory`: the layout of a run's folder, and the reading, rotating and rewinding of what is in it."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from moerl.config.redaction import redact_values
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.manifest import read_versioned

MANIFEST = "manifest.json"
CHECKPOINT_BUCKET_BYTES = 2**26
"""The largest part of a tensor that is stored in one piece. A rank holds one as it saves, and two as it loads."""
_PROGRESS = "progress.json"
_UNEVALUATED = "unevaluated.json"
_EXIT_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Progress:
    """How far a run has come: all that it needs to resume, beside tensors. Seeds and learning rates follow from it."""

    step: int = 0
    problems_issued: int = 0
    entropy_bonus: float = 0.0
    """The weight of the adaptive entropy bonus."""
    pending: tuple[int, ...] = ()
    """Positions in the stream of problems that were issued but not yet trained on. A resumed run takes them first."""
    mastered: dict[str, int] = field(default_factory=dict)
    """Under `data.retire_after`, how many of a problem's latest groups were all right, by a hash of the problem."""


class RunDirectory:
    """A run's folder, with the path of each file in it. Constructing one touches nothing on disk."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.manifest = self.path / MANIFEST
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.logs = self.path / "logs"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.reference = self.path / "reference"
        self.probe = self.path / "probe.safetensors"
        self.verification = self.path / "verification.jsonl"
        self.promotion = self.path / "promotion.json"
        self.evaluations = self.path / "evaluations"
        self._first_checkpoint = self.path / "first_checkpoint.json"

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step_{step:06d}.jsonl"

    def router_statistics(self, step: int) -> Path:
        return self.path / "router" / f"step_{step:06d}.npz"

    def profile(self, step: int, rank: int) -> Path:
        return self.path / "profiles" / f"step_{step:06d}_rank_{rank}.json.gz"

    def evaluation(self, name: str, step: int) -> Path:
        """Return the file of the responses to the held-out set `name` after a step."""
        return self.path / "eval" / name / f"step_{step:06d}.jsonl"

    def evaluated_sets(self) -> list[str]:
        """Return the names of the held-out sets that have been evaluated."""
        return sorted(folder.name for folder in self.path.glob("eval/*") if _step_files(folder))

    def evaluated_steps(self, name: str) -> list[int]:
        """Return the steps at which the held-out set `name` was evaluated, in order."""
        return sorted(map(_step_of, _step_files(self.path / "eval" / name)))

    def separate_evaluations(self) -> list[Path]:
        """Return the folders that `moerl eval` wrote, oldest first. Each is laid out as a run of no steps."""
        return sorted((path for path in self.evaluations.glob("*") if path.name.isdecimal()), key=lambda p: int(p.name))

    def records(self) -> dict[Path, int]:
        """Return every file of rollouts, router statistics or evaluation, with the step that it belongs to."""
        folders = (self.path / "rollouts", self.path / "router", *self.path.glob("eval/*"))
        return {record: _step_of(record) for folder in folders for record in _step_files(folder)}

    def stack(self, rank: int) -> Path:
        """Return the file in which a hung rank writes its threads' stacks."""
        return self.logs / f"stack-{rank}.txt"

    def incident(self, step: int) -> Path:
        """Return the folder that keeps the evidence of a step in which the run broke."""
        return self.path / "incidents" / f"step_{step:06d}"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06d}"

    def checkpoints(self) -> list[Path]:
        """Return the checkpoints that were written to the end, oldest first."""
        return sorted(_step_files(self.path / "checkpoints"), key=_step_of)

    def checkpoint_steps(self) -> list[int]:
        return list(map(_step_of, self.checkpoints()))

    def note_checkpoint(self, step: int) -> None:
        """Note that the run has a checkpoint, just before that gets its final name.

        The note outlasts `checkpoints/`, and so tells a run that lost its checkpoints from one that never had any.
        """
        if not self._first_checkpoint.exists():
            files.write_json(self._first_checkpoint, {"step": step})

    def require_nothing_lost(self, first_due: int) -> None:
        """Refuse to start the run over if it has lost its checkpoints. The first was due at the step `first_due`."""
        last = max((row["step"] for row in self.read_metrics()), default=None)
        is_noted = self._first_checkpoint.exists()  # the first release left no note, so its runs go by their steps
        if last is None or (not is_noted and last <= first_due):
            return
        first = files.read_json(self._first_checkpoint).get("step", first_due) if is_noted else first_due
        if files.partial_path(self.checkpoint(first)).exists():  # it was never written to the end
            return
        raise InputError(
            f"{self.path} has reached step {last}, but its checkpoints are missing from {self.checkpoint(0).parent}, "
            "and starting over would erase its history. Restore a checkpoint, or choose a new run_dir. To start over "
            f"all the same, move {self.metrics} away."
        )

    def saved_progress(self) -> Progress | None:
        """Return the progress of the newest checkpoint, if there is one."""
        checkpoints = self.checkpoints()
        return read_progress(checkpoints[-1]) if checkpoints else None

    def exported_step(self, export: Path | None = None) -> int | None:
        """Return the step of the weights in an export, by default `model/`, if it has been written."""
        export = export or self.model
        return read_progress(export).step if export.is_dir() else None

    def exports(self) -> list[Path]:
        """Return those of `model/` and `adapter/` that exist."""
        return [export for export in (self.model, self.adapter) if export.exists()]

    def describe_exports(self) -> str:
        """Return a sentence that says where the results are."""
        return "The " + ", and the ".join(f"{export.name} is in {export}" for export in self.exports()) + "."

    def result(self, recipe: Recipe) -> Path:
        """Return the export that a run of this recipe writes last."""
        return self.model if recipe.export.merged else self.adapter

    def has_finished(self, recipe: Recipe) -> bool:
        """Return whether the run has taken all of the recipe's steps, and has exported what that asks for."""
        return self.exported_step(self.result(recipe)) == recipe.train.steps

    def set_aside(self, export: Path, step: int) -> Path | None:
        """Rename an export of another step than this, or it would pass for the result. Returns its new path."""
        if (held := self.exported_step(export)) in (None, step):
            return None
        names = (self.path / f"{export.name}-step-{held}{'-again' * number}" for number in itertools.count())
        return export.rename(next(name for name in names if not name.exists()))

    def read_manifest(self) -> dict[str, Any]:
        return read_versioned(self.manifest)

    def stamp(self, folder: Path, progress: Progress) -> None:
        """Record where the weights in `folder` came from."""
        files.write_json(folder / _PROGRESS, asdict(progress))
        self.copy_manifest(folder)

    def stamp_export(self, folder: Path, progress: Progress) -> None:
        """The same without secrets or hashes of problems, for a folder that may get published."""
        files.write_json(folder / _PROGRESS, asdict(progress) | {"mastered": {}})
        files.write_json(folder / MANIFEST, redact_values(self.read_manifest()))

    def note_unevaluated(self, checkpoint: Path, metrics: Mapping[str, float]) -> None:
        """Keep a step's metrics in a checkpoint that comes before the step's evaluation, and so before its row."""
        files.write_json(checkpoint / _UNEVALUATED, _storable(metrics))

    def awaiting_evaluation(self, step: int) -> dict[str, float] | None:
        """Return the step's other metrics, if the run ended after its checkpoint but before its evaluation was done."""
        path = self.checkpoint(step) / _UNEVALUATED
        rows = (row for row in self.read_metrics() if row["step"] == step)
        if not path.exists() or any(name.startswith("eval/") for row in rows for name in row):
            return None
        return {name: math.nan if value is None else value for name, value in files.read_json(path).items()}

    def copy_manifest(self, folder: Path) -> None:
        files.write_json(folder / MANIFEST, self.read_manifest())

    def rotate_checkpoints(self, keep: int, best: int | None) -> None:
        """Remove all checkpoints but the newest `keep` and that of the step `best`."""
        for step in self.checkpoint_steps()[:-keep]:
            if step != best:
                files.remove_folder(self.checkpoint(step))

    def rotate_records(self, first_kept: int) -> None:
        """Remove the rollouts and router statistics before a step. Evaluations stay, for comparisons and promotion."""
        for record in (*_step_files(self.path / "rollouts"), *_step_files(self.path / "router")):
            if _step_of(record) < first_kept:
                record.unlink()

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        files.append_line(self.metrics, json.dumps({"step": step} | _storable(metrics)))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the rows of `metrics.jsonl`, or none if it does not exist yet."""
        rows = files.read_jsonl(self.metrics) if self.metrics.exists() else []
        for number, row in enumerate(rows, start=1):
            if not isinstance(row.get("step"), int):
                raise InputError(f"{self.metrics}:{number} is damaged: it has no step. Remove that line.")
        return rows

    def rewind(self, step: int | None) -> None:
        """Drop what was written after a step's checkpoint, as the run will write it again. None starts the run over.

        Any later checkpoint is one that was found damaged. It is renamed, not removed.
        """
        last = -1 if step is None else step
        if step is None:
            self._first_checkpoint.unlink(missing_ok=True)
        files.remove_partials(self.path)  # before any write, as they may be what filled the disk
        if step is not None:
            self.note_checkpoint(step)
        for damaged in [self.checkpoint(saved) for saved in self.checkpoint_steps() if saved > last]:
            names = (damaged.with_name(f"{damaged.name}.damaged-{number}") for number in itertools.count(1))
            damaged.rename(next(name for name in names if not name.exists()))
        self.promotion.unlink(missing_ok=True)
        for record, record_step in self.records().items():
            if record_step > last:
                record.unlink()
        if step is not None and self.awaiting_evaluation(step) is not None:
            last -= 1  # its row is written again too, with the evaluation
        if self.metrics.exists():
            files.write_jsonl(self.metrics, [row for row in self.read_metrics() if row["step"] <= last])

    def require_run(self) -> None:
        """Refuse a folder that is not a run which this release can read."""
        if not self.manifest.is_file():
            raise InputError(f"{self.path} is not a run: it has no {self.manifest.name}.")
        self.read_manifest()

    def require_usable(self) -> None:
        """Refuse a folder unless it is a run that this release reads, or holds nothing that a run would overwrite."""
        try:
            if self.manifest.is_file():
                is_ours = "format_version" in (found := files.read_json(self.manifest)) and "packages" in found
            else:
                harmless = files.partial_path(self.manifest), self.evaluations, self.path / files.LOCK
                is_ours = not self.path.exists() or all(entry in harmless for entry in self.path.iterdir())
        except NotADirectoryError:
            is_ours = False
        except OSError as error:
            raise InputError(f"run_dir: cannot use {self.path}: {error.strerror}.") from None
        if not is_ours:
            raise InputError(f"run_dir: {self.path} exists and is not a moerl run. Choose another run_dir.")
        if self.manifest.is_file():
            self.read_manifest()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and lock it against other jobs."""
        self.require_usable()
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(files.holding_lock(self.path))
                if self.logs.is_dir():
                    # A killed job's processes take a moment to end. Until then their reapers hold this.
                    with files.holding_lock(self.logs, _EXIT_WAIT_SECONDS):
                        pass
            except BlockingIOError:
                raise InputError(f"run_dir: another job is using {self.path}. Stop it or choose another.") from None
            except OSError as error:
                raise InputError(f"run_dir: cannot write in {self.path}: {error.strerror}.") from None
            yield


def _storable(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Return the metrics sorted by name, with None for NaN and infinity, which JSON lacks."""
    return {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}


def _step_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+(\.jsonl|\.npz)?", path.name)]


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step_"))


def read_progress(folder: Path) -> Progress:
    """Read how far a run had come when it wrote a checkpoint or an export."""
    fields = files.read_json(folder / _PROGRESS)
    try:
        return Progress(pending=tuple(fields.pop("pending", ())), **fields)
    except TypeError as error:
        raise InputError(f"{folder / _PROGRESS} is damaged ({error}). Restore it, or move {folder} away.") from None
