"""`moerl score`: the recipe's reward, on responses that are written already."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime

from moerl.config.data import Source
from moerl.config.schema import Recipe
from moerl.data.problem import Problem
from moerl.data.readers import read_responses
from moerl.errors import InputError
from moerl.rewards import built_in
from moerl.rewards.grader import Grade, Grader, open_pool, reward_of
from moerl.rewards.sample import Sample
from moerl.runs.locks import scratch_folder
from moerl.seeds import derive_seed


def score(recipe: Recipe, file: str) -> list[tuple[Problem, Grade]]:
    """With several training sources that differ in their reward, `reward.correctness` is the one."""
    sources = recipe.data.train_sources
    rewards = {reward_of(source, recipe.reward) for source in sources}
    reward = rewards.pop() if len(rewards) == 1 else recipe.reward.correctness
    columns = sources[0].columns if len(sources) == 1 and sources[0].columns else recipe.data.columns
    with open_pool(recipe.reward) as pool:
        grader, samples = Grader(recipe, pool), list[Sample]()
        needs = grader.needs(reward)
        encode = _encoder(recipe) if needs.token_ids else lambda _: []
        for problem, response in read_responses(Source(path=file, columns=columns), needs.answer):
            problem, seed = replace(problem, reward=reward), derive_seed(recipe.seed, len(samples))
            if flaw := built_in.flaw(problem, needs.answer):
                raise InputError(f"{problem.id}: {flaw}.")
            turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            text = "".join(turn["content"] for turn in turns)
            samples.append(Sample(problem, text, turns, encode(text), seed))
        pending = [grader.submit([sample]) for sample in samples]
        return [(sample.problem, wait()[0]) for sample, wait in zip(samples, pending, strict=True)]


def _encoder(recipe: Recipe) -> Callable[[str], list[int]]:
    from moerl.data.rendering import Renderer  # slow to import, and most rewards need no model
    from moerl.models.sources import locate_description

    with scratch_folder() as scratch:
        folder = locate_description(recipe.model.path, scratch).folder
        return Renderer(folder, recipe.data, datetime.now(), None, recipe.model.trust_tokenizer_code).encode_response
