"""Made-up evaluation files."""

import numpy as np

from moerl.runs import files


def rows_of(scores, **fields):
    return [
        {"problem_id": f"test.jsonl:{n}", "response": "x", "correctness": None if np.isnan(grade) else grade, **fields}
        for n, of_problem in enumerate(scores)
        for grade in np.atleast_1d(of_problem).astype(float).tolist()
    ]


def write_evaluation(path, scores, **fields):
    files.write_jsonl(path, rows_of(scores, **fields))
    return path
