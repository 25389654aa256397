"""`moerl score`: apply the recipe's reward to responses that are written already.

data/readers.py reads the file, and rewards/grader.py grades each row as it would in training.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.config.section import BUILTIN
from moerl.data import replies
from moerl.data.problem import Messages, Problem
from moerl.errors import InputError
from moerl.runs.files import scratch_folder
from moerl.runtime.seeds import derive_seed

if TYPE_CHECKING:
    from moerl.data.rendering import Renderer
    from moerl.rewards.grader import Grade
    from moerl.rewards.sample import Sample

log = logging.getLogger(__name__)


def score(
    recipe: RecipeName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows with the data's columns, and a `response`.")],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list with each row's grade.")] = False,
) -> None:
    """Apply the recipe's reward to responses in a file. Exits 1 if too many could not be graded."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl.rewards.grader import require_few_faults

    samples, grades = zip(*_score_file(resolved, file), strict=True)
    if as_json:
        typer.echo(json.dumps([grade.as_fields() for grade in grades], indent=2))
    else:
        _print_grades(samples, grades)
    require_few_faults(grades, resolved.reward, file)


def _score_file(recipe: Recipe, file: str) -> list[tuple[Sample, Grade]]:
    """Grade each row of the file by the training sources' reward, or by `reward.correctness` if theirs differ."""
    from moerl.data.readers import read_responses
    from moerl.rewards import built_in
    from moerl.rewards.grader import Grader, open_pool, reward_of
    from moerl.rewards.sample import Sample

    rewards = {reward_of(source, recipe.reward) for source in recipe.data.train_sources}
    reward = rewards.pop() if len(rewards) == 1 else recipe.reward.correctness
    first, *others = map(recipe.environment_of, recipe.data.train_sources)
    environment = first if all(other == first for other in others) else None
    if environment and environment.agent:
        log.warning(f"No agent runs here, so these are the grades of {reward}, not the scores of {environment.agent}.")
    with open_pool(recipe.reward) as pool:
        grader, samples = Grader(recipe, pool), list[Sample]()
        needs = grader.needs(reward)
        renderer = None
        if needs.token_ids or _needs_template(recipe, reward):
            renderer = _open_renderer(recipe, is_required=needs.token_ids)
        for problem, response in read_responses(recipe.data.like_training(file), needs.answer):
            problem = replace(problem, reward=reward, environment=environment)
            seed = derive_seed(recipe.seed, len(samples))
            if flaw := built_in.flaw(problem, needs.answer):
                raise InputError(f"{problem.id}: {flaw}.")
            turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            turns = [replies.inlined(turn) for turn in turns]
            ids = renderer.encode_response(_text_of(turns)) if renderer and needs.token_ids else []
            turns = [_as_decoded(turn, renderer) if replies.is_own(turn) else turn for turn in turns]
            text = _text_of(turns)
            samples.append(Sample(problem, text, turns, ids, seed, _openings(renderer, problem, turns)))
        pending = [grader.submit([sample]) for sample in samples]
        return [(sample, wait()[0]) for sample, wait in zip(samples, pending, strict=True)]


def _text_of(turns: Messages) -> str:
    return "".join(turn["content"] for turn in turns)


def _as_decoded(reply: dict[str, Any], renderer: Renderer | None) -> dict[str, Any]:
    return reply | {"content": replies.as_decoded(reply["content"], bool(renderer and renderer.has_channels))}


def _needs_template(recipe: Recipe, reward: str) -> bool:
    """Whether grading needs the chat template, to tell where reasoning begins.

    Only the built-in rewards ask that, and the built-in model has no template.
    """
    from moerl.rewards import built_in

    config = recipe.reward
    has_built_in = config.control == "format" or any(not auxiliary.function for auxiliary in config.auxiliary.values())
    return (reward in built_in.CORRECTNESS or has_built_in) and not recipe.model.path.startswith(BUILTIN)


def _open_renderer(recipe: Recipe, is_required: bool) -> Renderer | None:
    """The model's renderer. If its tokenizer is out of reach and not `is_required`, this warns and returns None."""
    from moerl.collector.episodes import open_renderer
    from moerl.data.rendering import NoTokenizerError
    from moerl.models.sources import locate_description

    with scratch_folder() as scratch:
        folder = None
        try:
            folder = locate_description(recipe.model.path, scratch).folder
            return open_renderer(folder, recipe, datetime.now())
        except InputError as error:
            is_out_of_reach = folder is None or isinstance(error, NoTokenizerError)
            if is_required or not is_out_of_reach:
                raise
            log.warning(f"These grades hold only if the model's chat template does not open its reasoning. {error}")
            return None


def _openings(renderer: Renderer | None, problem: Problem, turns: Messages) -> tuple[str, ...]:
    """For each assistant turn, the text that had already opened its reasoning, or an empty string."""
    histories = [turns[:at] for at, turn in enumerate(turns) if replies.is_own(turn)]
    if renderer is None:
        prompt = problem.messages[-1]["content"]
        return tuple(replies.opening_without_template(prompt, history) for history in histories)
    return tuple(renderer.opening(problem, history) for history in histories)


def _print_grades(samples: Sequence[Sample], grades: Sequence[Grade]) -> None:
    rows = []
    for sample, grade in zip(samples, grades, strict=True):
        notes = [f"{name} {value:.3g}" for name, value in (grade.auxiliary | grade.extras).items()]
        if grade.extracted is False:
            is_cut_off = replies.has_open_reasoning(sample.reply)
            notes.append(f"unfinished reasoning: no {replies.CLOSE}" if is_cut_off else "no single final answer")
        scores = ["-" if value is None else f"{value:.3g}" for value in (grade.correctness, grade.reward)]
        rows.append([sample.problem.id, *scores, grade.fault.splitlines()[-1] if grade.fault else ", ".join(notes)])
    print_table(["Row", "Correctness", "Reward", "Notes"], rows, grouped=False)
    if graded := [grade for grade in grades if not grade.fault]:
        accuracy, correctness, reward = (
            fmean(getattr(grade, key) for grade in graded) for key in ("accuracy", "correctness", "reward")
        )
        typer.echo(
            f"Over {len(graded):,} {'row' if len(graded) == 1 else 'rows'}, accuracy is {accuracy:.3f}, "
            f"mean correctness is {correctness:.3f} and mean reward {reward:.3f}."
        )
