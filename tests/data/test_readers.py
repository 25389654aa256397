import codecs
import gzip
import json
import re

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from moerl.config.task import Source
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
    "wrapped.json": json.dumps({"name": "mine", "tags": ["a"], "examples": ROWS}, indent=1),
    "lists.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "twins.csv": 'prompt,answer,Answer\n"Half of 3, ""roughly""; é?\nThink.",1.5,1.5\n6 times 7,42.00,42.00\n',
    "fenced.csv": f"```csv\n{COMMAS}```\n",
    "WIDE.TSV.GZ": gzip.compress(CSV.replace("|", "\t").encode("utf-16")),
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
        ({"problem": "q", "answer": "So:\n#### 7", "final_answer": 7}, {}, "q", "7"),
        ({"problem": "q", "answer": None, "solution": r"So \boxed{7}."}, {}, "q", "7"),
        ({"problem": "q", "answer": None, "solution": "A proof goes here."}, {}, "q", None),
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
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n5 ft 2",3', 'a.csv:2: this row cannot be read: a quote (") opens'),
        ("a.tsv", 'prompt\tanswer\n"a\tx\nb"\ty', 'a.tsv:2: this row cannot be read: a quote (") opens'),
        ("a.csv", "prompt,answer\na,1\nb,2\nTotal,3", "a.csv:4: this row cannot be read: 'Total' begins"),
        ("a.csv", "prompt,answer\n(1) x or (2) y?,(2)\nb,(3)", "a.csv:3: the answer (3) may be a negative number"),
        ("a.csv", "prompt,answer\na,1.5-", "a.csv:2: the answer 1.5- may be a negative number"),
        ("a.csv", "prompt,answer\na,1.23457E+11", "a spreadsheet has cut short"),
        ("a.csv", "prompt,answer\na,['\\frac12']", "is read as an escape"),
        ("a.csv", "prompt,answer\n[{'role': 'user' 'content': 'it's'}],1", "looks like a list of messages"),
        ("a.jsonl", '{"prompt": "a", "answer": 1, "answer": 2}', "a.jsonl:1: not valid JSON (the key 'answer' has two"),
        ("a.jsonl", '{"prompt": [{"from": "Bob", "value": "q"}], "answer": 1}', "is from 'Bob'"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "there are rows under 'train' and 'test'"),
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


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("data_twin_or_null_columns.jsonl", [("What is 8 + 5?", "13")]),
        ("files/alpaca_caps.csv", [("Add the numbers.\n\n3 and 4", "7")]),
        ("files/alternatives.csv", [("Capital of the US?", ["Washington", "DC"])]),
        ("files/pylist.csv", [([USER | {"content": "What is 1+1?"}], "2")]),
        ("files/whole_point.csv", [("6 times 7?", "42")]),
        ("files/small_float.csv", [("One in 100000?", "0.00001"), ("Big?", "1500")]),
        ("files/two_boxes.jsonl", [("Solve x^2=1", "1, -1")]),
        ("files/hash_md.jsonl", [("1+1", "2")]),
        ("files/wrapped.json", [("1+1", "2")]),
        ("files/pandas_default.json", [("1+1", "2"), ("2+2", "4")]),
        ("files/UP.JSONL.GZ", [("1+1", "2")]),
        (
            "files/tsv_quote2.tsv",
            'tsv_quote2.tsv:2: this row cannot be read: a quote (") opens a cell that runs to line 4',
        ),
        ("files/excel_cp1252.csv", "excel_cp1252.csv:2: this is neither UTF-8 nor UTF-16. Save the file as UTF-8"),
    ],
)
def test_files_that_were_once_misread(shared_file, name, expected):
    source = Source(path=str(shared_file(f"cases/{name}")))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=re.escape(expected)):
            pairs(source)
    else:
        assert pairs(source) == expected


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_each_of_pandass_json_layouts_is_read(source, orient, indent):
    assert pairs(source("a.json", pandas.DataFrame(NUMERIC).to_json(orient=orient, indent=indent))) == CLEAN


def test_lists_are_read_as_pandas_writes_them_to_a_csv_file(source):
    messages = [{"role": "system", "content": "It's {\n} 'a' 'b'"}, USER | {"name": None}]
    parquet = source("a.parquet", [{"prompt": messages, "answer": ["New York", "NYC's"]}])
    for frame in (
        pandas.read_parquet(parquet.path),
        pandas.DataFrame({"prompt": [messages], "answer": [["New York", "NYC's"]]}),
    ):
        assert pairs(source("a.csv", frame.to_csv())) == [([messages[0], USER], ["New York", "NYC's"])]


@pytest.mark.parametrize("cell", ["[0, 1]", "007", "3.10", "12e4", "{1, 2}", "[x]"])
def test_a_cell_that_only_looks_like_a_float_or_alternatives_stays_text(source, cell):
    assert pairs(source("a.tsv", f"prompt\tanswer\nq\t{cell}")) == [("q", cell)]


def test_a_long_file_is_decoded_whatever_falls_on_the_edge_of_a_chunk(source):
    text = "prompt,answer\r\n" + "".join(f"{'😀' * (n % 7)}é,{n}\r\n" for n in range(20_000))
    expected = [("😀" * (n % 7) + "é", str(n)) for n in range(20_000)]
    assert pairs(source("a.csv", codecs.BOM_UTF16_BE + text.encode("utf-16-be"))) == expected
    with pytest.raises(InputError, match=r"a\.csv:20002: this is neither"):
        pairs(source("a.csv", text.encode() + b"caf\xe9,1\r\n"))


def demonstrations(source):
    return [problem.messages + following for problem, following in read_demonstrations(source)]


@pytest.mark.parametrize(
    ("name", "asked", "replied"),
    [("sft_sharegpt_alpaca", "Say yes.", "Yes."), ("sft_text_parts_value", "Name a colour.", "Green.")],
)
def test_conversations_that_were_once_misread(shared_file, name, asked, replied):
    source = Source(path=str(shared_file(f"cases/{name}.jsonl")))
    assert demonstrations(source) == [[USER | {"content": asked}, ASSISTANT | {"content": replied}]]


@pytest.mark.parametrize(
    "reply",
    [
        {"from": "GPT", "value": "a"},
        {"Role": "Assistant", "Content": "a"},
        {"role": "model", "parts": [{"text": "a"}]},
        {"role": "assistant", "content": "", "value": "a"},
        {"role": "assistant", "content": ["a"]},
        {"role": "assistant", "content": [{"type": "output_text", "text": None, "content": "a"}]},
    ],
)
def test_a_message_is_read_under_each_of_its_spellings(source, reply):
    assert demonstrations(source("a.jsonl", json.dumps({"Conversation": [USER, reply]}))) == [[USER, ASSISTANT]]


@pytest.mark.parametrize(
    "content", [[], [{"type": "text"}], [{"type": "text", "words": "a"}], [{"type": "image", "text": "a"}], None, ""]
)
def test_a_reply_is_never_read_as_empty(source, content):
    with pytest.raises(InputError, match=r"needs text as its 'role' and 'content'|the response is empty"):
        demonstrations(source("a.jsonl", json.dumps({"messages": [USER, ASSISTANT | {"content": content}]})))


def test_sharegpts_system_column_and_tool_calls_become_messages(source):
    call = {"name": "add", "arguments": {"a": 1}}
    turns = {"human": "q", "function_call": json.dumps(call), "observation": "1", "gpt": "a"}
    row = {"system": "s", "conversations": [{"from": speaker, "value": text} for speaker, text in turns.items()]}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    assert demonstrations(source("a.jsonl", json.dumps(row))) == [
        [{"role": "system", "content": "s"}, USER, calling, {"role": "tool", "content": "1"}, ASSISTANT]
    ]


def test_an_alpaca_file_serves_both_commands(source):
    saved = source("a.json", json.dumps([{"instruction": "Add.", "input": "3 4", "output": "So:\n#### 7"}]))
    ((problem, response),) = read_demonstrations(saved)
    assert (problem.prompt, response) == ("Add.\n\n3 4", "So:\n#### 7") and pairs(saved) == [("Add.\n\n3 4", "7")]


def test_a_warm_start_imitates_one_of_several_alternatives(source):
    (problem,) = read_problems(source("a.jsonl", '{"prompt": "q", "answer": ["DC", "Washington"]}'))
    assert problem.gold_response == "DC"
