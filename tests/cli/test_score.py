import json
import re
import shlex

import pandas
import pytest

from moerl.data.problem import Problem
from moerl.rewards import built_in
from moerl.runs import files

pytestmark = pytest.mark.integration

MATH = ["quickstart", "reward.correctness=math"]


def score(moerl, path, recipe, *overrides):
    status, out, err = moerl("score", recipe, path, *overrides, "--json")
    return status, json.loads(out or "null"), err


def test_rows_are_graded_in_order_with_each_component(moerl, tmp_path):
    (tmp_path / "a.csv").write_text("answer,response\n18,\\boxed{18}\n18,\\boxed{17}\n18,\n")
    auxiliary = "reward.auxiliary={format: {weight: 0.5}, brevity: {weight: 1}}", "rollout.max_new_tokens=22"
    status, grades, _ = score(moerl, tmp_path / "a.csv", *MATH, *auxiliary)
    assert status == 0 and [(graded["correctness"], graded["reward"]) for graded in grades] == [(1, 2), (0, 0), (0, 0)]
    assert grades[1]["auxiliary"] == {"format": 1, "brevity": 0.5} and grades[2]["extracted"] is False
    (tmp_path / "a.csv").write_text("answer,response\n18,\\boxed{18}\n18,<think>\\boxed{18}\n18,\n")
    status, out, _ = moerl("score", "quickstart", tmp_path / "a.csv", "reward.correctness=math")
    assert status == 0 and "a.csv:4" in out and "no single final answer" in out and "correctness is 0.333" in out
    assert "unfinished reasoning: no </think>" in out


def test_faults_are_null_and_too_many_fail_the_command(moerl, tmp_path):
    (tmp_path / "r.py").write_text("def f(solution_str):\n    print('noise')\n    return float(solution_str)")
    for responses, expected in ((["1", "x", "0"], 0), (["1", "x", "y"], 1)):
        files.write_jsonl(tmp_path / "a.jsonl", [{"response": text} for text in responses])
        status, grades, err = score(moerl, tmp_path / "a.jsonl", "quickstart", f"reward.correctness={tmp_path}/r.py:f")
        assert (status, grades[0]["reward"], grades[1]["reward"]) == (
            expected,
            1,
            None,
        ) and "could not be graded" in err


def test_a_row_that_cannot_be_graded_is_bad_input(moerl, tmp_path):
    for row, message in (
        ({"answer": 1}, "a.jsonl:1: there is no column 'response'"),
        ({"answer": "\\frac{", "response": ""}, "a.jsonl:1: the answer"),
    ):
        files.write_jsonl(tmp_path / "a.jsonl", [row])
        status, grades, err = score(moerl, tmp_path / "a.jsonl", *MATH)
        assert (status, grades) == (2, None) and message in err


def test_a_comma_in_an_answer_is_settled_by_the_key_that_the_message_gives(moerl, shared_file):
    path = shared_file("cases/files/score_comma.csv")
    status, _, err = score(moerl, path, *MATH)
    thousands, fraction = re.findall(r'data\.decimal_mark="."', err)
    assert status == 2 and score(moerl, path, *MATH, *shlex.split(thousands))[1][0]["correctness"] == 1
    assert score(moerl, path, *MATH, fraction)[1][0]["correctness"] == 0


def test_mmlu_is_graded_by_letter_with_the_template_that_it_asks_for(moerl, shared_file, tmp_path):
    rows = list(map(json.loads, shared_file("data/benchmarks/mmlu_stem.jsonl").read_text().splitlines()))
    tried = [row | {"response": f"\\boxed{{{'ABCD'[row['answer'] - off]}}}"} for row in rows for off in (0, 1)]
    files.write_jsonl(tmp_path / "a.jsonl", tried)
    template = re.search(r'data\.prompt_template="[^"]*"', score(moerl, tmp_path / "a.jsonl", *MATH)[2])[0]
    _, grades, _ = score(moerl, tmp_path / "a.jsonl", *MATH, *shlex.split(template))
    assert [grade["correctness"] for grade in grades] == [1, 0] * len(rows)


def test_a_results_other_numbers_are_shown(moerl, tmp_path):
    (tmp_path / "r.py").write_text("def f(solution_str): return {'score': 1, 'steps': 7}")
    files.write_jsonl(tmp_path / "a.jsonl", [{"response": "x"}])
    assert "steps 7" in moerl("score", "quickstart", tmp_path / "a.jsonl", f"reward.correctness={tmp_path}/r.py:f")[1]


def test_the_summary_gives_the_accuracy_of_a_signed_reward(moerl, tmp_path):
    (tmp_path / "r.py").write_text("def f(solution_str): return int(solution_str)")
    files.write_jsonl(tmp_path / "a.jsonl", [{"response": "1"}, {"response": "-1"}])
    out = moerl("score", "quickstart", tmp_path / "a.jsonl", f"reward.correctness={tmp_path}/r.py:f")[1]
    assert "accuracy is 0.500, mean correctness is 0.000" in out


def test_a_dotted_path_is_refused_with_its_right_spelling(moerl, tmp_path):
    files.write_jsonl(tmp_path / "a.jsonl", [{"response": "1"}])
    for key in ("reward.correctness", "environment.name", "objective.name"):
        status, _, err = score(moerl, tmp_path / "a.jsonl", "quickstart", f"{key}=pkg.sub.r.pm")
        assert status == 2 and "pkg.sub.r:pm" in err


@pytest.mark.parametrize("gold", ["03/04/2021", "3-4-2021", ["$03.04.2021$"]])
def test_a_date_in_either_order_is_refused_in_every_format(moerl, tmp_path, gold):
    table = pandas.DataFrame([{"prompt": "When?", "answer": gold, "response": "Answer: March 4, 2021"}])
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    for name in ("a.csv", "a.jsonl", "a.parquet"):
        status, _, err = score(moerl, tmp_path / name, *MATH)
        assert status == 2 and "may have its day or its month first" in " ".join(err.split())
    assert built_in.flaw(Problem("p:1", "s", "When?", gold, {}, "math"), needs_answer=True, is_held_out=True)
