"""A sampler that says exactly what a test wants, and a collector around it."""

from dataclasses import replace
from datetime import datetime

import numpy as np

from moerl.collector.collector import Collector
from moerl.collector.episodes import open_renderer
from moerl.data.dataset import Dataset
from moerl.data.problem import Problem
from moerl.data.rendering import load_tokenizer
from moerl.environments import describe
from moerl.inference.engine import Completion, Engine
from moerl.models.spec import ModelSpec
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.seeds import derive_seed
from tests.support.models import END_OF_TURN, make_tokenizer
from tests.support.training import make_recipe


class Scripted(Engine):
    def __init__(self, responses, version=0, missing_routes=0):
        self.responses, self.version, self.missing_routes, self.prompts = responses, version, missing_routes, []

    def stream(self, prompts, sampling):
        self.prompts += prompts
        for index, prompt in enumerate(prompts):
            yield index, [self._say(prompt, ids, sampling) for ids in self.responses[: sampling.count]]

    def _say(self, prompt, ids, sampling):
        ids = ids[: prompt.max_new_tokens]
        routes = np.tile([0, 1], (len(prompt.ids) - prompt.known_routes + len(ids) - 1 - self.missing_routes, 2, 1))
        finish = "stop" if ids[-1] in sampling.stop_ids else "length"
        return Completion(
            ids, -0.25 * np.arange(len(ids), dtype=np.float32), routes, finish, np.full(len(ids), self.version)
        )


class Conversing(Scripted):
    """Each member of a group has a script of turns, as ids. A turn's number is added to the routes that it reports.

    A prompt that continues a reply gets that script's next turn, or its last again. Any other gets a first turn.
    """

    def __init__(self, *scripts):
        super().__init__([script[0] for script in scripts])
        self.scripts, self.routes_sent, self._next = scripts, 0, {}
        bases = [derive_seed(0, "eval", "p:1"), *(derive_seed(0, "sample", at) for at in range(64))]
        self._members = {base + member: member for base in bases for member in range(len(scripts))}

    def stream(self, prompts, sampling):
        self.prompts += prompts
        for index, prompt in reversed(list(enumerate(prompts))):
            yield index, [self._reply(prompt, member, sampling) for member in range(sampling.count)]

    def _reply(self, prompt, offset, sampling):
        member, turn = self._members.get(prompt.seed + offset, 0), 0
        if prompt.known_routes:
            member, turn = self._next[tuple(prompt.ids[: prompt.known_routes])]
        script = self.scripts[member]
        completion = self._say(prompt, script[min(turn, len(script) - 1)], sampling)
        completion.routes[:] += turn % 4
        self._next[(*prompt.ids, *completion.ids[:-1])] = member, turn + 1
        self.routes_sent += len(completion.routes)
        return completion


def spelt(text):
    """A token for each character, which is not how the tokenizer would encode '12'."""
    tokenizer = make_tokenizer()
    return [token for character in text for token in tokenizer.encode(character, add_special_tokens=False)]


def saying(*scripts):
    """`Conversing` for the tests' own tokenizer, from texts."""
    return Conversing(*([[*spelt(turn), END_OF_TURN] for turn in script] for script in scripts))


def with_environment(problem, recipe, pool):
    """The problem as start-up leaves it."""
    if not recipe.environment.is_on:
        return problem
    return replace(problem, environment=recipe.environment, tools=describe(pool, recipe.environment, recipe.sandbox))


def make_collector(model, folder, pool, engine, max_new_tokens=4, prompt="6+6", tokenizer=None, **sections):
    """A real collector that writes to `folder`. Every group has the same problem, whose answer is 12.

    `tokenizer` is a folder with another one than the model's.
    """
    rollout = {"prompts_per_step": 4, "max_new_tokens": max_new_tokens} | sections.pop("rollout", {})
    rollout["group_size"] = rollout.get("group_size") or len(engine.responses)
    recipe = make_recipe(run_dir=str(folder), rollout=rollout, **{"reward": {"correctness": "exact"}} | sections)
    problem = Problem("p:1", "p", prompt, "12", {"level": 3}, recipe.reward.correctness)
    problems = [with_environment(problem, recipe, pool)]
    renderer, arch = open_renderer(tokenizer or model, recipe, datetime.now()), ModelSpec.read(model).arch
    (folder / "manifest.json").write_text('{"format_version": 1}')
    return Collector(recipe, arch, Dataset([problems], {"held": problems}), renderer, engine, pool)


def first_output(model, folder, pool, reply, **environment):
    """What an environment answers to this reply, or None if it ends the episode."""
    tokenizer = load_tokenizer(model)
    script = [[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in (reply, "")]
    settings = {"environment": {"max_turns": 2} | environment, "rollout": {"prompts_per_step": 1}}
    settings |= {"sandbox": {"timeout": 20}} if environment.get("name") == "python" else {}
    make_collector(
        model, folder, pool, Conversing(script, script), 999, train={"updates_per_step": 1}, **settings
    ).collect(Progress())
    outputs = [message["content"] for message in rows_of(folder)[0]["messages"] if message["role"] != "assistant"]
    return outputs[0] if outputs else None


def rows_of(folder, step=1):
    return list(files.read_jsonl(RunDirectory(folder).rollouts(step)))
