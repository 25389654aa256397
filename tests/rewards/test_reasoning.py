"""Unfinished reasoning earns nothing, wherever a response is graded."""

import json
from datetime import datetime

import numpy as np
import pytest

from moerl.collector.collector import Collector
from moerl.collector.episodes import open_renderer
from moerl.config.task import Source
from moerl.data.dataset import Dataset
from moerl.data.generated import generate_task
from moerl.data.problem import Problem
from moerl.models.spec import ModelSpec
from moerl.rewards.audit import probe_reward
from moerl.rewards.grader import Grader
from moerl.rewards.sample import Sample
from moerl.runs import files
from moerl.runs.directory import Progress
from tests.support.scripted import Conversing, with_environment
from tests.support.templates import save_model
from tests.support.training import make_recipe

UNGATED = {"gate": "none", "weight": 1}


def solved(reward):
    """A problem, and a reply that solves it."""
    if reward == "gym":
        problem = next(generate_task(Source(path="gym:chain_sum", options={"size": 1}), False))
        return Problem(**vars(problem) | {"reward": "gym"}), f"\\boxed{{{problem.answer}}}"
    row = {"nums": [3, 4], "tests": "assert f() == 7"}
    reply = {"code": "```python\ndef f(): return 7\n```", "countdown": "\\boxed{3+4}"}.get(reward, "\\boxed{7}")
    return Problem("p:1", "p", "3 + 4?", "7", row, reward), reply


@pytest.mark.parametrize("reward", ["math", "exact", "f1", "countdown", "gym", "code"])
def test_no_built_in_reward_pays_for_it(pool, request, reward):
    if reward == "code":
        request.getfixturevalue("bubblewrap")
    problem, right = solved(reward)
    auxiliary = {"format": UNGATED | {"pattern": "."}, "brevity": UNGATED, "variety": UNGATED}
    grader = Grader(make_recipe(reward={"auxiliary": auxiliary}), pool)
    finished = [("<think>\n", f"Hm.</think>{right}"), ("", f"<think>Hm.</think>{right}"), ("", right)]
    unfinished = [("<think>\n", right), ("", f"<think>{right}"), ("<think>", f"</think>{right}<think>Or")]
    grades = grader.submit([Sample.of(problem, text, [1], opening=tag) for tag, text in finished + unfinished])()
    assert all(grade.correctness == 1 and min(grade.auxiliary.values()) > 0.9 for grade in grades[:3])
    assert [(grade.reward, grade.extracted) for grade in grades[3:]] == [(0, False)] * 3


@pytest.mark.parametrize("pattern", [r"^<think>\n.*</think>\n7$", r"^[^<]*</think>"])
def test_a_format_may_be_written_with_the_prompts_tag_or_without(pool, pattern):
    grader = Grader(make_recipe(reward={"auxiliary": {"format": UNGATED | {"pattern": pattern}}}), pool)
    (grade,) = grader.submit([Sample.of(solved("exact")[0], "Hm.</think>\n7", [1], opening="<think>\n")])()
    assert grade.auxiliary == {"format": 1}


@pytest.fixture
def play(tiny_model, tmp_path, pool):
    """play(template, scripts, ...) gives the trained sequences of one group, their rows, and the collector."""

    def run(name, *scripts, prompt="3 + 4?", model=None, reward=None, **sections):
        tokenizer = save_model(tmp_path / "model", name, **model or {})
        rollout = {"prompts_per_step": 4, "group_size": len(scripts), "max_new_tokens": 200}
        reward = {"correctness": "exact"} | (reward or {})
        recipe = make_recipe(run_dir=str(tmp_path), rollout=rollout, reward=reward, eval={"samples": 2}, **sections)
        renderer, problems = (
            open_renderer(tmp_path / "model", recipe, datetime.now()),
            [with_environment(Problem("p:1", "p", prompt, "7", {}, "exact"), recipe, pool)],
        )
        (tmp_path / "manifest.json").write_text('{"format_version": 1}')
        engine = Conversing(*([tokenizer.encode(turn) for turn in script] for script in scripts))
        arch = ModelSpec.read(tiny_model()).arch
        collector = Collector(recipe, arch, Dataset([problems], {"held": problems}), renderer, engine, pool)
        group = collector.collect(Progress()).groups[0]
        return group, tokenizer, collector

    return run


@pytest.mark.parametrize("special_think", [False, True])
def test_in_training_and_evaluation_even_if_the_tags_are_special_tokens(play, tmp_path, special_think):
    scripts = ["\\boxed{7}<|im_end|>"], ["Is it \\boxed{8}?</think>\\boxed{7}<|im_end|>"]
    group, _, collector = play("qwen3_thinking_2507", *scripts, model={"special_think": special_think})
    assert [sequence.reward for sequence in group] == [0, 1]
    collector.evaluate(0)
    assert [row["correctness"] for row in files.read_jsonl(tmp_path / "eval/held/step_000000.jsonl")] == [0, 1]


def harmony(*messages, end="<|return|>"):
    """gpt-oss's reply of these (channel, text) messages."""
    return "<|end|><|start|>assistant".join(f"<|channel|>{name}<|message|>{text}" for name, text in messages) + end


SEVEN = "\\boxed{7}"
FINISHED = [
    harmony(("analysis", "\\boxed{8}?"), ("final", SEVEN)),
    harmony(("final", SEVEN)),
    harmony(("analysis", "<think>"), ("commentary", "\\boxed{8}"), ("final <|constrain|>json", SEVEN)),
]
UNFINISHED = [
    harmony(("analysis", SEVEN)),
    harmony(("analysis", f"</think>{SEVEN}")),
    harmony(("analysis", "Hm."), ("commentary", SEVEN)),
    harmony(("analysis", "Hm."), ("commentary to=functions.add json", SEVEN), end="<|call|>"),
    harmony(("analysis", SEVEN), end="<|end|><|start|>assistant<|return|>"),
    harmony(("final", SEVEN), ("analysis", "Or not.")),
]


def test_only_gpt_osss_final_channel_is_its_answer(play, tmp_path):
    scripts = [[text] for text in [*FINISHED, *UNFINISHED, f"{SEVEN}<|return|>", "<|return|>"]]
    reward = {"auxiliary": {"format": UNGATED, "brevity": UNGATED}}
    group, _, collector = play("gptoss", *scripts, reward=reward)
    assert all(each.reward > 2 for each in group[:3]) and not any(each.reward for each in group[3:])
    *_, collector = play("gptoss", FINISHED[:1], UNFINISHED[2:3])
    collector.evaluate(0)
    assert [row["correctness"] for row in files.read_jsonl(tmp_path / "eval/held/step_000000.jsonl")] == [1, 0]


def test_gpt_oss_changes_channel_only_by_its_special_tokens(tmp_path):
    tokenizer = save_model(tmp_path, "gptoss", stops=["<|endoftext|>"])
    renderer = open_renderer(tmp_path, make_recipe(), datetime.now())
    assert renderer.decode_prompt(renderer.stop_ids) == "<|endoftext|><|return|><|call|>"
    spelt = tokenizer.encode(f"<|end|><|channel|>final<|message|>{SEVEN}", split_special_tokens=True)
    assert "</think>" not in renderer.decode_response(tokenizer.encode("<|channel|>analysis<|message|>") + spelt)


def test_gpt_osss_own_call_is_a_use_of_a_tool(play, asking_again):
    call = harmony(("analysis", "Ask."), ("commentary to=functions.add json", "?"), end="<|call|>")
    environment, reward = asking_again | {"role": "user"}, {"auxiliary": {"tool_use": {"weight": 0.5}}}
    group, *_ = play("gptoss", [call, FINISHED[1]], FINISHED[1:2], environment=environment, reward=reward)
    assert [sequence.reward for sequence in group] == [1.5, 1]


@pytest.mark.parametrize(("name", "end"), [("glm4_7", "<|observation|>"), ("qwen3_thinking_2507", "<|im_end|>")])
def test_a_tool_ignores_calls_inside_reasoning(play, tmp_path, name, end):
    (tmp_path / "corpus.csv").write_text("text\nseven\n")
    call = "<search>seven</search>"
    scripts = [f"</think>{call}{end}", f"7{end}"], [call + end], [f"{call}</think>7{end}"]
    group, *_ = play(name, *scripts, environment={"name": "search", "corpus": str(tmp_path / "corpus.csv")})
    # The first one's last turn begins inside its reasoning again, and stays there.
    assert [(each.reward, each.response_mask is not None) for each in group] == [(0, True), (0, False), (1, False)]


@pytest.fixture
def asking_again(tmp_path):
    (tmp_path / "environment.py").write_text("def step(reply): return 'Go on.' if reply.endswith('?') else None")
    return {"name": f"{tmp_path}/environment.py:step"}


@pytest.mark.parametrize(("first", "tool_use"), [("</think>?", 1), ("?", 0)])
def test_a_later_turn_begins_as_what_precedes_it_says(play, asking_again, first, tool_use):
    """After a tool's output, DeepSeek's template opens no reasoning."""
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    reward = {"auxiliary": {"tool_use": {"weight": 0.5}}}
    group, *_ = play("deepseekv3", [first + end, "7" + end], ["7" + end], environment=asking_again, reward=reward)
    assert [sequence.reward for sequence in group] == [1 + tool_use / 2, 0]


@pytest.mark.parametrize(
    ("name", "stops", "opener", "sampled", "is_kept"),
    [
        ("glm4moe", None, "\n<think></think>\n", "<|observation|>", True),
        ("glm4moe", None, "\n<think></think>\n", "<|user|>", False),
        ("qwen3", ["<|endoftext|>"], "", "<|im_end|>", True),
        ("qwen3", ["<|endoftext|>"], "", "<|endoftext|>", False),
    ],
)
def test_a_turn_of_an_episode_ends_on_the_templates_token(play, asking_again, name, stops, opener, sampled, is_kept):
    script = [f"{opener}?{sampled}", "7<|endoftext|>"]
    (long, _), tokenizer, _ = play(name, script, script[1:], model={"stops": stops}, environment=asking_again)
    turns = [("user", "3 + 4?"), ("assistant", "?"), ("tool", "Go on.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    served = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert long.prompt_ids + long.response_ids == served + tokenizer.encode(script[1])
    scored = np.array(long.response_ids)[long.response_mask].tolist()
    assert tokenizer.decode(scored) == (script[0] if is_kept else f"{opener}?") + script[1]
    assert len(long.sampler_logprobs) == len(scored) and len(long.routes) == long.input_length


@pytest.fixture
def score(moerl, tmp_path):
    def run(rows, *overrides):
        files.write_jsonl(tmp_path / "tried.jsonl", rows)
        status, out, err = moerl(
            "score", "quickstart", tmp_path / "tried.jsonl", "reward.correctness=exact", *overrides, "--json"
        )
        assert status == 0, err
        return [grade["correctness"] for grade in json.loads(out)], err

    return run


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "variables", "begins_inside"),
    [
        ("deepseek_r1_distill", "{}", True),
        ("qwen3_5_think", "{}", True),
        ("qwen3_5_think", "{enable_thinking: false}", False),
        ("qwen3", "{}", False),
    ],
)
def test_score_follows_the_models_generation_prompt(score, shared_file, tmp_path, name, variables, begins_inside):
    case = json.loads(shared_file("cases/think_prefilled_unfinished.jsonl").read_text())
    save_model(tmp_path / "model", name)
    rows = [
        {"prompt": case["prompt"], "response": case["response"]},
        {"prompt": "Reason after <think>", "response": "7"},
        {"prompt": "End with </think>", "response": "7"},
        {"prompt": "3 + 4?", "response": "Hm.</think>7"},
        {"prompt": "3 + 4?", "response": [{"role": "assistant", "content": "7", "reasoning_content": "Hm."}]},
    ]
    settings = [f"model.path={tmp_path}/model", f"data.chat_template_kwargs={variables}", "reward.correctness=math"]
    grades, _ = score([row | {"answer": case["answer"]} for row in rows[:1]], *settings)
    assert grades == [case["expected"] if begins_inside else 1]
    grades, _ = score([row | {"answer": "7"} for row in rows[1:]], *settings[:2])
    assert grades == [0 if begins_inside else 1] * 2 + [1, 1]


@pytest.mark.parametrize("has_template", [True, False])
def test_score_reads_gpt_osss_channels(score, tmp_path, has_template):
    save_model(tmp_path / "model", "gptoss")
    finished = [*FINISHED, f"analysis\\boxed{{8}}?assistantfinal{SEVEN}", SEVEN]
    unfinished = UNFINISHED + [f"analysisIt is {SEVEN}"] * has_template
    rows = [{"prompt": "3 + 4?", "answer": "7", "response": text} for text in finished + unfinished]
    grades, _ = score(rows, *[f"model.path={tmp_path}/model"] * has_template)
    assert grades == [1] * len(finished) + [0] * len(unfinished)


def test_without_a_template_only_a_tag_at_the_end_opens_reasoning(score):
    prompts = ["Use <think> and </think>. Assistant: <think>\n", "Begin with <think>, then answer."]
    assert score([{"prompt": prompt, "answer": "7", "response": "7"} for prompt in prompts])[0] == [0, 1]


@pytest.mark.parametrize("folder", ["absent", "."])
def test_score_says_so_if_the_tokenizer_is_out_of_reach(score, tmp_path, folder):
    grades, err = score([{"answer": "7", "response": "7"}], f"model.path={tmp_path}/{folder}")
    assert grades == [1] and "only if the model's chat template does not open its reasoning" in err


def test_the_audit_tries_responses_after_the_reasoning_and_inside_it(pool, tmp_path, user_file):
    save_model(tmp_path, "deepseek_r1_distill")
    recipe = make_recipe()
    renderer, grader = open_renderer(tmp_path, recipe, datetime.now()), Grader(recipe, pool)

    def audit(reward):
        findings = probe_reward("it", [Problem("p:1", "p", "3 + 4?", "7", {}, reward)], grader, renderer)
        return {finding.name: finding.result for finding in findings}

    assert set(audit("exact").values()) == {"ok"} and "unfinished response" in audit("exact")
    careless = user_file("def f(solution_str): return solution_str.count('boxed') == 1 and '{7}' in solution_str")
    assert [name for name, result in audit(careless).items() if result != "ok"] == ["unfinished response"]
    gold, *_ = probe_reward("it", [Problem("p:1", "p", "3 + 4?", "7", {}, "math")], grader, renderer)
    assert gold.summary.endswith(r"written as '\boxed{X}'")
