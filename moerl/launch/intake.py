"""Reading a job's data once: every row is checked, measured and stored for the job's processes."""

import hashlib
import itertools
import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moerl.config.data import Source
from moerl.config.schema import Recipe
from moerl.data.batch import Sequence
from moerl.data.problem import Problem
from moerl.data.readers import read_demonstrations, read_problems
from moerl.data.rendering import Renderer
from moerl.data.store import Dataset, Stored
from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.rewards import built_in
from moerl.rewards.grader import Grader, reward_of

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
class Survey:
    """Of one source."""

    name: str
    lengths: array = field(default_factory=lambda: array("i"))
    """Of the prompts that were kept, as are `fingerprints`."""
    fingerprints: array = field(default_factory=lambda: array("q"))
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    digest: Any = field(default_factory=hashlib.sha256)
    """Of the questions and answers alone."""

    def skips(self) -> Iterator[tuple[str, str]]:
        rows = len(self.lengths) + self.skipped.total()
        for kind, count in self.skipped.items():
            yield kind, f"{self.first_skipped[kind]}. In all, {count:,} of {rows:,} rows are {kind}"


@dataclass(frozen=True)
class Intake:
    dataset: Dataset[Any]
    train: list[Survey]
    held_out: dict[str, Survey]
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
        for survey in (*self.train, *self.held_out.values()):
            yield from (f"{text}, and are left out." for _, text in survey.skips())
        for name, count in self.duplicates().items():
            if count:
                yield f"{name}: {count:,} rows repeat an earlier prompt."
        for name, count in self.overlaps().items():
            if count:
                yield f"data.eval.{name}: {count:,} of its {len(self.held_out[name].lengths):,} prompts are trained on."

    def describe(self) -> str:
        counts = [f"{sum(len(own.lengths) for own in self.train):,} rows to train on"]
        return ", ".join(counts + [f"{len(own.lengths):,} held out in {n}" for n, own in self.held_out.items()]) + "."

    def _trained(self) -> np.ndarray:
        return np.concatenate([own.fingerprints for own in self.train])


def take_in_problems(recipe: Recipe, arch: Architecture, renderer: Renderer, grader: Grader, scratch: Path) -> Intake:
    def candidates(source: Source, held_out: bool, folder: str) -> Iterator[_Candidate]:
        reward = reward_of(source, recipe.reward)
        warm_starts = recipe.warm_start.max_updates > 0 and not held_out
        needs_answer = grader.needs(reward).answer or warm_starts
        for batch in itertools.batched(read_problems(source, held_out, needs_answer), _ENCODED_AT_ONCE):
            problems = [replace(problem, id=folder + problem.id, reward=reward) for problem in batch]
            for problem, prompt in zip(problems, renderer.encode_prompts(problems), strict=True):
                answer = renderer.encode_answer(problem) if warm_starts else []
                flaw = built_in.flaw(problem, needs_answer)
                yield _Candidate(
                    problem, prompt, answer, max(recipe.rollout.max_new_tokens, len(answer)), flaw, problem
                )

    return _Sieve(recipe, arch, scratch, is_supervised=False).take_in(candidates)


def take_in_demonstrations(recipe: Recipe, arch: Architecture, renderer: Renderer, scratch: Path) -> Intake:
    def candidates(source: Source, held_out: bool, folder: str) -> Iterator[_Candidate]:
        for problem, response in read_demonstrations(source, held_out):
            problem = replace(problem, id=folder + problem.id, answer=response)
            prompt, (ids, is_own) = renderer.encode_prompt(problem), renderer.encode_demonstration(problem, response)
            sequence = Sequence(prompt, ids, response_mask=None if all(is_own) else np.array(is_own))
            yield _Candidate(problem, prompt, ids, len(ids), None, sequence)

    return _Sieve(recipe, arch, scratch, is_supervised=True).take_in(candidates)


class _Sieve:
    def __init__(self, recipe: Recipe, arch: Architecture, scratch: Path, is_supervised: bool) -> None:
        self._recipe, self._arch, self._scratch, self._is_supervised = recipe, arch, scratch, is_supervised
        self._digest, self._max_length = hashlib.sha256(), 0

    def take_in(self, candidates: Callable[[Source, bool, str], Iterator[_Candidate]]) -> Intake:
        sources, held_out = self._recipe.data.train_sources, self._recipe.data.eval_sources
        numbers = itertools.count()

        def take(source: Source, is_held_out: bool, id_prefix: str = "") -> tuple[Stored[Any], Survey]:
            survey = Survey(source.path)
            kept = self._sift(candidates(source, is_held_out, id_prefix), survey, is_held_out)
            most = self._recipe.eval.max_problems if is_held_out else None
            stored = Stored.write(self._scratch / f"source-{next(numbers)}", itertools.islice(kept, most))
            for kind, text in survey.skips():
                if not stored or kind not in self._recipe.data.skip:
                    raise InputError(f"{text}." + f" data.skip=[{kind}] leaves such rows out." * bool(stored))
            if not stored:
                raise InputError(f"{source.path} has no problems for this split.")
            return stored, survey

        train = [take(source, False, prefix) for source, prefix in zip(sources, _id_prefixes(sources), strict=True)]
        evaluated = {name: take(source, True) for name, source in held_out.items()}
        weights = [source.weight for source in sources if source.weight] or None
        dataset = Dataset([own for own, _ in train], {name: own for name, (own, _) in evaluated.items()}, weights)
        surveys = {name: survey for name, (_, survey) in evaluated.items()}
        return Intake(dataset, [survey for _, survey in train], surveys, self._max_length, self._digest.hexdigest())

    def _sift(self, candidates: Iterable[_Candidate], survey: Survey, is_held_out: bool) -> Iterator[Any]:
        for own in candidates:
            problem = own.problem
            if not own.prompt_ids or max(own.prompt_ids + own.response_ids) >= self._arch.vocab:
                raise InputError(f"{problem.id}: its tokens do not fit the model's vocabulary. Is the tokenizer right?")
            kind, cause = ("ungradable", own.flaw) if own.flaw else ("overlong", self._excess(own, is_held_out))
            if cause:
                survey.skipped[kind] += 1
                survey.first_skipped.setdefault(kind, f"{problem.id}: {cause}")
                continue
            self._max_length = max(self._max_length, len(own.prompt_ids) + own.response_room)
            content = [problem.id, problem.source, problem.prompt, problem.answer, problem.row]
            self._digest.update(json.dumps(content, default=_stable_text, skipkeys=True).encode())
            survey.lengths.append(len(own.prompt_ids))
            asked = " ".join(message["content"] for message in problem.messages if message["role"] != "system")
            survey.digest.update(json.dumps([asked, problem.answer], default=_stable_text, skipkeys=True).encode())
            survey.fingerprints.append(hash(" ".join(asked.casefold().split())))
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
