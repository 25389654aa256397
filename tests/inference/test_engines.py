"""One contract for both engines. The vLLM one is a real server, started as a job starts it."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from moerl.errors import RunError
from moerl.inference.engine import ConcurrentEngine, Prompt, Sampling
from moerl.inference.transformers_engine import TransformersEngine
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import in_chunks
from moerl.runtime.background import on_loop
from moerl.runtime.fingerprints import fingerprints
from moerl.training.supervised import supervised_update
from moerl.training.verification import check_weights
from tests.support.marks import slow
from tests.support.models import END_OF_TURN, EOS, make_tokenizer
from tests.support.oracle import Oracle
from tests.support.servers import client
from tests.support.training import make_recipe, make_trainer, random_sequences, score_packed, whole_weights

RECIPE = make_recipe(rollout={"max_concurrent": 64})
LONG_PROMPT = list(range(3, 103))  # several cache blocks
PROMPTS = [Prompt([1, 50, 7], 10), Prompt(LONG_PROMPT, 20), Prompt([9], 30)]


def sampling(count=4, tokens=12, temperature=1.0, stop_ids=(EOS, END_OF_TURN)):
    return Sampling(count, tokens, temperature, stop_ids)


@pytest.fixture(scope="module", params=["transformers-qwen", "transformers-granite", "vllm-qwen", slow("vllm-granite")])
def started(request, served, tiny_model, tmp_path_factory):
    kind, variant = request.param.split("-")
    spec = ModelSpec.read(tiny_model(variant))
    if kind == "vllm":
        return client([served(variant)[0]], spec, RECIPE, tmp_path_factory.mktemp("chunks")), spec.folder
    return TransformersEngine(spec, torch.float32, torch.device("cpu"), RECIPE.rollout, 64), spec.folder


@pytest.fixture
def oracle(started):
    return Oracle(started[1])


@pytest.fixture
def engine(started, oracle):
    started[0].load_weights(in_chunks([oracle.weights()], 100_000), version=7)
    return started[0]


def assert_matches(oracle, prompts, groups, temperature=1.0):
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            expected = oracle.logprobs(prompt.ids, completion.ids, temperature).detach().numpy()
            assert np.abs(completion.logprobs - expected).max() < 1e-4
            assert np.array_equal(np.sort(completion.routes), np.sort(oracle.routes))


def ids_of(groups):
    return [[completion.ids for completion in group] for group in groups]


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_logprobs_and_routes_are_the_models_over_the_whole_vocabulary(engine, oracle, temperature):
    """The checkpoint's generation config asks for top-p and top-k, which would show here."""
    groups = engine.generate(PROMPTS, sampling(temperature=temperature))
    assert [len(group) for group in groups] == [4, 4, 4]
    assert {completion.policy_version for group in groups for completion in group} == {7}
    assert_matches(oracle, PROMPTS, groups, temperature)


def test_a_cached_prompt_gives_the_same_routes_as_a_cold_one(engine, oracle):
    cold, cached = (engine.generate(PROMPTS[1:2], sampling(count=1)) for _ in range(2))
    assert ids_of(cold) == ids_of(cached)
    assert_matches(oracle, PROMPTS[1:2] * 2, cold + cached)


@pytest.mark.parametrize("known", [37, 99, 100])
def test_only_the_routes_that_are_not_known_come_back_whatever_is_cached(engine, oracle, known):
    """The first request finds an empty cache. The last shows that skipped routes are still there for others."""
    for skipped, tokens in [(known, 5), (known, 5), (known, 1), (0, 5)]:
        (group,) = engine.generate([Prompt(LONG_PROMPT, 3, known_routes=skipped)], sampling(2, tokens, stop_ids=()))
        for completion in group:
            oracle.logprobs(LONG_PROMPT, completion.ids)
            assert len(completion.routes) == 100 + tokens - 1 - skipped
            assert np.array_equal(np.sort(completion.routes), np.sort(oracle.routes[skipped:]))


def test_concurrent_episodes_receive_each_tokens_routes_once(engine, oracle):
    if not isinstance(engine, ConcurrentEngine):
        pytest.skip("this engine samples in batches")

    async def play(seed):
        ids, routes = [], []
        for turn in range(6):
            ids += LONG_PROMPT[seed + turn :][:11]
            prompt = Prompt(list(ids), seed, known_routes=sum(map(len, routes)))
            completion = await engine.sample(prompt, sampling(4, 3, stop_ids=()))
            ids += completion.ids
            routes.append(completion.routes)
        return ids, np.concatenate(routes)

    async def play_all():
        return await asyncio.gather(*map(play, range(8)))

    before, episodes = engine.routes_received, on_loop(play_all()).result()
    assert engine.routes_received - before == sum(len(ids) - 1 for ids, _ in episodes)
    for ids, routes in episodes:
        oracle.logprobs(ids[:1], ids[1:])
        assert np.array_equal(np.sort(routes), np.sort(oracle.routes))


def test_a_stop_text_ends_a_response_at_the_token_that_completes_it(started, engine, oracle):
    if isinstance(engine, ConcurrentEngine) and ModelSpec.read(started[1]).config.model_type != "qwen3_moe":
        pytest.skip("this server was started without stop texts")
    decode, free = make_tokenizer().decode, sampling(24, 30, stop_ids=())
    prompt = Prompt(make_tokenizer().encode("a 1<end>"), 5)
    (unstopped,) = ids_of(engine.generate([prompt], free))
    spanning = [text[5:8] for ids in unstopped[:6] if (text := decode(ids)).isascii()]
    stop = (*spanning, "1", "<end>", "a 1")  # across tokens, inside a token, special, and in the prompt
    ends = [next((n for n in range(1, 31) if any(text in decode(ids[:n]) for text in stop)), None) for ids in unstopped]
    assert spanning and len(set(ends)) > 5
    for limit in (30, max(filter(None, ends)), 3):
        (group,) = engine.generate([prompt], replace(free, stop=stop, max_new_tokens=limit))
        for completion, ids, end in zip(group, unstopped, ends, strict=True):
            expected = (ids[:end], "stop") if end and end <= limit else (ids[:limit], "length")
            assert (completion.ids, completion.finish) == expected
    assert_matches(oracle, [prompt], [group])


def test_samples_follow_the_distribution_including_ids_beyond_the_tokenizer(engine, oracle):
    groups = engine.generate([Prompt([1, 50, 7], 50 * index) for index in range(20)], sampling(50, 1, 0.5))
    counts = np.bincount([completion.ids[0] for group in groups for completion in group], minlength=131)
    expected = oracle.distribution([1, 50, 7], [0], 0.5)[0].exp().detach().numpy()
    assert np.abs(np.cumsum(counts / 1000 - expected)).max() < 0.06  # Kolmogorov's 0.1% level
    assert len(counts) == 131 and counts[120:].sum() > 0


def test_greedy_takes_the_most_likely_token(engine, oracle):
    for prompt, (completion,) in zip(PROMPTS, engine.generate(PROMPTS, sampling(1, temperature=0.0)), strict=True):
        assert oracle.distribution(prompt.ids, completion.ids).argmax(-1).tolist() == completion.ids


def test_a_seed_decides_its_sample_whatever_shares_the_batch(engine):
    (group,) = ids_of(engine.generate([Prompt([9], 2**62 - 1)], sampling()))
    assert len({tuple(ids) for ids in group}) == 4
    crowded = ids_of(engine.generate([*PROMPTS, Prompt([9], 2**62)], sampling(count=3)))
    assert crowded[-1] == group[1:] != crowded[-2]


def test_any_stop_id_ends_a_response_even_at_the_limit(engine):
    def only(tokens, stop_ids):
        ((completion,),) = engine.generate([Prompt([9], 5)], sampling(1, tokens, stop_ids=stop_ids))
        assert len(completion.logprobs) == len(completion.routes) == len(completion.ids)
        return completion.ids, completion.finish

    free, finish = only(8, ())
    assert (len(free), finish) == (8, "length") and free[3] not in free[:3]
    unused = min(set(range(131)) - set(free))
    assert only(8, (unused, free[3])) == only(4, (free[3], unused)) == (free[:4], "stop")
    assert only(3, (free[3],)) == (free[:3], "length")


def test_each_prompt_may_have_a_lower_limit_of_its_own(engine):
    groups = engine.generate([Prompt([9], 5, 2), Prompt([9], 5), Prompt([9], 5, 4)], sampling(1, 6, stop_ids=()))
    (short,), (whole,), (middle,) = ids_of(groups)
    assert (short, middle, len(whole)) == (whole[:2], whole[:4], 6)
    assert {group[0].finish for group in groups} == {"length"}


def test_a_sync_reaches_every_weight_and_leaves_no_stale_cache(ranks, started, engine):
    from moerl.batch import MicroBatch, TokenSequence

    def sync_and_compare():
        trainer = make_trainer(started[1])
        for version in (8, 9):
            before = engine.generate(PROMPTS, sampling())  # fills the prefix cache
            supervised_update(trainer, random_sequences(), 1e-2, 100)
            engine.load_weights(in_chunks([whole_weights(trainer)], 1), version)
            after = engine.generate(PROMPTS, sampling())
            gaps = []
            for groups in (before, after):
                pairs = [(prompt, each) for prompt, group in zip(PROMPTS, groups, strict=True) for each in group]
                sequences = [TokenSequence(prompt.ids, c.ids, 0.0, c.logprobs, c.routes) for prompt, c in pairs]
                logprobs = score_packed(trainer, sequences, replay=True).logprobs
                gaps.append((logprobs - MicroBatch.pack(sequences).sampler_logprobs).abs().max())
            assert gaps[0] > 0.1 and gaps[1] < 1e-4
            assert after[0][0].policy_version == version

    ranks(1).run(sync_and_compare)


def test_fingerprints_find_the_weights_in_the_engines_own_layout_and_name_swapped_experts(started, engine, oracle):
    weights, spec = oracle.weights(), ModelSpec.read(started[1])
    expected = [fingerprints((name, weights[name]) for name in entry.in_memory.shapes) for entry in spec.weights]
    assert check_weights("", "X", engine.fingerprints()["the sampler"], expected).fault is None
    name = next(name for name in weights if ".layers.1." in name and name.endswith("gate_up_proj"))
    engine.load_weights([weights | {name: weights[name][[0, 1, 5, 3, 4, 2, 6, 7]]}], version=8)
    assert (
        check_weights("", "X", engine.fingerprints()["the sampler"], expected).fault
        == f"experts 2 and 5 are swapped in {name}, as X holds it"
    )


def test_nothing_is_sampled_after_an_incomplete_sync(engine, oracle):
    weights = oracle.weights()
    del weights[next(name for name in weights if name.endswith("experts.down_proj"))]
    with pytest.raises(RunError):
        engine.load_weights([weights], version=8)
    with pytest.raises(RunError):
        engine.generate(PROMPTS, sampling())
