import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from moerl.config.data import Source
from moerl.data.readers import read_demonstrations, read_problems
from moerl.errors import InputError

CLEAN = [('Half of 3, "roughly"; é?\nThink.', "1.5"), ("6 times 7", "42")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in CLEAN]
NUMERIC = [row | {"answer": float(row["answer"])} for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt|answer\n"Half of 3, ""roughly""; é?\nThink."|1.5\n6 times 7|42\n'
COMMAS, SEMICOLONS = CSV.replace("|", ","), CSV.replace("|", ";")
USER, ASSISTANT = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


@pytest.fixture
def source(tmp_path):
    def save(name, content, **keys):
        if isinstance(content, list):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Source(path=str(tmp_path / name), **keys)

    return save


def pairs(source, **options):
    return [(problem.prompt, problem.answer) for problem in read_problems(source, **options)]


SAVED = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "numbers.jsonl": "\n".join(map(json.dumps, NUMERIC)),
    "capitals.jsonl": JSONL.replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"'),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.JSON": "\n" + json.dumps(NUMERIC, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "clean.csv": COMMAS,
    "windows.csv": "\ufeff" + COMMAS.replace("\n", "\r\n"),
    "mac.csv": COMMAS.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "titled.csv": "Question,\n\n" + COMMAS.replace("prompt,answer", " Question ,ANSWER") + ",\n\n",
    "spaced.csv": CSV.replace("|", ", "),
    "indexed.csv": ',prompt,answer,\n0,"Half of 3, ""roughly""; é?\nThink.",1.5,\n1,6 times 7,42,\n',
    "joined.csv": COMMAS.replace("6 times", "\ufeffprompt,answer\n6 times"),
    "wide.tsv": CSV.replace("|", "\t").encode("utf-16"),
    "numbers.parquet": NUMERIC,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_ones_problems(source, name):
    assert pairs(source(name, SAVED[name])) == CLEAN


def test_rows_keep_their_line_and_other_columns(source):
    text = (
        '{"prompt": "a\u2028b", "answer": 0, "level": 3}\n\n{"prompt": "c", "answer": "x #### 1", "data_source": "s"}'
    )
    first, second = read_problems(source("rows.jsonl", text))
    assert (first.id, first.source, first.prompt, first.answer) == ("rows.jsonl:1", "rows", "a\u2028b", "0")
    assert first.row == {"answer": 0, "level": 3}
    assert (second.id, second.source, second.answer) == ("rows.jsonl:3", "s", "1")
    for name, lines in {"titled.csv": [4, 6], "indented.JSON": [3, 7], "array.json": [1, 2]}.items():
        assert [problem.id for problem in read_problems(source(name, SAVED[name]))] == [f"{name}:{n}" for n in lines]


@pytest.mark.parametrize(
    ("row", "keys", "prompt", "answer"),
    [
        ({"prompt": [USER], "reward_model": {"ground_truth": [1, 2]}, "answer": "no"}, {}, [USER], [1, 2]),
        ({"prompt": [USER], "reward_model": {"ground_truth": 7}}, {}, [USER], 7),
        ({"prompt": json.dumps([USER]), "label": 7}, {}, [USER], "7"),
        ({"prompt": [USER | {"content": [{"type": "text", "text": "q"}]}], "solution": "7"}, {}, [USER], "7"),
        ({"prompt": "[1, 2]", "answer": 1e-7}, {}, "[1, 2]", "0.0000001"),
        ({"prompt": "q", "answer": 1e22}, {}, "q", "1" + "0" * 22),
        ({"question": "q", "answer": "Add.\n#### 1,200"}, {}, "q", "1200"),
        ({"problem": "q", "solution": r"So $\boxed{\frac{1}{2}}$.", "level": "5"}, {}, "q", r"\frac{1}{2}"),
        ({"problem": "q", "solution": "Long.", "answer": "7"}, {}, "q", "7"),
        ({"text": "q", "meta": {"gold": 7}}, {"columns": {"prompt": "text", "answer": "meta.gold"}}, "q", "7"),
    ],
)
def test_columns_are_inferred_for_each_framework(source, row, keys, prompt, answer):
    for saved in (source("a.jsonl", json.dumps(row), **keys), source("a.parquet", [row], **keys)):
        assert pairs(saved) == [(prompt, answer)]


def test_a_reward_that_reads_the_columns_itself_needs_no_answer(source):
    saved = source("a.jsonl", '{"prompt": "q"}\n{"prompt": "q", "label": 1, "target": 2}\n{"prompt": "q", "label": 1}')
    assert pairs(saved, needs_answer=False) == [("q", None), ("q", None), ("q", "1")]


@pytest.mark.parametrize(("mark", "answers"), [(",", ["1.5", "1200"]), (".", ["1,5", "1.200"])])
def test_a_decimal_mark_is_read_as_told(source, mark, answers):
    assert [
        answer for _, answer in pairs(source("a.csv", "prompt;answer\na;1,5\nb;1.200", decimal_mark=mark))
    ] == answers


def test_every_gsm8k_answer_is_its_final_number(shared_file):
    for name, count in (("train", 7473), ("test", 1319)):
        answers = [answer for _, answer in pairs(Source(path=str(shared_file(f"data/gsm8k/{name}.jsonl"))))]
        assert len(answers) == count and all(re.fullmatch(r"-?\d+", answer) for answer in answers)
    assert answers[0] == "18"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n", "there are no rows"),
        ("a.csv", "", "there are no rows"),
        ("a.jsonl", '{"prompt": "a", "answer": "b"}\n{"prompt": "a"', "a.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "answer": "b"}', "a.jsonl:1: a row needs 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "gold": "b"}', "Name the column in data.columns.answer"),
        ("a.jsonl", '{"prompt": "a", "answer": 1, "label": 2}', "a.jsonl:1: the answer could be 'answer' or 'label'"),
        ("a.jsonl", '{"question": "a", "problem": "b", "answer": 1}', "the prompt could be"),
        ("a.jsonl", '{"prompt": " ", "answer": "b"}', "the prompt is empty"),
        ("a.jsonl", '{"prompt": [{"role": "user"}], "answer": "b"}', "needs text as its 'role' and 'content'"),
        ("a.jsonl", json.dumps({"messages": [USER, ASSISTANT], "answer": 1}), "use `moerl sft`"),
        ("a.json", '[\n{"prompt": "a", "answer": "b"},\n3]', "a.json:3: a row must be a JSON object"),
        ("a.json", '[\n{"prompt": "a", "answer": "b"},\n', "a.json:2: not valid JSON (the array is cut short"),
        ("a.json", '[\n{"prompt": "a",\n"answer" "b"}]', "a.json:3: not valid JSON"),
        ("a.csv", "prompt,answer\na,1\né,2".encode("latin-1"), "a.csv:3: this is neither UTF-8 nor UTF-16"),
        ("a.csv", "prompt,answer\na,1\nb, c,2", "a.csv:3: this row cannot be read: it has more cells"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3', "a.csv:3: this row cannot be read"),
        ("a.csv", "prompt;answer\na;1,500", "a.csv:2: the comma in the answer '1,500' may be a decimal mark"),
        ("a.csv", "prompt,answer,Answer\na,1,2", "a.csv:1: the header repeats"),
        ("a.csv", "a,1\nb,2", "a.csv:1: no header names a known column"),
        ("a.parquet", "PAR1", "not a readable Parquet file"),
        ("a.xlsx", "PK", "or a file ending in .jsonl"),
    ],
)
def test_a_broken_or_ambiguous_file_is_named_with_its_line(source, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        pairs(source(name, content))


@pytest.mark.parametrize("keys", [{"split": "x"}, {"subset": "x"}, {"decimal_mark": ","}, {"options": {"size": 1}}])
def test_a_key_that_the_source_has_no_use_for_is_refused(source, keys):
    with pytest.raises(InputError, match="Remove the key"):
        pairs(source("a.jsonl", JSONL, **keys))


def test_data_sets_give_their_splits_and_subsets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    splits = {"train": datasets.Dataset.from_list(ROWS[:1]), "validation": datasets.Dataset.from_list(ROWS[1:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, rows in splits.items():  # as a repository on the hub is laid out
        rows.to_parquet(tmp_path / f"repository/main/{name}.parquet")
    configs = [{"config_name": name, "data_dir": "main"} for name in ("main", "other")]
    (tmp_path / "repository/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    for source in (Source(path=f"{tmp_path}/saved"), Source(path=f"{tmp_path}/repository", subset="main")):
        assert pairs(source) + pairs(source, held_out=True) == CLEAN
        assert pairs(source.model_copy(update={"split": "validation"})) == CLEAN[1:]
        with pytest.raises(InputError, match="has no split 'dev'"):
            pairs(source.model_copy(update={"split": "dev"}))
    for path, message in ((f"{tmp_path}/repository", "main.*other"), ("nobody/nothing", "cannot be loaded")):
        with pytest.raises(InputError, match=message):
            pairs(Source(path=path))


@pytest.mark.parametrize(
    ("row", "prompt", "response"),
    [
        ({"messages": [USER, ASSISTANT, USER, ASSISTANT], "prompt": "q"}, [USER], [ASSISTANT, USER, ASSISTANT]),
        ({"prompt": [USER], "completion": [ASSISTANT]}, [USER], [ASSISTANT]),
        ({"prompt": "q", "response": " a", "answer": 1}, "q", " a"),
        ({"question": "q", "answer": "Add.\n#### 3"}, "q", "Add.\n#### 3"),
    ],
)
def test_a_demonstration_is_a_prompt_and_all_that_follows(source, row, prompt, response):
    ((problem, following),) = read_demonstrations(source("a.jsonl", json.dumps(row)))
    assert (problem.prompt, following) == (prompt, response)
