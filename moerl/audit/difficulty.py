"""How the model fares before any RL, from one batch of its rollouts."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from moerl.analysis.evaluation import row_accuracy
from moerl.audit.findings import Finding, Verdict, warning_if

_RARELY = 0.1  # RL learns only from groups that disagree
_MANY_TIED, _MANY_UNFINISHED = 0.75, 0.2


def judge_rollouts(rows: list[dict[str, Any]], group_size: int) -> tuple[list[Finding], Verdict]:
    by_group = defaultdict(list)
    for row in rows:
        if row["correctness"] is not None:
            by_group[row["group"]].append(row)
    groups = list(by_group.values())
    rates = [fmean(row_accuracy(row) == 1 for row in group) for group in groups]
    histogram = np.bincount([round(rate * group_size) for rate in rates], minlength=group_size + 1).tolist()
    rate, tied = fmean(rates), fmean(len({row["correctness"] for row in group}) == 1 for group in groups)
    # Partial credit can teach a model that never earns full marks.
    scores = {(row["correctness"], row_accuracy(row) == 1) for group in groups for row in group}
    is_all_or_nothing = len(scores) == len({is_right for _, is_right in scores})

    verdict: Verdict = "go"
    if tied > 1 - _RARELY or (is_all_or_nothing and not _RARELY <= rate <= 1 - _RARELY):
        verdict = "too hard" if rate < 0.5 else "too easy"
    bars = ", ".join(f"{passed}: {count}" for passed, count in enumerate(histogram))
    rate_summary = f"{rate:.0%}. Problems by right answers of {group_size}: {bars}"
    shares = {"truncated": (fmean(row["finish"] == "length" for row in rows), _MANY_UNFINISHED)}
    if extracted := [row["extracted"] for row in rows if "extracted" in row]:
        shares["without an answer"] = 1 - fmean(extracted), _MANY_UNFINISHED
    shares["not graded"] = fmean("fault" in row for row in rows), 0
    findings = [
        Finding(
            "model",
            "pass rate",
            "ok" if verdict == "go" else "fail",
            rate_summary,
            {"rate": rate, "histogram": histogram},
        ),
        Finding("model", "tied groups", warning_if(tied > _MANY_TIED), f"{tied:.0%} of {len(groups)}", {"share": tied}),
    ]
    for name, (share, most) in shares.items():
        summary = f"{share:.0%} of {len(rows)} responses"
        findings.append(Finding("model", name, warning_if(share > most), summary, {"share": share}))
    return findings, verdict
