import json
import shutil

import numpy as np
import pytest
from scipy import stats

from moerl.runs import files
from moerl.runs.directory import RunDirectory
from tests.support.evaluations import rows_of, write_evaluation


def run_with(path, by_step, task="train", name="test", **manifest):
    run = RunDirectory(path)
    files.write_json(run.manifest, {"format_version": 1, "task": task, **manifest})
    for step, accuracy in by_step.items():
        write_evaluation(run.evaluation(name, step), np.arange(100) < round(100 * accuracy))
        run.copy_manifest(run.evaluation(name, step).parent)
    return path


@pytest.fixture
def compare(moerl):
    def run(*arguments):
        status, output, error = moerl("compare", *arguments, "--json")
        assert status == 0, error
        return json.loads(output)

    return run


def test_it_pairs_by_problem_whatever_the_order_and_never_counts_samples_as_problems(compare, tmp_path):
    rng = np.random.default_rng(0)
    chances = rng.beta(0.5, 0.5, (400, 1))
    first, second = rng.random((400, 4)) < chances, rng.random((400, 4)) < 0.15 + 0.85 * chances
    shuffled = tmp_path / "b.jsonl"  # as an editor on Windows leaves it
    shuffled.write_text("\ufeff" + "\r\n".join(map(json.dumps, rng.permutation(rows_of(second)))))
    result, oracle = (
        compare(write_evaluation(tmp_path / "a.jsonl", first), shuffled),
        stats.ttest_rel(second.mean(1), first.mean(1)),
    )
    assert result["difference"] == pytest.approx(second.mean() - first.mean())
    assert result["interval"] == pytest.approx(list(oracle.confidence_interval()), abs=1e-3)
    assert result["p_value"] == pytest.approx(oracle.pvalue, abs=2e-3)
    assert (result["verdict"], result["problems"], result["needed"]) == ("B is better than A.", 400, None)
    assert compare(shuffled, tmp_path / "a.jsonl")["verdict"] == "B is worse than A."


def test_when_it_cannot_tell_it_says_how_many_problems_could(moerl, compare, tmp_path):
    first, second = [1] * 10 + [0] * 40, [0] * 4 + [1] * 12 + [0] * 34
    paths = write_evaluation(tmp_path / "a.jsonl", first), write_evaluation(tmp_path / "b.jsonl", second)
    needed = compare(*paths)["needed"]
    assert needed == pytest.approx(2.8**2 * np.subtract(second, first).var() / 0.04**2, rel=0.15)
    assert f"Cannot tell. To detect a difference of 0.040 would take about {needed:,}" in moerl("compare", *paths)[1]


def test_a_fault_is_not_a_wrong_answer(compare, tmp_path):
    result = compare(
        write_evaluation(tmp_path / "a.jsonl", [1, 1, 0]),
        write_evaluation(tmp_path / "b.jsonl", [np.nan, [1, np.nan], 0]),
    )
    assert (result["difference"], result["problems"]) == (0, 2) and "1 problems are left out" in result["caveats"][-1]


def test_seeds_are_the_unit_at_the_last_step_that_all_reached(moerl, compare, tmp_path):
    scores = {"a": [0.40, 0.50, 0.45], "b": [0.52, 0.61, 0.47]}
    for arm, seeds in scores.items():
        for seed, accuracy in enumerate(seeds):
            run_with(tmp_path / f"{arm}{seed}", {0: 0.3, 20: accuracy} | ({40: 0.9} if seed else {}))
    arms = f"{tmp_path}/a*", ",".join(f"{tmp_path}/b{seed}" for seed in range(3))
    result = compare(*arms)
    assert result["p_value"] == pytest.approx(stats.ttest_ind(scores["b"], scores["a"], equal_var=False).pvalue)
    assert result["unit"] == "seed" and result["needed"] > 3 and compare(*arms, "--step=0")["difference"] == 0
    assert "they share: [0, 20]" in moerl("compare", *arms, "--step=40")[2]

    run_with(tmp_path / "base/evaluations/9", {0: 0.9}, task="eval")
    run_with(tmp_path / "base/evaluations/10", {0: 0.3}, task="eval")
    assert compare(tmp_path / "base", tmp_path / "b1")["difference"] == pytest.approx(0.6)
    assert "A is one evaluation" in compare(tmp_path / "base", arms[1])["caveats"][0]


def test_it_names_what_was_measured_differently(compare, tmp_path):
    def measured(name, template, grader, temperature):
        held_out = {"test": {"digest": "same", "reward": grader}}
        settings = {"hashes": {"chat_template": template}, "evaluation": {"eval.temperature": temperature}}
        return run_with(tmp_path / name, {0: 0.5}, "eval", held_out=held_out, **settings)

    first = measured("a", "one", "math", 0.0)
    assert compare(first, shutil.copytree(first, tmp_path / "copy"))["caveats"] == []
    assert compare(first, measured("b", "two", "exact", 0.7))["caveats"] == [
        "The chat template differs.",
        "eval.temperature differs: 0.0 against 0.7.",
        "reward differs: 'math' against 'exact'.",
    ]
    bare = [
        write_evaluation(tmp_path / f"{n}.jsonl", [0, 1], prompt=prompt)
        for n, prompt in enumerate(["Q:", "Be brief. Q:"])
    ]
    assert "'Q:' against 'Be brief. Q:'" in compare(*bare)["caveats"][1]


def test_it_doubts_a_file_on_both_sides_another_scale_and_a_single_seed(compare, tmp_path):
    first = write_evaluation(tmp_path / "a.jsonl", [0, 1])
    assert "is on both sides" in compare(first, first)["caveats"][-1]
    assert "same scale" in compare(first, write_evaluation(tmp_path / "b.jsonl", [0, 100]))["caveats"][-1]
    assert "compares two models" in compare(*(run_with(tmp_path / name, {9: 0.5}) for name in "xy"))["caveats"][0]


def test_it_refuses_what_cannot_be_compared(moerl, tmp_path):
    first = write_evaluation(tmp_path / "a.jsonl", [0, 1, 1], answer="7")
    (tmp_path / "broken.jsonl").write_text(first.read_text() + '{"problem_id": 1, "correctness": "yes"}')
    (tmp_path / "empty.jsonl").touch()
    one, other = (run_with(tmp_path / n, {0: 0.5}, "eval", held_out={"test": {"digest": n}}) for n in ("one", "two"))
    for arguments, message in (
        ([first, write_evaluation(tmp_path / "fewer.jsonl", [0, 1])], "1 are in only one, such as test.jsonl:2"),
        ([first, write_evaluation(tmp_path / "namesake.jsonl", [0, 1, 1], answer="8")], "is '7' and '8'"),
        ([one, other], "the data's contents do not"),
        ([one, run_with(tmp_path / "named", {0: 0.5}, name="dev")], "named has dev"),
        ([run_with(tmp_path / "new", {0: 0.5}), run_with(tmp_path / "old", {0: 0.5, 9: 0.6})], "share only step 0"),
        ([first, tmp_path / "broken.jsonl"], "broken.jsonl:4: correctness is 'yes'"),
        ([first, tmp_path / "empty.jsonl"], "has no graded responses"),
        ([first, tmp_path / "absent"], "There is no"),
        ([first, tmp_path], "is neither a run nor"),
        ([first, f"{first},{first}"], "the same seed twice"),
        ([first, f"{tmp_path}/old/eval/test/step*"], "which are not seeds"),
        ([first, tmp_path / "old/eval/test"], "is neither a run nor"),
        ([first, first, "--step=3"], "--step chooses within a training run"),
    ):
        status, _, error = moerl("compare", *arguments)
        assert status == 2 and message in error


def test_rows_that_repeat_a_prompt_are_one_problem_even_if_only_one_file_has_prompts(compare, tmp_path):
    rng = np.random.default_rng(0)
    first, second = (rng.random((30, 32)) < rng.random((30, 1)) for _ in range(2))
    as_samples = compare(write_evaluation(tmp_path / "a.jsonl", first), write_evaluation(tmp_path / "b.jsonl", second))
    repeated = [row | {"prompt": f"Q{n // 32}"} for n, row in enumerate(rows_of(second.ravel()))]
    files.write_jsonl(tmp_path / "d.jsonl", repeated[::-1])
    as_rows = compare(write_evaluation(tmp_path / "c.jsonl", first.ravel()), tmp_path / "d.jsonl")
    assert as_rows["problems"] == 30 and as_rows["interval"] == pytest.approx(as_samples["interval"])


def test_it_compares_accuracy_whatever_the_rewards_range(compare, tmp_path):
    result = compare(
        write_evaluation(tmp_path / "a.jsonl", [-1, -1, -1, 1]), write_evaluation(tmp_path / "b.jsonl", [1, 1, -1, 1])
    )
    assert (result["a"]["accuracy"], result["b"]["accuracy"]) == (0.25, 0.75)
    assert "mean scores are -0.5 and 0.5" in result["caveats"][-1]


def test_it_warns_of_settings_that_only_one_manifest_records_but_not_of_an_agents_last_prompts(compare, tmp_path):
    def caveats(ours, theirs):
        for name, settings in (("a", ours), ("b", theirs)):
            run = RunDirectory(run_with(tmp_path / name, {0: 0.5}, evaluation=settings))
            write_evaluation(run.evaluation("test", 0), np.arange(100) % 2, prompt=name, other_segments=[{}])
        return [text for text in compare(tmp_path / "a", tmp_path / "b")["caveats"] if "differ" in text]

    assert caveats({}, {}) == []
    assert caveats({}, {"eval.top_p": 0.95}) == ["eval.top_p differs: 1.0 against 0.95."]
    short, long = {"rollout.max_new_tokens": 8}, {"rollout.max_new_tokens": 32}
    assert caveats(short, long) == ["rollout.max_new_tokens differs: 8 against 32."]
    assert caveats(short | {"eval.max_new_tokens": 32}, long) == []
    assert caveats(short, short | {"eval.max_new_tokens": 32}) == ["eval.max_new_tokens differs: 8 against 32."]
    assert caveats({}, {"rollout.stop": ["x"]}) == ["rollout.stop differs: [] against ['x']."]


def test_a_branchs_changes_are_a_caveat_between_the_steps_around_them(compare, tmp_path):
    parent = {"step": 2, "changes": {"rollout.max_new_tokens": {"was": 4, "now": 40}}}
    run = RunDirectory(run_with(tmp_path / "branch", {0: 0.2, 2: 0.3, 4: 0.8}, parent=parent))
    before, across = (compare(run.evaluation("test", 0), run.evaluation("test", step))["caveats"] for step in (2, 4))
    assert (before, across) == ([], ["Between them the run was branched with changes to: rollout.max_new_tokens."])
