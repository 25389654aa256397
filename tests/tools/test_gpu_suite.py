import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from moerl.config.loading import load_recipe
from moerl.inference.vllm_command import server_command
from moerl.models.sources import write_tiny_moe
from moerl.models.spec import ModelSpec
from moerl.planning.placement import place
from tests.support.jobs import ROOT, assert_all_end
from tools import gpu_suite

SUITE = [sys.executable, ROOT / "tools/gpu_suite.py"]


@pytest.mark.slow
def test_the_dry_run_on_a_cpu_tests_learns_benchmarks_and_says_what_it_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("MOERL_TEST_DATA", str(tmp_path))
    process = subprocess.run([*SUITE, "--cpu"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads((tmp_path / "gpu_suite.json").read_text())
    names = "tests: devices", "learning", "benchmark: tiny"
    tests, learning, benchmark = (report["stages"][name] for name in names)
    assert tests["passed"] >= 10
    assert learning["accuracy_after"] > learning["accuracy_before"] + 0.05
    assert benchmark["data"] == "synthetic" and benchmark["cases"]["main"]["trl"]["train_tokens_per_second"] > 0
    assert all(any(word in item for item in report["skipped"]) for word in ("vLLM", "--cpu", "GSM8K"))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_full_dry_run_verifies_learns_and_times_colocation(tmp_path):
    command = [*SUITE, "--cpu", "--full", "--only=colocation"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads((tmp_path / "gpu_suite.json").read_text())
    learning = "learning: colocation", "learning: colocation with responses carried over"
    assert list(report["stages"]) == ["verify: colocation", *learning, "throughput on 1: colocation"]
    assert report["stages"]["throughput on 1: colocation"]["response_tokens_per_second"] > 0
    assert "verify: NCCL, which needs 2 GPUs" in report["skipped"]


@pytest.mark.parametrize("name", gpu_suite.VERIFIED | gpu_suite.LEARNT)
def test_each_stage_of_the_full_suite_fills_its_gpus_and_uses_the_transport_that_it_names(name, tmp_path):
    gpus, overrides = (gpu_suite.VERIFIED | gpu_suite.LEARNT)[name]
    recipe = load_recipe("quickstart", [f"cluster.max_gpus={gpus}", *overrides])
    write_tiny_moe(tmp_path)
    spec = ModelSpec.read(tmp_path)
    placement = place(recipe, spec.arch, visible_gpus=8)
    command = " ".join(server_command(spec, recipe, placement, placement.servers[0], "http://127.0.0.1:1", 100))
    assert max(placement.server_gpus) == gpus - 1
    assert ("--enable-sleep-mode" in command) == name.startswith("colocation")
    assert ('"nccl"' in command) == name.startswith(("NCCL", "overlap"))
    assert ('"ipc"' in command) == name.startswith(("CUDA IPC", "colocation", "te"))


@pytest.mark.integration
def test_without_a_gpu_it_does_not_quietly_use_the_cpu(tmp_path):
    process = subprocess.run(SUITE, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2 and "no GPU is visible" in process.stderr


# One test of each fate. The last starts a process of its own session, as a job's children are, and hangs.
PLANTED = """
import pathlib, subprocess, time
import pytest

pytestmark = pytest.mark.MARK

def test_passes(record_property):
    record_property("peak_gib", 1.5)

def test_fails(record_property):
    record_property("gap", 0.25)
    raise ValueError("the planted fault")

def test_skips():
    pytest.skip("it needs two GPUs")

def test_hangs():
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
    pathlib.Path(__file__).with_name("stray").write_text(str(stray.pid))
    time.sleep(600)
""".replace("MARK", "gpu")


@pytest.fixture
def planted(tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED)
    return tmp_path / "test_planted.py"


def assert_planted_results_are_kept(folder):
    report = json.loads((folder / "gpu_suite.json").read_text())
    stage = report["stages"]["tests: devices"]
    assert (stage["ok"], stage["passed"], stage["peak_gib"], stage["gap"]) == (False, 1, 1.5, 0.25)
    ((failed, detail),), (unfinished,) = stage["failed"].items(), stage["unfinished"]
    assert failed.endswith("test_fails") and "the planted fault" in detail and unfinished.endswith("test_hangs")
    assert any("it needs two GPUs" in item for item in report["skipped"])
    assert "ValueError: the planted fault" in (folder / "gpu_suite.log").read_text()
    return report


@pytest.mark.integration
def test_a_stage_that_runs_out_of_time_keeps_its_figures_and_output_and_leaves_no_process(planted, monkeypatch, capsys):
    folder, strays = planted.parent, []

    def clock():  # the limit passes once the last test hangs
        if not strays and (folder / "stray").exists() and (number := (folder / "stray").read_text()):
            strays.append(psutil.Process(int(number)))
        return 1000.0 * len(strays)

    monkeypatch.setattr(gpu_suite, "time", type("Time", (), {"monotonic": staticmethod(clock)}))
    report = gpu_suite.Report(folder / "gpu_suite.json", {}, [])
    suite = gpu_suite.Suite(True, folder, report)
    stages = {"tests: devices": lambda: suite.tests([str(planted)], seconds=10), "next": lambda: None}
    gpu_suite.run_stages(report, stages, only=[])
    stages = assert_planted_results_are_kept(folder)["stages"]
    assert stages["tests: devices"]["error"].startswith("It did not end within 30 seconds.") and stages["next"]["ok"]
    assert "the planted fault" in capsys.readouterr().out
    assert_all_end(strays)


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_suite_has_shown_and_written_all_that_it_knew(planted, number):
    folder = planted.parent
    code = f"from tools import gpu_suite; gpu_suite.DEVICE_TESTS[:] = [{str(planted)!r}]; gpu_suite.main()"
    command = [sys.executable, "-c", code, "--cpu", f"--output={folder}/gpu_suite.json"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert any("the planted fault" in line for line in process.stdout)
        while not ((folder / "stray").exists() and "test_hangs" in (folder / "gpu_suite.json").read_text()):
            time.sleep(0.05)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.communicate()
    for descendant in descendants if number == signal.SIGKILL else ():
        descendant.kill()
    assert_all_end(descendants)
    report = assert_planted_results_are_kept(folder)
    assert list(report["stages"]) == ["tests: devices"] and "learning, which was not reached" in report["skipped"]


@pytest.mark.integration
def test_a_failed_job_keeps_the_figures_of_its_steps_and_shows_its_logs(tmp_path, monkeypatch):
    (tmp_path / "moerl.py").write_text(
        """
import json, pathlib, sys
run = pathlib.Path(sys.argv[3].removeprefix("run_dir="))
(run / "logs").mkdir(parents=True)
(run / "logs/trainer.log").write_text("CUDA out of memory")
rows = [{"step": 0, "eval/addition/accuracy": 0.3}, {"step": 1, "mismatch/kl": 0.01, "time/step": 2}]
(run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\\n" for row in rows) + '{"step": 2, "mis')
sys.exit(1)
"""
    )
    monkeypatch.setattr(gpu_suite, "ROOT", tmp_path)
    report = gpu_suite.Report(tmp_path / "report.json", {}, [])
    report.run("learning", lambda: gpu_suite.Suite(True, tmp_path, report).learning(seconds=100))
    stage = json.loads(report.path.read_text())["stages"]["learning"]
    assert (stage["ok"], stage["accuracy_before"], stage["steps"], stage["seconds_per_step"]) == (False, 0.3, 1, 2)
    assert "CUDA out of memory" in report.log.read_text()


@pytest.fixture
def run_suite(tmp_path, monkeypatch, capsys):
    """run_suite(*arguments) is the status and output of the suite, given that only the learning stage fails."""
    ran = []

    def stage(name):
        ran.append(name)
        if name == "learning":
            raise gpu_suite.StageFailed("It learnt nothing.")

    names = list(gpu_suite.Suite(True, tmp_path, None).basic_stages())
    monkeypatch.setattr(gpu_suite.Suite, "basic_stages", lambda _: {name: lambda n=name: stage(n) for name in names})
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        ran.clear()
        monkeypatch.setattr(sys, "argv", ["gpu_suite.py", "--cpu", *arguments])
        with pytest.raises(SystemExit) as exit:
            gpu_suite.main()
        return exit.value.code, list(ran), "".join(capsys.readouterr())

    return run


def test_stages_can_be_split_over_calls_and_only_those_that_passed_are_not_repeated(run_suite, tmp_path):
    assert run_suite("--only=learning", "--only=devices")[:2] == (1, ["tests: devices", "learning"])
    assert run_suite("--resume", "--only=tests")[:2] == (0, ["tests: memory", "tests: others", "tests: blocks"])
    assert run_suite("--resume")[:2] == (1, ["learning", "benchmark: tiny"])
    assert len(json.loads((tmp_path / "gpu_suite.json").read_text())["stages"]) == 6
    assert run_suite("--list", "--only=tests") == (
        0,
        [],
        "tests: devices\ntests: memory\ntests: others\ntests: blocks\n",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only=tests", "--only=lerning"], "'lerning' matches none of: tests: devices; learning"),
        (["--output=absent/report.json"], "cannot write a report"),
        (["--resume", "--output=other.json"], "another device"),
    ],
)
def test_bad_options_are_refused_before_any_stage(run_suite, tmp_path, arguments, message):
    (tmp_path / "other.json").write_text(json.dumps({"device": "NVIDIA H100", "packages": {}, "stages": {}}))
    status, ran, output = run_suite(*arguments)
    assert (status, ran) == (2, []) and message in output


def test_the_files_with_stages_of_their_own_have_gpu_tests():
    assert {*gpu_suite.DEVICE_TESTS, *gpu_suite.MEMORY_TESTS, *gpu_suite.BLOCK_TESTS} < set(
        gpu_suite.files_with_gpu_tests()
    )
