"""`moerl score`: the recipe's reward, on responses that are written already."""

import logging
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING

from moerl.config.schema import Recipe
from moerl.config.section import BUILTIN
from moerl.data import reasoning
from moerl.data.problem import Messages, Problem
from moerl.data.readers import read_responses
from moerl.errors import InputError
from moerl.rewards import built_in
from moerl.rewards.grader import Grade, Grader, open_pool, reward_of
from moerl.rewards.sample import Sample
from moerl.runs.locks import scratch_folder
from moerl.seeds import derive_seed

if TYPE_CHECKING:
    from moerl.data.rendering import Renderer

log = logging.getLogger(__name__)


def score(recipe: Recipe, file: str) -> list[tuple[Sample, Grade]]:
    """With several training sources that differ in their reward, `reward.correctness` is the one."""
    sources = recipe.data.train_sources
    rewards = {reward_of(source, recipe.reward) for source in sources}
    reward = rewards.pop() if len(rewards) == 1 else recipe.reward.correctness
    with open_pool(recipe.reward) as pool:
        grader, samples = Grader(recipe, pool), list[Sample]()
        needs = grader.needs(reward)
        renderer = None
        if needs.token_ids or _needs_template(recipe, reward):
            renderer = _open_renderer(recipe, is_required=needs.token_ids)
        for problem, response in read_responses(recipe.data.like_training(file), needs.answer):
            problem, seed = replace(problem, reward=reward), derive_seed(recipe.seed, len(samples))
            if flaw := built_in.flaw(problem, needs.answer):
                raise InputError(f"{problem.id}: {flaw}.")
            turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            turns = [reasoning.inlined(turn) for turn in turns]
            text = "".join(turn["content"] for turn in turns)
            ids = renderer.encode_response(text) if renderer and needs.token_ids else []
            samples.append(Sample(problem, text, turns, ids, seed, _openings(renderer, problem, turns)))
        pending = [grader.submit([sample]) for sample in samples]
        return [(sample, wait()[0]) for sample, wait in zip(samples, pending, strict=True)]


def _needs_template(recipe: Recipe, reward: str) -> bool:
    """Only the built-in rewards ask where reasoning begins, and the built-in model has no template."""
    config = recipe.reward
    has_built_in = config.control == "format" or any(not each.function for each in config.auxiliary.values())
    return (reward in built_in.CORRECTNESS or has_built_in) and not recipe.model.path.startswith(BUILTIN)


def _open_renderer(recipe: Recipe, is_required: bool) -> "Renderer | None":
    from moerl.data.rendering import NoTokenizerError  # these take seconds to import
    from moerl.models.sources import locate_description
    from moerl.rollout.episodes import open_renderer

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


def _openings(renderer: "Renderer | None", problem: Problem, turns: Messages) -> tuple[str, ...]:
    histories = [turns[:at] for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    if renderer is None:
        return tuple(reasoning.opening_without_template(problem.messages[-1]["content"], each) for each in histories)
    return tuple(renderer.opening(problem, history) for history in histories)
