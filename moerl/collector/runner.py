"""Playing episodes. A single turn goes straight to the sampler, and any other episode is played by its agent."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from moerl import heartbeat
from moerl.collector.batcher import Batcher
from moerl.collector.chat_api import MODEL
from moerl.collector.conversation import Conversation
from moerl.collector.episodes import Context, Episode, Turn, checked_completion
from moerl.collector.gateway import Gateway
from moerl.config.resources import RolloutConfig
from moerl.config.schema import Recipe
from moerl.data.problem import Problem
from moerl.data.rendering import Renderer
from moerl.environments import EpisodeHandle, Outcome, agent_service
from moerl.inference.engine import Completion, ConcurrentEngine, Engine, Prompt, Sampling
from moerl.isolation.coroutines import Clock
from moerl.isolation.pool import Fault, WorkerPool
from moerl.models.architecture import Architecture
from moerl.rewards.sample import Score
from moerl.runtime.background import on_loop

_POLL_SECONDS = 0.05
_BUILT_IN_SECONDS = 3600  # the built-in tools queue for a core, and the sandbox has a time limit of its own

Group = tuple[int, list[Episode]]
"""A problem's index, and its episodes."""
_Event = Group | BaseException | None
"""What the background loop tells the caller's thread: a finished group, a failure, or just to look again."""


class EpisodeRunner:
    """The player of a collector's episodes. `environment.max_concurrent` bounds those of all its batches together."""

    def __init__(
        self, recipe: Recipe, arch: Architecture, renderer: Renderer, engine: Engine, pool: WorkerPool
    ) -> None:
        self._recipe, self._arch, self._renderer, self._engine, self._pool = recipe, arch, renderer, engine, pool
        self._places = asyncio.Semaphore(recipe.environment.max_concurrent)

    def play(self, seeded: list[tuple[Problem, int]], sampling: Sampling, versions: range) -> Iterator[Group]:
        """Each problem's group, as soon as that is over. A token from weights outside `versions` is an error."""
        encoded = self._renderer.encode_prompts([problem for problem, _ in seeded])
        firsts = [(problem, Prompt(ids, seed)) for (problem, seed), ids in zip(seeded, encoded, strict=True)]
        single = {index: first for index, first in enumerate(firsts) if first[0].environment is None}
        played = {index: first for index, first in enumerate(firsts) if index not in single}
        if not played:
            yield from self._single_turns(single, sampling, versions)
            return
        events, most = SimpleQueue[_Event](), self._recipe.environment.max_concurrent
        batcher = Batcher(self._engine, sampling, len(played) * sampling.count, most, partial(events.put, None))
        agents = on_loop(self._run_agents(played, sampling, versions, batcher, events.put))
        try:
            yield from self._single_turns(single, sampling, versions)
            yield from _follow(events, len(played), batcher, sampling)
        finally:
            agents.cancel()

    def _single_turns(
        self, firsts: dict[int, tuple[Problem, Prompt]], sampling: Sampling, versions: range
    ) -> Iterator[Group]:
        indices = list(firsts)
        for position, completions in self._engine.stream([prompt for _, prompt in firsts.values()], sampling):
            problem, prompt = firsts[indices[position]]
            context, opening, group = Context(prompt.ids), self._renderer.opening(problem), []
            for member, completion in enumerate(completions):
                completion = checked_completion(completion, len(prompt.ids), self._arch, versions)
                reply = {"role": "assistant", "content": self._renderer.decode_response(completion.ids)}
                turn = Turn(context, completion, len(prompt.ids) + len(completion.ids), [reply], opening)
                group.append(Episode(problem, prompt.ids, prompt.seed + member, [turn]))
            yield indices[position], group

    async def _run_agents(
        self,
        firsts: dict[int, tuple[Problem, Prompt]],
        sampling: Sampling,
        versions: range,
        batcher: Batcher,
        tell: Callable[[_Event], None],
    ) -> None:
        """Play every episode, and `tell` of each finished group and any failure."""
        unwatched = replace(sampling, interrupt=lambda: None)  # `_follow` looks out for interruptions
        direct = self._engine if isinstance(self._engine, ConcurrentEngine) else None

        async def sample(prompt: Prompt) -> Completion:
            completion = await (direct.sample(prompt, unwatched) if direct else batcher.sample(prompt))
            heartbeat.beat()
            return checked_completion(completion, len(prompt.ids) - prompt.known_routes, self._arch, versions)

        async def play_group(index: int, problem: Problem, first: Prompt) -> None:
            def begin(member: int) -> Conversation:
                episode = Episode(problem, first.ids, first.seed + member)
                return Conversation(episode, self._renderer, sample, sampling.max_new_tokens, first.affinity)

            play = partial(self._play_one, gateway, batcher, problem, first.seed)
            playing = [tasks.create_task(play(partial(begin, member))) for member in range(sampling.count)]
            tell((index, [await episode for episode in playing]))

        settings = _nameable_settings(sampling, self._recipe.rollout)
        try:
            async with Gateway(settings, sampling.stop, tell) as gateway, asyncio.TaskGroup() as tasks:
                for index, first in firsts.items():
                    tasks.create_task(play_group(index, *first))
        except ExceptionGroup as failures:
            tell(failures.exceptions[0])
        except Exception as error:
            tell(error)

    async def _play_one(
        self, gateway: Gateway, batcher: Batcher, problem: Problem, group_seed: int, begin: Callable[[], Conversation]
    ) -> Episode:
        config, attempts = problem.environment, list[Conversation]()
        assert config is not None
        clock = Clock(self._recipe.reward.timeout if config.user_functions else _BUILT_IN_SECONDS)
        async with self._places:
            batcher.loading.add(begin)
            with ExitStack() as endpoint:

                def prepare() -> EpisodeHandle:
                    batcher.loading.discard(begin)
                    endpoint.close()  # an episode begins again if another one took their worker down
                    attempts.append(begin())
                    url, key = endpoint.enter_context(gateway.endpoint(attempts[-1], clock))
                    tools = self._renderer.problem_tools(problem)
                    seed = group_seed % 2**31  # what every random generator takes
                    return EpisodeHandle(url, key, MODEL, problem.messages, tools, problem.row, problem.answer, seed)

                result = await self._pool.coroutines.run(agent_service(config, self._recipe.sandbox), prepare, clock)
        batcher.finish_episode()
        return _finished(attempts[-1] if attempts else begin(), result)


def _nameable_settings(sampling: Sampling, rollout: RolloutConfig) -> dict[str, tuple[float, ...]]:
    """The values that an agent's request may give. One agent serves both training and evaluations."""
    top_ks = sampling.top_k, rollout.top_k
    return {
        "temperature": (sampling.temperature, rollout.temperature),
        "top_p": (sampling.top_p, rollout.top_p),
        "top_k": (*filter(None, top_ks), *((0, -1) if None in top_ks else ())),
    }


def _follow(events: SimpleQueue[_Event], groups: int, batcher: Batcher, sampling: Sampling) -> Iterator[Group]:
    """Yield the groups as they end. Meanwhile, sample for the agents if the engine works in batches."""
    while groups:
        sampling.interrupt()
        batcher.sample_if_due()
        try:
            event = events.get(timeout=_POLL_SECONDS)
        except Empty:
            continue
        heartbeat.beat()
        if isinstance(event, BaseException):
            raise event
        if event is not None:
            groups -= 1
            yield event


def _finished(conversation: Conversation, result: Outcome | Fault) -> Episode:
    """A conversation's episode, with what its agent returned."""
    episode, config = conversation.episode, conversation.episode.problem.environment
    assert config is not None
    cause = None
    if isinstance(result, Outcome):
        episode.score, episode.tool_errors = result.score, result.tool_errors
        episode.malformed_calls += result.invalid_calls
        if not episode.turns:
            cause = f"it ended without a reply from the model. {conversation.last_error or 'It made no valid request.'}"
    elif conversation.is_refused and episode.turns:  # as a fault, a loop without end would escape its penalty
        episode.score, episode.is_forfeit = Score(0.0), True
    else:
        cause = result.cause
    if cause is not None:
        label = config.agent or config.name or "environment.tools"
        episode.fault = f"the environment {label} failed on {episode.problem.id}: {cause}"
    return episode
