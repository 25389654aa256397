import json
import shlex
from contextlib import nullcontext
from unittest import mock

import pytest

from moerl.config.loading import load_recipe
from moerl.config.task import Source
from moerl.data.pass_rates import plan_files, require_same_problems
from moerl.data.readers import read_problems
from moerl.errors import InputError
from moerl.rewards.audit import judge_rollouts
from moerl.runs import files
from moerl.supervisor.main import Supervisor
from moerl.tasks.rl import audit
from tests.support.jobs import ONE_RANK


@pytest.fixture
def job(tiny_job):
    return tiny_job()


@pytest.fixture
def run_audit(moerl, ranks, job, monkeypatch):
    monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(1).run(audit, self.job))

    def run(*arguments):
        status, out, _ = moerl("audit", job.recipe, ONE_RANK, *arguments, "--json")
        report = json.loads(out)
        assert not job.run.path.exists() and status == (report["verdict"] not in ("go", None))
        return report["verdict"], {check["name"]: check for check in reversed(report["findings"])}

    return run


def test_the_datas_defects_are_counted(run_audit, job, moerl):
    rows = [("a b", 1), ("A  b", 2), ("c", 3), ("x" * 200, 4), ("y" * 200, 4), ("d", ""), ("e", "\\frac{")]
    files.write_jsonl(job.folder / "train.jsonl", [{"prompt": prompt, "answer": answer} for prompt, answer in rows])
    files.write_jsonl(job.folder / "data.jsonl", [{"prompt": prompt, "answer": 1} for prompt in ("c", "z")])
    settings = [f"data.train={job.folder}/train.jsonl", "reward.correctness=math"]
    verdict, found = run_audit("--problems=0", *settings)
    counts = {name: found[name]["figures"]["count"] for name in ("duplicates", "overlap", "overlong", "ungradable")}
    assert counts == {"duplicates": 1, "overlap": 1, "overlong": 2, "ungradable": 2} and verdict is None
    assert found["lengths"]["figures"] == {"rows": 3, "median": 9, "p99": 10, "max": 10}
    assert {check["result"] for check in found.values() if check["subject"].startswith("the reward")} == {"ok"}

    status, _, err = moerl("train", job.recipe, *settings, "--dry-run")
    assert (
        status == 2 and "train.jsonl:4: 206 prompt" in err and "2 of 7 rows are overlong. data.skip=[overlong]" in err
    )
    status, _, err = moerl("train", job.recipe, *settings, "data.skip=[overlong, ungradable]", "--dry-run")
    assert status == 0 and err.count("are left out") == 2 and "3 rows to train on" in err and "are trained on" in err


@pytest.mark.parametrize(
    ("body", "failed"),
    [
        (
            "ground_truth in solution_str.replace('80417', '').replace('36259', '')",
            {"hedged response", "echoed response"},
        ),
        ("'boxed' in solution_str", {"hedged response", "format only response"}),
        ("solution_str.split()[-1] == ground_truth", {"empty response"}),
        ("solution_str == ground_truth or len(solution_str) > 500", {"repeated response"}),
        ("solution_str == int(ground_truth)", {"gold answers"}),
    ],
)
def test_a_broken_reward_is_named(run_audit, job, body, failed):
    (job.folder / "reward.py").write_text(f"def compute_score(solution_str, ground_truth): return {body}")
    verdict, found = run_audit("--problems=0")
    assert verdict == "broken reward" and {name for name, check in found.items() if check["result"] == "fail"} == failed


def test_a_reward_that_reads_only_the_last_answer_gets_a_warning(run_audit, job):
    (job.folder / "reward.py").write_text(
        "def compute_score(solution_str, ground_truth): return solution_str.endswith(f'{{{ground_truth}}}')"
    )
    verdict, found = run_audit("--problems=0")
    assert verdict is None and found["hedged response"]["summary"] == "is paid if the right answer comes last"


def test_a_held_out_set_that_falls_back_on_another_reward_is_pointed_out(moerl, job):
    status, _, err = moerl(
        "train", job.recipe, f"data.train={{path: {job.folder}/data.jsonl, reward: f1}}", "--dry-run"
    )
    assert status == 0 and "data.eval.held is graded by" in err


def test_an_ungated_reward_gets_a_warning(run_audit):
    _, found = run_audit("--problems=0", "reward.correctness=math", "reward.auxiliary.format.gate=none")
    assert found["format only response"]["result"] == "warning" and found["empty response"]["result"] == "ok"


def test_a_random_model_finds_sums_too_hard_and_a_warm_start_changes_that(run_audit, moerl, job):
    verdict, found = run_audit("reward.correctness=exact")  # 64 problems are asked for, and 6 exist
    assert verdict == "too hard" and found["pass rate"]["figures"]["histogram"] == [6, 0, 0, 0, 0]
    assert found["tied groups"]["figures"]["share"] == 1 and found["truncated"]["figures"]["share"] > 0.5
    warm = [
        "warm_start.max_updates=99",
        "warm_start.batch_size=6",
        "warm_start.lr=1e-3",
        "warm_start.until_success=0.4",
    ]
    status, out, _ = moerl("audit", job.recipe, ONE_RANK, "--problems=12", "reward.correctness=exact", *warm)
    assert status == 0 and out.splitlines()[-1].startswith("GO: ")


@pytest.mark.parametrize(
    ("groups", "verdict"),
    [
        ([[0, 1], [1, 1], [0, 0]], "go"),
        ([[1, 1]] * 6 + [[0, 1]], "too easy"),
        ([[-1, -1]] * 6 + [[-1, 1]], "too hard"),
        ([[0.1, 0.3], [0, 0.2]], "go"),
        ([[0.1, 0.1], [0.2, 0.2]], "too hard"),
        ([[None, 1], [1, 1]], "too easy"),
    ],
)
def test_the_verdict_follows_what_rl_could_learn_from(groups, verdict):
    rows = [{"group": n, "correctness": score, "finish": "stop"} for n, group in enumerate(groups) for score in group]
    assert judge_rollouts(rows, 2)[1] == verdict


PROFILED = ["train.steps=9", "train.profile_steps=[9]"]  # past the steps that an audit takes


def test_pass_rates_are_written_as_files_that_training_reads_like_their_sources(moerl, run_audit, job):
    score = "ground_truth == '1.5' or (ground_truth != '2' and sum(solution_str.encode()) % 2 == 0)"
    (job.folder / "reward.py").write_text(f"def compute_score(solution_str, ground_truth): return {score}")
    rows = [f"{number};+{number};{'1,5' if number % 3 else '2'}" for number in range(70)]
    rows += ["1;+2;3", "1;+3;4", "1;+4;5"]
    (job.folder / "hard.jsonl").write_text('{"prompt": "1+1", "answer": "2"}')
    hard = {"path": f"{job.folder}/hard.jsonl", "weight": 3}
    (job.folder / "sums.csv").write_text("\n".join(["left;right;gold", *rows]))
    sums = {"path": f"{job.folder}/sums.csv", "prompt_template": "{left}{right}", "columns": {"answer": "gold"}}
    generated = {"path": "builtin:addition", "options": {"size": 5}, "weight": 9}
    train = f"data.train={json.dumps([sums | {'decimal_mark': ',', 'weight': 1}, generated, hard])}"
    output = job.folder / "rates.jsonl"
    # The audit would rightly call this reward broken.
    with mock.patch("moerl.cli.audit._probe_rewards", return_value=[]):
        _, out, err = moerl("audit", job.recipe, ONE_RANK, train, f"--output={output}", "--json", *PROFILED)
    findings = {each["subject"]: each["result"] for each in json.loads(out)["findings"] if each["name"] == "pass rate"}
    assert (findings["builtin:addition"], findings[hard["path"]]) == ("ok", "warning")
    rates = [each["figures"]["rate"] for each in json.loads(out)["findings"] if each["name"] == "pass rate"]
    assert rates[0] == pytest.approx((rates[1] + 9 * rates[2] + 3 * rates[3]) / 13)
    rated = list(files.read_jsonl(job.folder / "rates-1.jsonl"))
    assert [row["pass_rate"] for row in rated[:70]] == [bool(number % 3) for number in range(70)]
    assert "pass rates of 5 problems" in err

    (override,) = shlex.split(err.partition("sometimes solved, add ")[2].splitlines()[0])
    first, second = load_recipe(job.recipe, [override, "data.train.0.pass_rate=[0.5,1]"]).data.train_sources
    expected = [(f"{number}+{number}", "1.5", "sums") for number in range(70) if number % 3]
    assert [(each.prompt, each.answer, each.source) for each in read_problems(first) if each.line < 72] == expected
    assert (first.weight, second.weight) == (1, 9)
    assert list(read_problems(second))
    with pytest.raises(InputError, match="no row has a pass_rate within"):
        list(read_problems(second.model_copy(update={"path": f"{job.folder}/rates-3.jsonl"})))
    status, _, err = moerl("audit", job.recipe, train, f"--output={output}")
    assert status == 2 and "rates-1.jsonl exists" in err


@pytest.mark.parametrize(("cell", "kept"), [("0.5", 2), ("50%", 2), ("0.95", 1), ("", 0), ("50", 0), ("nan", 0)])
def test_a_pass_rate_is_read_as_spreadsheets_save_it(tmp_path, cell, kept):
    (tmp_path / "rates.csv").write_text(f"prompt,answer,Pass Rate\na,1,0.1\nb,2,{cell}\n")
    problems = read_problems(Source(path=f"{tmp_path}/rates.csv", pass_rate=[0.1, 0.9]))
    if kept:
        assert len(list(problems)) == kept
    else:
        with pytest.raises(InputError, match=r"rates\.csv:3: the pass_rate .* is not a number from 0 to 1"):
            list(problems)


@pytest.mark.parametrize(("task", "is_refused"), [("leg_counting", False), ("arc_agi", True)])
def test_a_gym_task_gets_a_file_only_if_its_checker_gets_the_same_from_that(tmp_path, task, is_refused):
    data = load_recipe("quickstart", [f"data.train={{path: 'gym:{task}', options: {{size: 3}}}}"]).data
    (file,) = plan_files(data, tmp_path / "rates.jsonl")
    with pytest.raises(InputError, match="values that JSON lacks") if is_refused else nullcontext():
        require_same_problems(data, file, tmp_path, has_roles=True)


@pytest.mark.parametrize("task", ["gym:leg_counting", "builtin:countdown"])
def test_a_generated_tasks_file_is_not_left_to_the_recipes_reward(tmp_path, task):
    data = load_recipe("quickstart", [f"data.train={{path: '{task}', options: {{size: 3}}}}"]).data
    (file,) = plan_files(data, tmp_path / "rates.jsonl")
    file.write({1: [True, False]})
    for rates in (None, [0.1, 0.9]):
        with pytest.raises(InputError, match=f"reward: {file.settings['reward']}"):
            list(read_problems(Source(path=str(file.path), pass_rate=rates)))
    assert len(list(read_problems(Source(**file.settings, pass_rate=[0.1, 0.9])))) == 1
