"""Measures the time and memory that preparing a large data set takes.

    python tools/reading_benchmark.py [--format parquet] [--rows N]...

It runs all of a job's start-up checks on verl-style rows: reading, rendering, tokenising, hashing and storing.
Imports are left out of the time, because they would flatter the ratio, but not of the memory.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

_WORDS = "she buys sells half of the eggs each day for dollars and then how many are left in total".split()  # noqa: SIM905


def rows(count: int) -> Iterator[dict[str, Any]]:
    """Make up verl-style rows, whose questions have about 240 characters, as GSM8K's do."""
    rng = random.Random(0)
    for index in range(count):
        question = f"{index} {' '.join(rng.choices(_WORDS, k=50))}?"
        yield {
            "data_source": "made-up",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": str(index)},
            "extra_info": {"index": index, "question": question},
        }


def write(path: Path, count: int) -> None:
    if path.suffix == ".jsonl":
        with path.open("w") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in rows(count))
        return
    import pyarrow
    import pyarrow.parquet

    batches = [pyarrow.RecordBatch.from_pylist(list(batch)) for batch in itertools.batched(rows(count), 10_000)]
    pyarrow.parquet.write_table(pyarrow.Table.from_batches(batches), path)


def measure(path: Path, model: str) -> tuple[float, float]:
    """Return the seconds that preparing the file takes, and the process's peak resident GiB."""
    from moerl.config.loading import load_recipe
    from moerl.supervisor.preflight import preflight

    def prepare(file: Path) -> None:
        overrides = [f"data.train={file}", "data.eval={}", f"model.path={model}", f"run_dir={path.parent}/run"]
        with tempfile.TemporaryDirectory() as scratch:
            preflight(load_recipe("granite-gsm8k", overrides), Path(scratch), download=False)

    write(path.with_stem("few"), 10)  # a first, untimed pass does the imports
    prepare(path.with_stem("few"))
    start = time.perf_counter()
    prepare(path)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", choices=["parquet", "jsonl"], default="parquet")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="for its tokenizer")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        path = Path(folder) / f"rows.{arguments.format}"
        for count in arguments.rows:
            fresh.submit(write, path, count).result()
            seconds, gib = fresh.submit(measure, path, arguments.model).result()
            print(f"{count:,} rows: {seconds:.1f} s, {gib:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
