import html
import json
import re

import numpy as np
import pytest

from moerl.analysis import responses
from moerl.runs import files
from tests.support.browser import find_chromium, open_browser, unpacked
from tests.support.evaluations import rows_of
from tests.support.histories import SYMPTOMS, add_records, episode_rows, long_episode, made_up_run

HOSTILE = (
    "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><!-- {{script}} \u2028"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not find_chromium():
        pytest.skip("Chromium is not installed: sudo apt install chromium")
    with open_browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def browse(browser):
    """browse(page) is its DOM once drawn, and what it wrote to the console."""

    def open_page(page):
        browser.open(page)
        return browser.evaluate("document.documentElement.outerHTML"), browser.console

    return open_page


def data_of(page):
    return json.loads(re.search('<script id="data" type="application/json">(.*?)</script>', page.read_text())[1])


@pytest.mark.integration
def test_two_runs_are_drawn_with_no_console_error_and_model_text_stays_text(moerl, browse, tmp_path):
    broken, sound = made_up_run(tmp_path / "broken", SYMPTOMS["reward hacking"][0]), tmp_path / "sound"
    add_records(broken, 60, HOSTILE + "\ud800")
    made_up_run(sound, steps=40, settings=["optimizer.lr=3e-6"])
    assert moerl("report", broken.path, sound)[0] == 0
    page = broken.path / "report.html"

    dom, console = browse(page)
    drawn = dom[dom.index("<header>") :]
    assert console == [] and "<title>broken, sound · moerl</title>" in dom
    assert re.findall("<h2>(.*?)</h2>", drawn) == [
        *("Findings", "Curves", "Evaluations", "Expert load", "Time", "Rollouts", "Settings")
    ]
    assert "<h3>reward hacking</h3>" in drawn and 'class="onset"' in drawn and "<td>3e-06</td>" in drawn
    assert html.escape(HOSTILE, quote=False) in drawn and not re.search("<script|<img|<b>|NaN|undefined", drawn)
    assert drawn.count("<canvas") == 2 and "<th>format</th>" in drawn
    assert [figure.count("<polyline") for figure in drawn.split("<figure")[1:3]] == [2, 2]

    page.write_text(page.read_text().replace("<noscript>", "<script>1</script><noscript>"))
    assert "Content Security Policy" in browse(page)[1][0], "no other script may run, and the console would show it"


@pytest.mark.integration
def test_an_episode_of_40_turns_and_30_000_tokens_is_found_and_opens_whole_as_text(moerl, browser, tmp_path):
    run, episode = made_up_run(tmp_path / "agent", steps=2), long_episode(40, 30_000, HOSTILE)
    rows = episode_rows(correctness=lambda number: number % 2, reward=lambda number: number % 2)
    files.write_jsonl(run.rollouts(1), [*rows[:-1], rows[-1] | episode])
    files.write_jsonl(run.rollouts(2), rows)
    assert len(episode["response"]) > 120_000 and moerl("report", run.path)[0] == 0
    browser.open(run.path / "report.html")
    assert browser.texts("[role=status]") == ["16 responses"] and not browser.texts(".transcript")

    def search(text, status):
        browser.type("input[type=search]", text)
        browser.until(f"document.querySelector('[role=status]').textContent == '{status}'")

    search("<SCRIPT>document.title=", "1 of 16 responses")
    assert browser.texts(".preview mark") == ["<script>document.title="]
    assert "40 turns30,000 tokens" in browser.texts(".about")[0]
    browser.click(".response summary")
    browser.until("document.querySelector('.transcript')")
    assert browser.texts(".turn h4") == [f"Turn {turn}" for turn in range(1, 41)]
    *replies, last = episode["messages"][::2]
    assert browser.texts(".reasoning pre") == [reply["content"].partition("\nLet me")[0] for reply in replies]
    assert browser.texts(".text pre") == [*(reply["text"] for reply in replies), last["content"]]
    assert browser.texts(".read pre") == [message["content"] for message in episode["messages"][1::2]]
    assert browser.texts(".call code") == ["run_python"] * 39 and HOSTILE in browser.texts(".call pre")[36]

    def is_uncovered(selector):
        """Whether the element is what a reader sees at its own top left corner."""
        corner = "document.elementFromPoint(...(({ x, y }) => [x + 2, y + 2])(node.getClientRects()[0]))"
        return browser.evaluate(f"((node) => node.contains({corner}))(document.querySelector('{selector}'))")

    browser.click("button.match")
    assert browser.texts("button.match") == ["Match 1 of 3"]
    assert is_uncovered("mark.current") and is_uncovered(".response summary")
    browser.choose("Turn", "Turn 20")
    assert is_uncovered(".turn:nth-child(20) h4") and not is_uncovered("mark.current")
    height = "document.querySelector('.transcript').offsetHeight"
    unfolded = browser.evaluate(height)
    browser.click("button.fold")
    browser.click("button.match")
    assert browser.evaluate(height) < unfolded / 2 and is_uncovered("mark.current")
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert browser.evaluate("[document.title, document.scripts.length, document.images.length]") == [
        *("agent · moerl", 2, 0)
    ]

    search("f(1)", "15 of 16 responses")  # as text, and not as a pattern
    browser.choose("Grade", "right")
    browser.choose("Step", "step 1")
    assert browser.texts("[role=status]") == ["3 of 8 responses"]
    search("a:1", "2 of 8 responses")
    browser.click("input[type=checkbox]")
    assert browser.texts("[role=status]") == ["0 of 8 responses"] and browser.console == []


@pytest.mark.integration
def test_it_draws_a_gain_as_format_and_the_rest(moerl, browser, tmp_path):
    run = made_up_run(tmp_path, steps=10)
    before = [
        row | {"extracted": number >= 50, "finish": "stop"} for number, row in enumerate(rows_of(np.arange(100) >= 60))
    ]
    files.write_jsonl(run.evaluation("test", 0), before)
    files.write_jsonl(run.evaluation("test", 10), rows_of(np.arange(100) >= 10, extracted=True, finish="stop"))
    assert moerl("report", tmp_path)[0] == 0
    browser.open(tmp_path / "report.html")
    cells = browser.texts(".parts > span")
    assert [cell[:6] for cell in cells] == ["whole ", "+0.500", "format", "+0.400", "the re", "+0.100"]
    assert browser.texts(".split .badge") == ["mostly format"] and browser.console == []
    assert browser.texts("select[aria-label=Step] option")[1:] == ["test at step 10", "test at step 0"]

    files.write_jsonl(run.evaluation("test", 0), rows_of(np.zeros(100, bool), extracted=False, finish="stop"))
    assert moerl("report", tmp_path)[0] == 0
    browser.open(tmp_path / "report.html")
    assert [cell[:6] for cell in browser.texts(".parts > span")] == ["whole ", "+0.900", "format", "+0.900"]
    assert "is unknown" in browser.texts(".split")[0] and browser.console == []


def test_long_responses_stay_whole_within_the_budget_and_most_of_a_step_is_never_read(moerl, tmp_path, monkeypatch):
    run, episodes = made_up_run(tmp_path, steps=1), [long_episode(5, 4000, seed=seed) for seed in range(8)]
    rows = [
        episode_rows(1, group=group, reward=member * (group > 0), advantage=member)[0] | episodes[member]
        for group in range(30)
        for member in range(8)
    ]
    files.write_jsonl(run.rollouts(1), [row | {"problem_id": f"a:{row['group']}"} for row in rows])
    parsed, parse = [], responses.parse_response
    monkeypatch.setattr(responses, "parse_response", lambda line: parsed.append(1) or parse(line))
    assert moerl("report", tmp_path, "--response-mb", 0.06)[0] == 0
    (sample,) = data_of(tmp_path / "report.html")["runs"][0]["rollouts"]
    assert 30_000 < len(sample["groups"]) <= 60_000 and len(parsed) < len(rows) / 4
    group = unpacked(sample)[0]
    best, *_, worst = group["responses"]
    assert (group["problem_id"], best["figures"]["advantage"], worst["figures"]["advantage"]) == ("a:1", 7, 0)
    read = [part["text"] for part in best["parts"] if part["role"] == "tool"]
    assert read == [message["content"] for message in episodes[7]["messages"][1::2]]


@pytest.mark.integration
def test_a_run_that_has_only_just_begun_has_a_page_too(moerl, browse, tmp_path):
    assert moerl("report", made_up_run(tmp_path / "new", steps=0).path, "--output", tmp_path / "new.html")[0] == 0
    dom, console = browse(tmp_path / "new.html")
    assert console == [] and "no alarm" in dom[dom.index("<header>") :]


@pytest.mark.integration
def test_ten_thousand_steps_of_a_large_model_fit_in_10_mb_and_a_spike_survives(moerl, tmp_path):
    run = made_up_run(tmp_path, {"optim/grad_norm": 777}, onset=5003, end=5003, steps=10_000)
    add_records(run, 10_000, "<思考> " * 2000, groups=8, layers=48, experts=128)
    assert moerl("report", tmp_path)[0] == 0
    page = (tmp_path / "report.html").read_text()
    spike = run.read_metrics()[5003]["optim/grad_norm"]
    print(f"{len(page.encode()) / 1e6:.1f} MB")
    assert len(page.encode()) < 10e6 and f" {spike:.4g}" in page


def test_it_overwrites_nothing_but_a_page(moerl, tmp_path):
    run = made_up_run(tmp_path)
    status, _, error = moerl("report", tmp_path, "--output", run.metrics)
    assert status == 2 and "ends in .html" in error and len(run.read_metrics()) == 61
