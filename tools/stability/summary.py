"""The study's statistics, table and figure. The seed is the unit throughout."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from stability.design import BASELINE
from stability.running import Rows

Results = dict[str, dict[str, list[Rows]]]
"""Every run's metrics, by regime, arm and seed."""

_ACCURACY = "eval/addition/accuracy"
_BEGIN, _END = "<!-- Written by tools/stability_study.py. -->\n", "<!-- End of what it writes. -->\n"
_WINDOW, _LEVEL = 10, 0.05


def _series(rows: Rows, key: str) -> np.ndarray:
    return np.array([row[key] for row in rows if key in row], dtype=float)


def gain(rows: Rows) -> float:
    """The rise in held-out accuracy from a run's first evaluation to its last."""
    accuracy = _series(rows, _ACCURACY)
    return float(accuracy[-1] - accuracy[0])


def worst_fall(rows: Rows) -> float:
    """The furthest that the smoothed training reward fell below its best so far."""
    smoothed = np.convolve(_series(rows, "reward/mean"), np.full(_WINDOW, 1 / _WINDOW), "valid")
    return float((np.maximum.accumulate(smoothed) - smoothed).max())


_COLUMNS: dict[str, Callable[[Rows], float]] = {
    "Accuracy gain": gain,
    "Worst fall in reward": worst_fall,
    "Final entropy": lambda rows: _series(rows, "policy/entropy")[-_WINDOW:].mean(),
    "Router drift": lambda rows: _series(rows, "router/drift")[-1],
}


def half_width(values: np.ndarray) -> np.ndarray:
    """Half the width of the 95% t interval for the mean along the first axis."""
    return stats.t.ppf(1 - _LEVEL / 2, len(values) - 1) * stats.sem(values)


def survives_holm(p_values: list[float]) -> list[bool]:
    """Whether each p-value is significant after Holm's correction for multiple comparisons."""
    passed = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values)):
        if not p_values[index] <= _LEVEL / (len(p_values) - rank):
            break
        passed[index] = True
    return passed


def table(results: Results) -> str:
    """Format the results as a Markdown table. A figure is bold if it differs significantly from the baseline's."""
    columns = ["Regime", "Arm", "Accuracy gain", f"Gain less {BASELINE}'s", *list(_COLUMNS)[1:]]
    lines = [columns, ["---"] * len(columns)]
    for regime, arms in results.items():
        cells: dict[str, list[str]] = {arm: [] for arm in arms}
        others = [arm for arm in arms if arm != BASELINE]
        for measure in _COLUMNS.values():
            values = {arm: np.array([measure(rows) for rows in seeds]) for arm, seeds in arms.items()}
            p_values = [stats.ttest_rel(values[arm], values[BASELINE]).pvalue for arm in others]
            is_significant = dict(zip(others, survives_holm(p_values), strict=True))
            for arm, by_seed in values.items():
                bold = "**" if is_significant.get(arm) else ""
                cells[arm].append(f"{bold}{by_seed.mean():.3f} ± {half_width(by_seed):.3f}{bold}")
                if measure is gain:
                    paired = by_seed - values[BASELINE]
                    cells[arm].append(f"{paired.mean():+.3f} ± {half_width(paired):.3f}" if arm in others else "")
        lines += [[regime if index == 0 else "", arm, *cells[arm]] for index, arm in enumerate(arms)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rewrite_page(page: Path, results: Results, pilot: dict[float, float]) -> None:
    """Replace the table between the page's markers. `pilot` has the mean gain at each rate that was tried."""
    tried = ", ".join(f"{mean:+.3f} at {rate:.1e}" for rate, mean in pilot.items())
    seeds = len(results["default"][BASELINE])
    note = f"{seeds} seeds each. The pilot's mean gains were {tried}, so the harsh rate is {max(pilot):.1e}.\n"
    before, after = page.read_text().partition(_BEGIN)[0], page.read_text().partition(_END)[2]
    page.write_text(f"{before}{_BEGIN}\n{table(results)}\n{note}\n{_END}{after}")


def draw(path: Path, results: Results) -> None:
    """Plot each arm's accuracy, entropy and router drift over the steps, with 95% intervals."""
    panels = {_ACCURACY: "held-out accuracy", "policy/entropy": "entropy", "router/drift": "router drift"}
    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(len(results), len(panels), squeeze=False)
    for row, (regime, arms) in zip(grid, results.items(), strict=True):
        for axes, (key, title) in zip(row, panels.items(), strict=True):
            for arm, seeds in arms.items():
                steps = [record["step"] for record in seeds[0] if key in record]
                values = np.stack([_series(rows, key) for rows in seeds])
                mean, spread = values.mean(0), half_width(values)
                axes.plot(steps, mean, label=arm, linewidth=1.2)
                axes.fill_between(steps, mean - spread, mean + spread, alpha=0.08)
            axes.set(title=f"{regime}: {title}", xlabel="step")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(path, dpi=100, metadata={"Software": None})
