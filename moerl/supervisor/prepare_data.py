"""Reading a job's data once: every row is checked, measured and stored for the job's processes."""

import hashlib
import itertools
import json
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moerl.config.schema import Recipe
from moerl.config.task import DataConfig, Source
from moerl.data.dataset import Dataset, Stored
from moerl.data.problem import Problem
from moerl.data.readers import NeedsTemplateError, read_demonstrations, read_problems
from moerl.data.rendering import Renderer
from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.rewards import built_in
from moerl.rewards.grader import Grader, reward_of
from moerl.rewards.sample import gold_texts

_ENCODED_AT_ONCE = 512


class _Candidate(NamedTuple):
    problem: Problem
    prompt_ids: list[int]
    response_ids: list[int]
    """Those that are known already."""
    response_room: int
    flaw: str | None
    stored: Any


@dataclass
class SourceStats:
    """Of one source."""

    name: str
    max_problems: int | None = None
    problems: set[int] = field(default_factory=set)
    """Of a held-out set, in which the rows that repeat a prompt are one problem."""
    lengths: array = field(default_factory=lambda: array("i"))
    """Of the prompts that were kept, as are `fingerprints`."""
    fingerprints: array = field(default_factory=lambda: array("q"))
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    digest: Any = field(default_factory=hashlib.sha256)
    """Of the questions and answers alone."""

    def has_room_for(self, problem: int | None) -> bool:
        return self.max_problems is None or len(self.problems) < self.max_problems or problem in self.problems

    def skips(self) -> Iterator[tuple[str, str]]:
        rows = len(self.lengths) + self.skipped.total()
        for kind, count in self.skipped.items():
            yield kind, f"{self.first_skipped[kind]}. In all, {count:,} of {rows:,} rows are {kind}"


@dataclass(frozen=True)
class PreparedData:
    dataset: Dataset[Any]
    train: list[SourceStats]
    held_out: dict[str, SourceStats]
    max_length: int
    """The longest prompt with the longest response."""
    digest: str

    def duplicates(self) -> dict[str, int]:
        """Rows whose prompt, apart from case and spacing, came before: in training, and in each held-out set."""
        sets = {"data.train": self._trained()} | {
            f"data.eval.{n}": own.fingerprints for n, own in self.held_out.items()
        }
        return {name: len(own) - len(np.unique(own)) for name, own in sets.items()}

    def overlaps(self) -> dict[str, int]:
        """Each held-out set's prompts that are also trained on."""
        return {name: int(np.isin(own.fingerprints, self._trained()).sum()) for name, own in self.held_out.items()}

    def remarks(self) -> Iterator[str]:
        for stats in (*self.train, *self.held_out.values()):
            yield from (f"{text}, and are left out." for _, text in stats.skips())
        for name, count in self.duplicates().items():
            held = self.held_out.get(name.removeprefix("data.eval."))
            if held and (samples := len(held.lengths) - len(held.problems)):
                yield (
                    f"{name}: {samples:,} rows repeat an earlier prompt, so they count as more samples of its "
                    f"{len(held.problems):,} problems."
                )
                if count > samples:
                    yield f"{name}: {count - samples:,} more differ from one in little but case or spacing."
            elif count:
                yield f"{name}: {count:,} rows repeat an earlier prompt."
        for name, count in self.overlaps().items():
            if count:
                yield f"data.eval.{name}: {count:,} of its {len(self.held_out[name].lengths):,} prompts are trained on."

    def describe(self) -> str:
        counts = [f"{sum(len(own.lengths) for own in self.train):,} rows to train on"]
        return ", ".join(counts + [f"{len(own.lengths):,} held out in {n}" for n, own in self.held_out.items()]) + "."

    def _trained(self) -> np.ndarray:
        return np.concatenate([own.fingerprints for own in self.train])


def prepare_problems(
    recipe: Recipe, arch: Architecture, renderer: Renderer, grader: Grader, scratch: Path
) -> PreparedData:
    def needs_answer(source: Source, held_out: bool) -> bool:
        return grader.needs(reward_of(source, recipe.reward)).answer or warm_starts(held_out)

    def warm_starts(held_out: bool) -> bool:
        return recipe.warm_start.max_updates > 0 and not held_out

    def read(source: Source, held_out: bool) -> Iterator[Problem]:
        return read_problems(source, held_out, needs_answer(source, held_out), renderer.template is not None)

    def candidates(source: Source, held_out: bool, folder: str, stats: SourceStats) -> Iterator[_Candidate]:
        reward, is_needed = reward_of(source, recipe.reward), needs_answer(source, held_out)
        rows = read(source, held_out)
        if held_out:  # a repeat may come after the last new problem, and only what is wanted is rendered
            rows = (problem for problem in rows if stats.has_room_for(_identity(problem, recipe)))
        for batch in itertools.batched(rows, _ENCODED_AT_ONCE):
            problems = [replace(problem, id=folder + problem.id, reward=reward) for problem in batch]
            for problem, prompt in zip(problems, renderer.encode_prompts(problems), strict=True):
                answer = renderer.encode_answer(problem) if warm_starts(held_out) else []
                # A benchmark keeps its size: `math` compares as text what it cannot parse.
                is_exempt = held_out and reward == "math" and gold_texts(problem.answer)
                flaw = None if is_exempt else built_in.flaw(problem, is_needed)
                yield _Candidate(
                    problem, prompt, answer, max(recipe.rollout.max_new_tokens, len(answer)), flaw, problem
                )

    with _naming_the_template(recipe.data, read):
        return _RowFilter(recipe, arch, scratch, is_supervised=False).take_in(candidates)


def prepare_demonstrations(recipe: Recipe, arch: Architecture, renderer: Renderer, scratch: Path) -> PreparedData:
    read = partial(read_demonstrations, has_roles=renderer.template is not None)

    def candidates(source: Source, held_out: bool, folder: str, stats: SourceStats) -> Iterator[_Candidate]:
        for problem, response in read(source, held_out):
            problem = replace(problem, id=folder + problem.id, answer=response)
            sequences = renderer.encode_conversation(problem, response)
            prompt, longest = sequences[0].prompt_ids, max(sequences, key=lambda each: each.input_length)
            rest = (longest.prompt_ids + longest.response_ids)[len(prompt) :]
            yield _Candidate(problem, prompt, rest, len(rest), None, sequences)
            if not stats.has_room_for(None):
                return

    with _naming_the_template(recipe.data, read):
        return _RowFilter(recipe, arch, scratch, is_supervised=True).take_in(candidates)


def _identity(problem: Problem, recipe: Recipe) -> int:
    """What the rows of one problem share. In an environment, one prompt may open tasks with different answers."""
    shared = [problem.messages, problem.column("tools"), problem.answer if recipe.environment.name else None]
    return hash(json.dumps(shared, default=_stable_text, skipkeys=True))


@contextmanager
def _naming_the_template(data: DataConfig, read: Callable[[Source, bool], Iterator[Any]]) -> Iterator[None]:
    """Asks for `data.prompt_template` if every source that would take it needs the same, or else for a source's own."""
    if data.prompt_template and all(source.is_generated for source in data.sources_by_key.values()):
        raise InputError(
            "data.prompt_template leaves generated tasks alone. Give it to the source: data.train.prompt_template."
        )
    try:
        yield
    except NeedsTemplateError:
        needs: dict[str, NeedsTemplateError | None] = {}
        for key, source in data.sources_by_key.items():
            if not (source.is_generated or source.prompt_template):
                try:
                    deque(read(source, key.startswith("data.eval.")), maxlen=0)
                    needs[key] = None
                except NeedsTemplateError as error:
                    needs[key] = error
        if len({error and error.cause.advice("") for error in needs.values()}) == 1:
            raise
        key, first = next((key, error) for key, error in needs.items() if error)
        raise NeedsTemplateError(first.place, first.cause, f"{key}.prompt_template") from None


class _RowFilter:
    def __init__(self, recipe: Recipe, arch: Architecture, scratch: Path, is_supervised: bool) -> None:
        self._recipe, self._arch, self._scratch, self._is_supervised = recipe, arch, scratch, is_supervised
        self._digest, self._max_length = hashlib.sha256(), 0

    def take_in(self, candidates: Callable[[Source, bool, str, SourceStats], Iterator[_Candidate]]) -> PreparedData:
        sources, held_out = self._recipe.data.train_sources, self._recipe.data.eval_sources
        numbers = itertools.count()

        def take(source: Source, is_held_out: bool, id_prefix: str = "") -> tuple[Stored[Any], SourceStats]:
            stats = SourceStats(source.path, self._recipe.eval.max_problems if is_held_out else None)
            kept = self._sift(candidates(source, is_held_out, id_prefix, stats), stats, is_held_out)
            stored = Stored.write(self._scratch / f"source-{next(numbers)}", kept)
            for kind, text in stats.skips():
                if not stored or kind not in self._recipe.data.skip:
                    raise InputError(f"{text}." + f" data.skip=[{kind}] leaves such rows out." * bool(stored))
            if not stored:
                raise InputError(f"{source.path} has no problems for this split.")
            return stored, stats

        train = [take(source, False, prefix) for source, prefix in zip(sources, _id_prefixes(sources), strict=True)]
        evaluated = {name: take(source, True) for name, source in held_out.items()}
        weights = [source.weight for source in sources if source.weight] or None
        dataset = Dataset([own for own, _ in train], {name: own for name, (own, _) in evaluated.items()}, weights)
        all_stats = {name: stats for name, (_, stats) in evaluated.items()}
        return PreparedData(
            dataset, [stats for _, stats in train], all_stats, self._max_length, self._digest.hexdigest()
        )

    def _sift(self, candidates: Iterable[_Candidate], stats: SourceStats, is_held_out: bool) -> Iterator[Any]:
        for own in candidates:
            problem = own.problem
            # A loss is measured on conversations, and two that begin alike are still two.
            identity = (
                _identity(problem, self._recipe) if is_held_out and not self._is_supervised else len(stats.lengths)
            )
            if not stats.has_room_for(identity):
                continue
            if not own.prompt_ids or max(own.prompt_ids + own.response_ids) >= self._arch.vocab:
                raise InputError(f"{problem.id}: its tokens do not fit the model's vocabulary. Is the tokenizer right?")
            kind, cause = ("ungradable", own.flaw) if own.flaw else ("overlong", self._excess(own, is_held_out))
            if cause:
                stats.skipped[kind] += 1
                stats.first_skipped.setdefault(kind, f"{problem.id}: {cause}")
                continue
            self._max_length = max(self._max_length, len(own.prompt_ids) + own.response_room)
            content = [problem.id, problem.source, problem.prompt, problem.answer, problem.row]
            self._digest.update(json.dumps(content, default=_stable_text, skipkeys=True).encode())
            if is_held_out:
                stats.problems.add(identity)
            stats.lengths.append(len(own.prompt_ids))
            asked = " ".join(message["content"] for message in problem.messages if message["role"] != "system")
            stats.digest.update(json.dumps([asked, problem.answer], default=_stable_text, skipkeys=True).encode())
            stats.fingerprints.append(hash(" ".join(asked.casefold().split())))
            yield own.stored

    def _excess(self, own: _Candidate, is_held_out: bool) -> str | None:
        prompt, most = len(own.prompt_ids), self._recipe.data.max_prompt_tokens
        if most and prompt > most:
            return f"{prompt} prompt tokens exceed data.max_prompt_tokens={most}"
        length, budget = prompt + own.response_room, self._recipe.train.max_tokens_per_microbatch
        if length > self._arch.max_positions:
            limit = f"the model's {self._arch.max_positions} positions"
        elif length > budget and (self._is_supervised or not is_held_out):
            limit = f"train.max_tokens_per_microbatch={budget}"
        else:
            return None
        response = f"{own.response_room} response tokens"
        response = response if self._is_supervised else f"up to {response} (rollout.max_new_tokens)"
        return f"{prompt} prompt tokens and {response} exceed {limit}"


def _id_prefixes(sources: list[Source]) -> list[str]:
    """What keeps their problems' ids apart: nothing, a folder (verl names every file train.parquet), or a number."""
    paths = [Path(source.path) for source in sources]
    names, in_folders = Counter(path.name for path in paths), Counter(path.parts[-2:] for path in paths)
    return [
        f"{number}/" if in_folders[path.parts[-2:]] > 1 else f"{path.parent.name}/" * (names[path.name] > 1)
        for number, path in enumerate(paths, start=1)
    ]


def _stable_text(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
