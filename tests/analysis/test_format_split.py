"""A gain as format and the rest: against a count of pairs, and in seeded simulation. `-s` shows the figures."""

import itertools
import json
from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from moerl.analysis.format_split import Readings, is_misread, split_readings
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.history import History
from moerl.runs import files
from tests.support.evaluations import rows_of, write_evaluation
from tests.support.histories import made_up_run

TRIALS = 1000


def rows_with(right, readable):
    """Half of the unreadable responses are cut off, and the others have no answer."""
    return [
        row | {"extracted": bool(is_read or number % 2), "finish": "length" if number % 2 and not is_read else "stop"}
        for number, (row, is_read) in enumerate(zip(rows_of(right), np.ravel(readable), strict=True))
    ]


def test_the_parts_are_those_of_a_count_over_all_pairs_of_responses(moerl, tmp_path):
    rng = np.random.default_rng(0)
    readable = rng.random((60, 3)) < 0.4, rng.random((60, 5)) < 0.9
    right = [(rng.random(read.shape) < 0.7) & (read | (rng.random(read.shape) < 0.1)) for read in readable]
    paths = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    for path, *arm in zip(paths, right, readable, strict=True):
        files.write_jsonl(path, rows_with(*arm))
    result = json.loads(moerl("compare", *paths, "--json")[1])

    for part, are_both_read in (("format", False), ("rest", True)):
        by_problem = [
            fmean(
                (int(right[1][n, j]) - int(right[0][n, i])) * ((readable[0][n, i] & readable[1][n, j]) == are_both_read)
                for i, j in itertools.product(range(3), range(5))
            )
            for n in range(60)
        ]
        assert result["split"][part]["difference"] == pytest.approx(fmean(by_problem))
        # The half disagreement that is added each way, and n for n - 1, all but cancel.
        textbook = stats.ttest_1samp(by_problem, 0).confidence_interval()
        assert result["split"][part]["interval"] == pytest.approx(list(textbook), abs=0.02 * np.ptp(textbook))
    assert result["split"]["unreadable"] == pytest.approx([1 - read.mean() for read in readable])
    assert moerl("compare", *paths)[1].endswith("B is better than A. Most of the gain is answer format.\n")
    assert moerl("compare", *paths[::-1])[1].endswith("B is worse than A.\n")


def test_the_rest_is_unknown_if_no_pair_can_be_read(moerl, tmp_path):
    even = np.arange(60)[:, None] % 2 == 0
    for name, readable in (("even", even), ("odd", ~even), ("all", even | True)):
        files.write_jsonl(tmp_path / f"{name}.jsonl", rows_with(readable, readable))
    assert "the rest  unknown" in moerl("compare", tmp_path / "even.jsonl", tmp_path / "odd.jsonl")[1]
    assert "the rest  +0.000 (" in moerl("compare", tmp_path / "even.jsonl", tmp_path / "all.jsonl")[1]


def test_between_seeds_each_part_gets_welchs_interval(moerl, tmp_path):
    rng = np.random.default_rng(0)
    readable = [rng.random((len(shares), 200)) < np.c_[shares] for shares in ([0.3, 0.5, 0.6], [0.7, 0.8, 0.9, 1])]
    right = [read & (rng.random(read.shape) < skill) for read, skill in zip(readable, (0.5, 0.7), strict=True)]
    for name, *arm in zip("ab", right, readable, strict=True):
        for seed, responses in enumerate(zip(*arm, strict=True)):
            files.write_jsonl(tmp_path / f"{name}{seed}.jsonl", rows_with(*responses))
    split = json.loads(moerl("compare", tmp_path / "a*", tmp_path / "b*", "--json")[1])["split"]

    for part, are_both_read in (("format", False), ("rest", True)):
        gains = np.zeros((3, 4))
        for i, j, n in itertools.product(range(3), range(4), range(200)):
            if (readable[0][i, n] and readable[1][j, n]) == are_both_read:
                gains[i, j] += (int(right[1][j, n]) - int(right[0][i, n])) / 200
        welch = stats.ttest_ind(gains.mean(0), gains.mean() - gains.mean(1), equal_var=False).confidence_interval()
        assert split[part]["interval"] == pytest.approx(list(welch))


def test_right_answers_that_the_reward_cannot_read_are_format_and_hide_no_loss(moerl, tmp_path):
    """A writes whole sums, which `exact` takes for answers. Each model gets 80 right, but not the same 80."""
    sums = [row | {"prompt": f"Sum {n}.", "answer": str(1000 + n)} for n, row in enumerate(rows_of(np.zeros(100)))]
    sums = [row | {"extracted": True, "finish": "stop"} for row in sums]
    a = [row | {"response": f"{n} + 1000 = {1000 + n + (n < 20)}"} for n, row in enumerate(sums)]
    b = [row | {"response": f"\\boxed{{{1000 + n + (n >= 80)}}}", "correctness": n < 80} for n, row in enumerate(sums)]
    for name, rows in (("a", a), ("b", b)):
        files.write_jsonl(tmp_path / name, rows)
    output = moerl("compare", tmp_path / "a", tmp_path / "b")[1]
    assert "format    +0.800" in output and "the rest  +0.000" in output and "Another 80.0% and 0.0%" in output
    assert "Most of the gain is answer format" in output


@pytest.mark.parametrize(
    ("response", "fields", "expected"),
    [
        ("24 + 25 = 49.", {"extracted": True}, True),
        ("<think>so 49</think>It is **49**", {"extracted": True}, True),
        ("So $\\boxed{49}$.", {}, True),  # a user's reward may want `#### 49`
        ("\\boxed{48}, not 49", {"extracted": True}, False),
        ("<think>so 49</think>", {}, False),
        *((text, {}, False) for text in ("149", "-49", "0.49", "1/49", "\\sqrt{49}", "49 or 50", "49.5")),
        ("7 * 8 = 49", {"prompt": "Make 49 from 7 and 8."}, False),
        ("It is 49", {"correctness": 0.5}, False),
        ("It is 49", {"finish": "length"}, False),
        ("It is 49", {"extracted": False}, False),
    ],
)
def test_what_counts_as_a_right_answer_that_was_not_read(response, fields, expected):
    assert is_misread({"response": response, "answer": "49", "correctness": 0, **fields}) == expected


def test_it_says_what_it_cannot_see(moerl, tmp_path):
    def output(*options, **fields):
        paths = [write_evaluation(tmp_path / f"{n}.jsonl", np.arange(50) < 10 + 30 * n, **fields) for n in range(2)]
        return moerl("compare", *paths, *options)[1]

    assert json.loads(output("--json"))["split"] is None
    assert "No response is cut off. A reward does not say whether it found an answer." in output(finish="stop")
    assert "No response is unreadable or cut off.\n" in output(finish="stop", extracted=True)
    # As many are cut off as before, so the gain among them is not put down to format.
    assert "format    +0.600" in output(finish="length") and "Most of" not in output(finish="length")


def simulate(rng, problems, samples, mended, learnt, seeds=1):
    """Two arms' readings. Problems differ in their chances of a readable answer, and of a right one."""
    reads, skill = rng.beta(2, 1, problems), rng.beta(0.6, 0.4, problems)
    arms = []
    for shares, count in (((0, 0), 1), ((mended, learnt), seeds)):
        mends, learns = (
            share * (rng.uniform(0.5, 1.5, (count, 1)) if count > 1 else np.ones((1, 1))) for share in shares
        )
        read = rng.binomial(samples, reads + mends * (1 - reads))
        right = rng.binomial(read, skill + learns * (1 - skill)) / samples
        arms.append(Readings(right, read / samples, right, np.zeros_like(right)))
    return arms, reads, skill


def truths(mended, learnt, reads=2 / 3, squared=1 / 2, skill=0.6):
    """The expected gains in format and in the rest, from the moments of the problems' chances."""
    whole = (reads + mended * (1 - reads)) * (skill + learnt * (1 - skill)) - reads * skill
    rest = (squared + mended * (reads - squared)) * learnt * (1 - skill)
    return whole - rest, rest


@pytest.mark.integration
@pytest.mark.parametrize(("problems", "samples"), [(30, 8), (100, 1), (500, 1), (500, 4)])
@pytest.mark.parametrize(("mended", "learnt"), [(0, 0), (0.9, 0), (0, 0.3), (0.6, 0.3)])
def test_each_parts_interval_covers_its_truth(problems, samples, mended, learnt):
    rng = np.random.default_rng(0)
    results = [split_readings(*simulate(rng, problems, samples, mended, learnt)[0]) for _ in range(TRIALS)]
    for parts, truth in zip(zip(*results, strict=True), truths(mended, learnt), strict=True):
        coverage = fmean(part.interval[0] <= truth <= part.interval[1] for part in parts)
        print(f"coverage {coverage:.3f}")
        assert 0.925 <= coverage <= 0.975  # 95%, give or take three and a half standard errors


@pytest.mark.integration
def test_so_do_the_intervals_between_seeds():
    """The base model is taken as exact, so the truth is that for its responses to these problems."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(TRIALS):
        (a, b), reads, skill = simulate(rng, 200, 1, 0.6, 0.3, seeds=4)
        read = reads + 0.6 * (1 - reads)
        right = read * (skill + 0.3 * (1 - skill))
        rest = np.mean(a.readable * right - a.accuracy * read)
        parts = zip(split_readings(a, b), (np.mean(right - a.accuracy) - rest, rest), strict=True)
        covered.append([part.interval[0] <= truth <= part.interval[1] for part, truth in parts])
    print(f"coverage {np.mean(covered, 0)}")
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.025)


def test_a_model_gains_no_format_over_itself_although_it_does_on_the_problems_that_it_failed_once():
    (a, b), _, _ = simulate(np.random.default_rng(0), 20_000, 1, 0, 0)
    assert np.mean((1 - a.readable) * (b.accuracy - a.accuracy)) == pytest.approx(0.1, abs=0.01)
    assert [part.value for part in split_readings(a, b)] == pytest.approx([0, 0], abs=0.01)


@pytest.mark.parametrize(("unreadable", "severities"), [(50, ["note", "warning"]), (20, [])])
def test_the_doctor_notes_a_gain_that_is_mostly_format_and_warns_at_the_end(tmp_path, unreadable, severities):
    run, numbers = made_up_run(tmp_path, steps=20, settings=["train.steps=20"]), np.arange(100)
    files.write_jsonl(run.evaluation("test", 0), rows_with(numbers >= 60, numbers >= unreadable))
    for step in (10, 20):
        files.write_jsonl(run.evaluation("test", step), rows_with(numbers >= 10, numbers >= 0))
    whole = History.read(tmp_path)
    found = [
        finding for steps in (9, 15, 20) for finding in diagnose(History(run, whole.recipe, whole.rows[: steps + 1]))
    ]
    assert [(finding.symptom, finding.severity) for finding in found] == [("gain from format", s) for s in severities]
    assert all("Format gives +0.400" in finding.evidence and "from 50% to 0%" in finding.evidence for finding in found)


def test_a_run_that_skipped_its_first_evaluation_is_not_judged_from_a_later_one(tmp_path):
    run = made_up_run(tmp_path, steps=20, settings=["train.steps=20", "eval.at_start=false"])
    for step in (10, 20):
        write_evaluation(run.evaluation("test", step), np.arange(100) < 50)
    (finding,) = diagnose(History.read(tmp_path))
    assert (finding.symptom, finding.evidence) == ("unproven gain", "There is no evaluation from before training.")
