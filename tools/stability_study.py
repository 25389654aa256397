"""Reruns the study behind docs/results.md, and rewrites that page's table and figure.

    python tools/stability_study.py [--seeds 5] [--folder runs/stability]

It uses every core, for about 40 minutes on two. The same command resumes it.
"""

import argparse
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from statistics import fmean

import in_process
from stability import design, running, summary

DOCS = Path(__file__).resolve().parents[1] / "docs"


def choose_harsh_rate(pool: Executor, folder: Path) -> tuple[float, dict[float, float]]:
    """Run the pilot. Returns the lowest rate at which accuracy falls, and the mean gain at each rate that was tried."""
    gains = {}
    for rate in design.HARSH_RATES:
        runs = [
            running.Run(folder, f"pilot-{rate}", design.harsh(rate), arm, seed)
            for seed in design.PILOT_SEEDS
            for arm in design.PILOT_ARMS
        ]
        gains[rate] = fmean(map(summary.gain, pool.map(running.train, runs)))
        print(f"pilot at {rate}: mean gain {gains[rate]:+.3f}", flush=True)
        if gains[rate] < 0:
            return rate, gains
    raise SystemExit("No candidate rate was harsh enough. Extend HARSH_RATES in tools/stability/design.py.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("runs/stability"), help="where the runs go")
    arguments = parser.parse_args()
    if not 2 <= arguments.seeds <= min(design.PILOT_SEEDS):
        parser.error(f"--seeds must be from 2 to {min(design.PILOT_SEEDS)}")
    folder, seeds = arguments.folder, range(arguments.seeds)

    with in_process.workers() as pool:
        list(pool.map(partial(in_process.warm_start, folder, design.COMMON), [*design.PILOT_SEEDS, *seeds]))
        rate, pilot = choose_harsh_rate(pool, folder)
        runs = [
            running.Run(folder, regime, settings, arm, seed)
            for seed in seeds
            for regime, settings in (("default", []), ("harsh", design.harsh(rate)))
            for arm in design.ARMS
        ]
        results: summary.Results = {}
        for done, (run, rows) in enumerate(zip(runs, pool.map(running.train, runs), strict=True), start=1):
            results.setdefault(run.regime, {}).setdefault(run.arm, []).append(rows)
            print(f"{done}/{len(runs)} {run.regime}, {run.arm}, seed {run.seed}: {summary.gain(rows):+.3f}", flush=True)

    summary.rewrite_page(DOCS / "results.md", results, pilot)
    summary.draw(DOCS / "stability.png", results)
    print(f"Rewrote the table and the figure in {DOCS}. Check that the page's text still follows from them.")


if __name__ == "__main__":
    main()
