import html
import os
import re
import shutil
import subprocess

import pytest

from tests.support.histories import SYMPTOMS, add_records, made_up_run

HOSTILE = (
    "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><!-- {{script}} \u2028"
)


@pytest.fixture
def browse(tmp_path):
    """browse(page) is its DOM once drawn, and what it wrote to the console."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed: sudo apt install chromium")
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    flags = [f"--{flag}" for flag in quiet.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--headless", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]

    def open_page(page):
        command = [chromium, *flags, "--enable-logging=stderr", "--dump-dom", page.as_uri()]
        process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
        return process.stdout, [line for line in process.stderr.splitlines() if ":CONSOLE" in line]

    return open_page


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
