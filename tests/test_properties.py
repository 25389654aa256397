"""Seeded random input for overrides, readers and answer extraction. Packing's is in test_batch.py."""

import csv
import gzip
import json
import random
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest

from moerl.config.loading import KEYS, dump_recipe, flatten, load_recipe
from moerl.config.task import Source
from moerl.data.readers import read_problems
from moerl.data.replies import final_answers
from moerl.errors import InputError

YAML_PIECES = [
    *"[]{}:,-#&*!|>'\"?% \n\t.=\\",
    "0",
    "7",
    "1e-3",
    ".inf",
    "null",
    "true",
    "auto",
    "a",
    "é",
    "<<",
    "!!int",
]
YAML_PIECES += ["2026-12-25", "0x", "!!binary ", "!!set ", "&a ", "*a", "\0", "path: ", "9" * 30]
TEXT_PIECES = [*"ab1 ,;|\t\"'\\{}[]#é漢😀", "\n", "\u2028", "\x85", '""', "null"]


def noise(rng, pieces, most):
    return "".join(rng.choices(pieces, k=rng.randint(0, most)))


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(4))
def test_any_override_is_refused_or_survives_being_stored(tmp_path, seed):
    rng, accepted = random.Random(seed), 0
    (base := tmp_path / "base.yaml").write_text("{run_dir: r, model: {path: m}, data: {train: t}}")
    for _ in range(400):
        key = rng.choice([*KEYS, *["data.eval.x", "data.train.options.x", "data.chat_template_kwargs.x"] * 9])
        try:
            recipe = load_recipe(base, [f"{key}={noise(rng, YAML_PIECES, rng.choice([1, 1, 6]))}"])
        except InputError:
            continue
        accepted += 1
        (tmp_path / "config.yaml").write_text(dump_recipe(recipe))
        assert load_recipe(tmp_path / "config.yaml") == recipe
        assert type(recipe).model_validate_json(recipe.model_dump_json()) == recipe, "as the ranks receive it"
    assert accepted > 20


@pytest.mark.parametrize("seed", range(10))
def test_the_last_override_of_a_key_wins_and_changes_nothing_else(seed):
    rng = random.Random(seed)
    draws = {
        "seed": lambda: rng.randrange(2**40),
        "optimizer.eps": lambda: 10 ** rng.uniform(-20, 20),
        "data.system_prompt": lambda: "x" + noise(rng, TEXT_PIECES + YAML_PIECES, 9).replace("\0", ""),
    }
    pairs = [(key, draws[key]()) for key in rng.choices(list(draws), k=6)]
    changed = load_recipe("quickstart", [f"{key}={value}" for key, value in pairs])
    assert flatten(changed) == flatten(load_recipe("quickstart")) | dict(pairs)


def save(rows, path, rng):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    opener, encoding = gzip.open if path.suffix == ".gz" else open, rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    with opener(path, "wt", encoding="utf-8" if path.suffix == ".gz" else encoding, newline="") as stream:
        if path.suffix in (".csv", ".tsv"):
            writer = csv.DictWriter(stream, rows[0], delimiter="\t" if path.suffix == ".tsv" else rng.choice(",;|"))
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            json.dump(rows, stream, indent=rng.choice([None, 2]), ensure_ascii=False)
        else:
            stream.writelines(json.dumps(row, ensure_ascii=False) + rng.choice(["\n", "\r\n"]) for row in rows)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".json", ".csv", ".tsv", ".parquet"])
def test_a_reader_gives_back_what_was_saved_and_only_refuses_a_damaged_file(tmp_path, suffix):
    rng, path = random.Random(suffix), tmp_path / f"rows{suffix}"
    for _ in range(40):
        rows = [{"prompt": "q" + noise(rng, TEXT_PIECES, 12), "answer": f"n{n}"} for n in range(rng.randint(1, 5))]
        save(rows, path, rng)
        assert [
            {"prompt": problem.prompt, "answer": problem.answer} for problem in read_problems(Source(path=str(path)))
        ] == rows
        whole = path.read_bytes()
        for _ in range(8):
            at = rng.randrange(len(whole))
            path.write_bytes(whole[:at] + rng.randbytes(rng.randint(0, 2)) + whole[at + rng.choice([0, 1, 9, 9999]) :])
            with suppress(InputError):
                assert all(problem.prompt for problem in read_problems(Source(path=str(path))))


@pytest.mark.parametrize("seed", range(4))
def test_a_boxed_answer_is_found_whatever_precedes_it_and_reasoning_never_counts(seed):
    rng = random.Random(seed)

    def balanced(depth):
        parts = ["1", "x", r"\{", r"\}", r"\\", r"\frac", "+"]
        return "".join(
            "{" + balanced(depth - 1) + "}" if depth and rng.random() < 0.3 else rng.choice(parts)
            for _ in range(rng.randint(1, 4))
        )

    prose, marks = [*"a1 {}$\n", "box", r"\n"], ["Answer: 3\n", "#### 3\n", "<answer>3</answer>"]
    for _ in range(200):
        answer, other = balanced(3), "y" + balanced(3)
        before, box, after = noise(rng, prose + marks, 8), f"\\boxed{{{answer}}}", noise(rng, prose, 8)
        (in_formula,) = final_answers(f"{before} {box}{after}")  # what touches a box is read with it
        assert answer in in_formula
        reply = f"{before} so {box}. {after}"
        assert final_answers(reply) == final_answers(reply + reply) == [answer]
        assert final_answers(f"<think>\\boxed{{{other}}}</think>{reply}") == [answer]
        assert final_answers(f"<think>{reply}") == []
        assert final_answers(f"{reply} so \\boxed{{{other}}}") == [answer, other]
        assert final_answers(f"{reply}\n{rng.choice(marks)}") == [answer, "3"]
