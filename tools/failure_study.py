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
    case: Case
    seed: int
    at_the_end: list[str]
    """The alarms of `moerl doctor`, in its order."""
    ever: list[str]
    """Those that the watch raised at any step."""

    @property
    def is_right(self) -> bool:
        return self.case.symptom in self.at_the_end if self.case.symptom else not self.ever


def run_case(folder: Path, case: Case, seed: int) -> Outcome:
    run = RunDirectory(folder / f"{case.name}-{seed}")
    start = in_process.from_warm_start(folder, seed) if case.shares_warm_start else [f"seed={seed}"]
    if not (run.path / "incidents").exists():
        try:
            with case.fault():
                in_process.train(case.recipe, run, [*case.overrides, *start])
        except RunError:
            if not (run.path / "incidents").exists():  # otherwise the watch stopped it
                raise
    history = History.read(run.path)
    alarms = Alarms(History(run, history.recipe, []))
    ever = [finding.symptom for row in history.rows for finding in alarms.after(row)]
    return Outcome(case, seed, [finding.symptom for finding in diagnose(history) if finding.is_alarm], ever)


def table(outcomes: list[Outcome]) -> str:
    def share(name: str, holds: Callable[[Outcome], bool] = lambda own: own.is_right) -> str:
        results = [holds(outcome) for outcome in outcomes if outcome.case.name == name]
        return f"{sum(results)} of {len(results)}" if results else "-"

    lines = ["| Run | Symptom | Named | Listed first | Other alarms | No alarm once cured |", "|---" * 6 + "|"]
    for case in (*SHIPPED_FAILURES, *PLANTED_FAILURES):
        others = {name for own in outcomes if own.case.name == case.name for name in own.at_the_end} - {case.symptom}
        first = share(case.name, lambda own: own.at_the_end[:1] == [own.case.symptom])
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
        for own in pool.map(partial(run_case, folder), *zip(*runs, strict=True)):
            outcomes.append(own)
            alarms = ", ".join(own.at_the_end if own.case.symptom else own.ever) or "no alarm"
            print(f"{len(outcomes)}/{len(runs)} {own.case.name}, seed {own.seed}: {alarms}", file=sys.stderr)

    named = [own.is_right for own in outcomes if own.case.symptom]
    alarmed = [not own.is_right for own in outcomes if own.case in HEALTHY_CASES]
    print(table(outcomes))
    print(f"\nNamed: {sum(named)} of {len(named)}. Healthy runs with an alarm: {sum(alarmed)} of {len(alarmed)}.")
    sys.exit(sum(named) < 0.9 * len(named) or sum(alarmed) > len(alarmed) / 20)


if __name__ == "__main__":
    main()
