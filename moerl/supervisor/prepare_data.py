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
from moerl.data.dataset import Dataset, StoredSequence
from moerl.data.problem import Problem
from moerl.data.readers import NeedsTemplateError, read_demonstrations, read_problems
from moerl.data.rendering import Renderer
from moerl.environments import describe
from moerl.errors import InputError
from moerl.isolation.pool import WorkerPool
from moerl.models.architecture import Architecture
from moerl.rewards import built_in
from moerl.rewards.grader import Grader, reward_of

_ENCODED_AT_ONCE = 512
_CALL_ID = "call00000"  # Mistral's templates ask for nine characters


class _Candidate(NamedTuple):
    """A rendered row that `_RowFilter` has yet to keep or skip."""

    problem: Problem
    prompt_ids: list[int]
    response_ids: list[int]
    """The response's tokens, where the data gives them."""
    response_room: int
    """The most tokens that its response may have."""
    flaw: str | None
    """Why the reward could not grade it."""
    stored: Any
    """What the dataset holds for it, if it is kept."""


@dataclass
class SourceStats:
    """What was kept and skipped of one data source."""

    name: str
    max_problems: int | None = None
    problems: set[int] = field(default_factory=set)
    """The identities of a held-out set's problems. Rows that repeat a prompt are one problem."""
    lengths: array = field(default_factory=lambda: array("i"))
    """The length in tokens of each prompt that was kept."""
    fingerprints: array = field(default_factory=lambda: array("q"))
    """A hash of each prompt that was kept, apart from case and spacing."""
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    digest: Any = field(default_factory=hashlib.sha256)
    """A hash of the kept questions and answers alone."""

    def has_room_for(self, problem: int | None) -> bool:
        """Whether a row with this identity is within `max_problems`. A repeat of a kept problem always is."""
        return self.max_problems is None or len(self.problems) < self.max_problems or problem in self.problems

    def skips(self) -> Iterator[tuple[str, str]]:
        """Each kind of skipped row, with a message that gives the first such row and their number."""
        rows = len(self.lengths) + self.skipped.total()
        for kind, count in self.skipped.items():
            yield kind, f"{self.first_skipped[kind]}. In all, {count:,} of {rows:,} rows are {kind}"


@dataclass(frozen=True)
class PreparedData:
    """A job's stored dataset, with the statistics of each source."""

    dataset: Dataset[Any]
    train: list[SourceStats]
    held_out: dict[str, SourceStats]
    max_length: int
    """The most tokens that any prompt and its response can have, outside an evaluation."""
    digest: str
    """A hash of every kept row, by which a resumed run notices changed data."""
    eval_length: int = 0
    """The most tokens that a held-out prompt and its response can have in an evaluation."""

    def duplicates(self) -> dict[str, int]:
        """How many rows repeat a prompt, apart from case and spacing: in training, and in each held-out set."""
        sets: dict[str, Any] = {"data.train": self._train_fingerprints()}
        sets |= {f"data.eval.{name}": stats.fingerprints for name, stats in self.held_out.items()}
        return {name: len(fingerprints) - len(np.unique(fingerprints)) for name, fingerprints in sets.items()}

    def overlaps(self) -> dict[str, int]:
        """The number of each held-out set's prompts that are also trained on."""
        trained = self._train_fingerprints()
        return {name: int(np.isin(stats.fingerprints, trained).sum()) for name, stats in self.held_out.items()}

    def remarks(self) -> Iterator[str]:
        """The warnings about rows that are skipped, repeated, or both held out and trained on."""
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
        """One line with the number of rows to train on, and in each held-out set."""
        counts = [f"{sum(len(stats.lengths) for stats in self.train):,} rows to train on"]
        counts += [f"{len(stats.lengths):,} held out in {name}" for name, stats in self.held_out.items()]
        return ", ".join(counts) + "."

    def _train_fingerprints(self) -> np.ndarray:
        return np.concatenate([stats.fingerprints for stats in self.train])


def prepare_problems(
    recipe: Recipe, arch: Architecture, renderer: Renderer, grader: Grader, pool: WorkerPool, scratch: Path
) -> PreparedData:
    """Read, check and store the problems of a job that samples. Their environments are loaded in `pool`."""

    def needs_answer(source: Source, held_out: bool) -> bool:
        needs, environment = grader.needs(reward_of(source, recipe.reward)), recipe.environment_of(source)
        may_score_itself = environment is not None and environment.agent is not None
        return (needs.answer and not may_score_itself) or warm_starts(held_out)

    def warm_starts(held_out: bool) -> bool:
        return recipe.warm_start.max_updates > 0 and not held_out

    def read(source: Source, held_out: bool) -> Iterator[Problem]:
        return read_problems(source, held_out, needs_answer(source, held_out), renderer.template is not None)

    def candidates(source: Source, held_out: bool, id_prefix: str, stats: SourceStats) -> Iterator[_Candidate]:
        reward, is_needed = reward_of(source, recipe.reward), needs_answer(source, held_out)
        rows: Iterator[Problem] = map(_Equipper(recipe, source, renderer, pool, samples=True), read(source, held_out))
        if held_out:  # a repeat may come after the last new problem, and only what is wanted is rendered
            rows = (problem for problem in rows if stats.has_room_for(_identity(problem)))
        for batch in itertools.batched(rows, _ENCODED_AT_ONCE):
            problems = [replace(problem, id=id_prefix + problem.id, reward=reward) for problem in batch]
            for problem, prompt in zip(problems, renderer.encode_prompts(problems), strict=True):
                answer = renderer.encode_answer(problem) if warm_starts(held_out) else []
                flaw = built_in.flaw(problem, is_needed, held_out) if is_needed or not problem.has_agent else None
                limit = recipe.eval_protocol().max_new_tokens if held_out else recipe.rollout.max_new_tokens
                response_room = max(limit, len(answer))
                yield _Candidate(problem, prompt, answer, response_room, flaw, problem)

    with _naming_template_key(recipe.data, read):
        return _RowFilter(recipe, arch, scratch, is_supervised=False).prepare(candidates)


def prepare_demonstrations(
    recipe: Recipe, arch: Architecture, renderer: Renderer, pool: WorkerPool, scratch: Path
) -> PreparedData:
    """Read, tokenise and store the conversations of an SFT job. Their prompts show the tools that RL would offer."""
    read = partial(read_demonstrations, has_roles=renderer.template is not None)

    def candidates(source: Source, held_out: bool, id_prefix: str, stats: SourceStats) -> Iterator[_Candidate]:
        equip = _Equipper(recipe, source, renderer, pool, samples=False)
        for problem, response in read(source, held_out):
            problem = replace(equip(problem), id=id_prefix + problem.id, answer=response)
            sequences = renderer.encode_conversation(problem, response)
            prompt, longest = sequences[0].prompt_ids, max(sequences, key=lambda sequence: sequence.input_length)
            rest = (longest.prompt_ids + longest.response_ids)[len(prompt) :]
            yield _Candidate(problem, prompt, rest, len(rest), None, sequences)
            if not stats.has_room_for(None):
                return

    with _naming_template_key(recipe.data, read):
        return _RowFilter(recipe, arch, scratch, is_supervised=True).prepare(candidates)


class _Equipper:
    """A function that gives each of a source's problems its environment and tools, which it checks on the first."""

    def __init__(self, recipe: Recipe, source: Source, renderer: Renderer, pool: WorkerPool, samples: bool) -> None:
        self._environment = environment = recipe.environment_of(source)
        self._renderer, self._samples, self._is_checked, self._tools = renderer, samples, False, None
        if environment and (samples or environment.tools):
            self._tools = describe(pool, environment, recipe.sandbox)

    def __call__(self, problem: Problem) -> Problem:
        if (environment := self._environment) is None:
            return problem
        problem = replace(problem, environment=environment, tools=self._tools)
        if not self._is_checked:
            self._is_checked = True
            if problem.tools:
                self._renderer.require_tool_calls(problem)
            if self._samples and not environment.agent:  # an agent chooses its own roles
                self._try_output(problem, environment.role)
        return problem

    def _try_output(self, problem: Problem, role: str) -> None:
        """Render a reply and what the environment answers, which refuses a role that the template does not show."""
        reply: dict[str, Any] = {"role": "assistant", "content": "A reply."}
        output = {"role": role, "content": "An output."}
        if problem.tools:
            name = problem.tools[0]["function"]["name"]
            call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {}}}
            reply |= {"content": "", "tool_calls": [call]}
            output |= {"tool_call_id": _CALL_ID, "name": name}
        self._renderer.encode_following(problem, reply, [output])


def _identity(problem: Problem) -> int:
    """A hash that all rows of one problem share. In an environment, one prompt may open tasks with other answers."""
    shared = [
        problem.messages,
        problem.tools or problem.column("tools"),
        problem.answer if problem.environment else None,
    ]
    return hash(json.dumps(shared, default=_stable_text, skipkeys=True))


@contextmanager
def _naming_template_key(data: DataConfig, read: Callable[[Source, bool], Iterator[Any]]) -> Iterator[None]:
    """Make a `NeedsTemplateError` name the right key.

    That is `data.prompt_template` if every source that would take it needs the same template, or else the source's own.
    """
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
        if len({error.cause.advice("") if error else None for error in needs.values()}) == 1:
            raise
        key, first = next((key, error) for key, error in needs.items() if error)
        raise NeedsTemplateError(first.place, first.cause, f"{key}.prompt_template") from None


class _RowFilter:
    """A filter that stores the rows that a job can use, and counts those that are overlong or ungradable."""

    def __init__(self, recipe: Recipe, arch: Architecture, scratch: Path, is_supervised: bool) -> None:
        self._recipe, self._arch, self._scratch, self._is_supervised = recipe, arch, scratch, is_supervised
        self._digest, self._max_length, self._eval_length = hashlib.sha256(), 0, 0

    def prepare(self, candidates: Callable[[Source, bool, str, SourceStats], Iterator[_Candidate]]) -> PreparedData:
        sources, held_out = self._recipe.data.train_sources, self._recipe.data.eval_sources
        numbers = itertools.count()

        def take(source: Source, is_held_out: bool, id_prefix: str = "") -> tuple[StoredSequence[Any], SourceStats]:
            stats = SourceStats(source.path, self._recipe.eval.max_problems if is_held_out else None)
            kept = self._filter(candidates(source, is_held_out, id_prefix, stats), stats, is_held_out)
            stored = StoredSequence.write(self._scratch / f"source-{next(numbers)}", kept)
            for kind, text in stats.skips():
                if not stored or kind not in self._recipe.data.skip:
                    advice = f" data.skip=[{kind}] leaves such rows out." if stored else ""
                    raise InputError(f"{text}.{advice}")
            if not stored:
                raise InputError(f"{source.path} has no problems for this split.")
            return stored, stats

        train = [take(source, False, prefix) for source, prefix in zip(sources, _id_prefixes(sources), strict=True)]
        evaluated = {name: take(source, True) for name, source in held_out.items()}
        weights = [source.weight for source in sources if source.weight] or None
        held_out_stats = {name: stats for name, (_, stats) in evaluated.items()}
        dataset = Dataset([rows for rows, _ in train], {name: rows for name, (rows, _) in evaluated.items()}, weights)
        train_stats = [stats for _, stats in train]
        digest = self._digest.hexdigest()
        return PreparedData(dataset, train_stats, held_out_stats, self._max_length, digest, self._eval_length)

    def _filter(self, candidates: Iterable[_Candidate], stats: SourceStats, is_held_out: bool) -> Iterator[Any]:
        for candidate in candidates:
            problem = candidate.problem
            # A loss is measured on conversations, and two that begin alike are still two.
            merges_repeats = is_held_out and not self._is_supervised
            identity = _identity(problem) if merges_repeats else len(stats.lengths)
            if not stats.has_room_for(identity):
                continue
            if not candidate.prompt_ids or max(candidate.prompt_ids + candidate.response_ids) >= self._arch.vocab:
                raise InputError(f"{problem.id}: its tokens do not fit the model's vocabulary. Is the tokenizer right?")
            if cause := candidate.flaw or self._why_overlong(candidate, is_held_out):
                kind = "ungradable" if candidate.flaw else "overlong"
                stats.skipped[kind] += 1
                stats.first_skipped.setdefault(kind, f"{problem.id}: {cause}")
                continue
            self._measure(candidate, is_held_out)
            content = [problem.id, problem.source, problem.prompt, problem.answer, problem.row]
            self._digest.update(json.dumps(content, default=_stable_text, skipkeys=True).encode())
            if is_held_out:
                stats.problems.add(identity)
            stats.lengths.append(len(candidate.prompt_ids))
            asked = " ".join(message["content"] for message in problem.messages if message["role"] != "system")
            stats.digest.update(json.dumps([asked, problem.answer], default=_stable_text, skipkeys=True).encode())
            stats.fingerprints.append(hash(" ".join(asked.casefold().split())))
            yield candidate.stored

    def _measure(self, candidate: _Candidate, is_held_out: bool) -> None:
        prompt, room = len(candidate.prompt_ids), candidate.response_room
        if is_held_out and not self._is_supervised:
            self._eval_length = max(self._eval_length, prompt + room)
            # The sampler checks and the drift probe use these prompts too, at training's length.
            room = min(self._recipe.rollout.max_new_tokens, self._arch.max_positions - prompt)
        self._max_length = max(self._max_length, prompt + room)

    def _why_overlong(self, candidate: _Candidate, is_held_out: bool) -> str | None:
        prompt, most = len(candidate.prompt_ids), self._recipe.data.max_prompt_tokens
        if most and prompt > most:
            return f"{prompt} prompt tokens exceed data.max_prompt_tokens={most}"
        length, budget = prompt + candidate.response_room, self._recipe.train.max_tokens_per_microbatch
        if length > self._arch.max_positions:
            limit = f"the model's {self._arch.max_positions} positions"
        elif length > budget and (self._is_supervised or not is_held_out):
            limit = f"train.max_tokens_per_microbatch={budget}"
        else:
            return None
        response = f"{candidate.response_room} response tokens"
        if not self._is_supervised:
            section = "eval" if is_held_out and self._recipe.eval.max_new_tokens else "rollout"
            response = f"up to {response} ({section}.max_new_tokens)"
        return f"{prompt} prompt tokens and {response} exceed {limit}"


def _id_prefixes(sources: list[Source]) -> list[str]:
    """For each source, the prefix that keeps its problems' ids apart from the others'.

    That is nothing, or its folder if files share a name (verl names every file train.parquet), or else its number.
    """
    paths = [Path(source.path) for source in sources]
    names, in_folders = Counter(path.name for path in paths), Counter(path.parts[-2:] for path in paths)
    prefixes = []
    for number, path in enumerate(paths, start=1):
        if in_folders[path.parts[-2:]] > 1:
            prefixes.append(f"{number}/")
        else:
            prefixes.append(f"{path.parent.name}/" if names[path.name] > 1 else "")
    return prefixes


def _stable_text(value: Any) -> Any:
    """A JSON form for a value that has none. A set is sorted, so that every process gets the same text."""
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
