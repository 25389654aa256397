"""Induces each failure in real tiny runs, and prints the table of docs/troubleshooting.md.

    python tools/failure_study.py [--seeds 5 6 7 8 9] [--folder runs/failure-study]

It uses every core, for about 20 minutes on two. The same command resumes it. The detectors' rules were set on
seeds 0 to 4, 100 and 101. It exits 1 if under 90% of failures are named, or if more than one healthy run in 20
raises an alarm.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import in_process
from failures.cases import CURES, HEALTHY_CASES, PLANTED_FAILURES, SHIPPED_FAILURES, Case

from moerl.doctor.diagnosis import Alarms, diagnose
from moerl.doctor.history import History
from moerl.errors import RunError
from moerl.runs.directory import RunDirectory


@dataclass(frozen=True)
class Outcome:
    """The alarms that one run of a case raised."""

    case: Case
    seed: int
    at_the_end: list[str]
    """The symptoms for which `moerl doctor` raises an alarm on the finished run, in its order."""
    ever: list[str]
    """The symptoms for which an alarm was raised at any step of the run."""

    @property
    def is_right(self) -> bool:
        """Whether the doctor named the case's symptom or, in a healthy run, never raised an alarm."""
        return self.case.symptom in self.at_the_end if self.case.symptom else not self.ever


def run_case(folder: Path, case: Case, seed: int) -> Outcome:
    """Train the case on one seed, unless that has been done, and diagnose the run."""
    run = RunDirectory(folder / f"{case.name}-{seed}")
    start = in_process.from_warm_start(folder, seed) if case.shares_warm_start else [f"seed={seed}"]
    if not (run.path / "incidents").exists():
        try:
            with case.fault():
                in_process.train(case.recipe, run, [*case.overrides, *start])
        except RunError:
            if not (run.path / "incidents").exists():  # otherwise the health monitor stopped it
                raise
    history = History.read(run.path)
    alarms = Alarms(History(run, history.recipe, []))
    ever = [finding.symptom for row in history.rows for finding in alarms.after(row)]
    return Outcome(case, seed, [finding.symptom for finding in diagnose(history) if finding.is_alarm], ever)


def table(outcomes: list[Outcome]) -> str:
    """Format the outcomes as a Markdown table, with a row for each failure."""

    def share(name: str, holds: Callable[[Outcome], bool] = lambda outcome: outcome.is_right) -> str:
        results = [holds(outcome) for outcome in outcomes if outcome.case.name == name]
        return f"{sum(results)} of {len(results)}" if results else "-"

    lines = ["| Run | Symptom | Named | Listed first | Other alarms | No alarm once cured |", "|---" * 6 + "|"]
    for case in (*SHIPPED_FAILURES, *PLANTED_FAILURES):
        raised = {name for outcome in outcomes if outcome.case.name == case.name for name in outcome.at_the_end}
        others = raised - {case.symptom}
        first = share(case.name, lambda outcome: outcome.at_the_end[:1] == [outcome.case.symptom])
        cells = share(case.name), first, ", ".join(sorted(others)), share(f"{case.name}-cured")
        lines.append(f"| `{case.name}` | {case.symptom} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5, 10))
    parser.add_argument("--folder", type=Path, default=Path("runs/failure-study"), help="where the runs go")
    arguments = parser.parse_args()
    folder, seeds = arguments.folder, list(dict.fromkeys(arguments.seeds))

    runs = [(case, seed) for seed in seeds for case in (*HEALTHY_CASES, *SHIPPED_FAILURES, *PLANTED_FAILURES)]
    runs += [(case, seeds[0]) for case in CURES]
    outcomes = []
    with in_process.workers() as pool:
        settings = ["rollout.engine=transformers", "cluster.trainer_ranks=1"]
        list(pool.map(partial(in_process.warm_start, folder, settings), seeds))
        for outcome in pool.map(partial(run_case, folder), *zip(*runs, strict=True)):
            outcomes.append(outcome)
            alarms = ", ".join(outcome.at_the_end if outcome.case.symptom else outcome.ever) or "no alarm"
            print(f"{len(outcomes)}/{len(runs)} {outcome.case.name}, seed {outcome.seed}: {alarms}", file=sys.stderr)

    named = [outcome.is_right for outcome in outcomes if outcome.case.symptom]
    alarmed = [not outcome.is_right for outcome in outcomes if outcome.case in HEALTHY_CASES]
    print(table(outcomes))
    print(f"\nNamed: {sum(named)} of {len(named)}. Healthy runs with an alarm: {sum(alarmed)} of {len(alarmed)}.")
    if sum(named) < 0.9 * len(named) or sum(alarmed) > len(alarmed) / 20:
        sys.exit(1)


if __name__ == "__main__":
    main()
