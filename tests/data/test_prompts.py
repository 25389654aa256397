"""No part of a problem is lost between a row and the model."""

import json
import re
import shlex

import pyarrow.parquet
import pytest

from moerl.config.loading import load_recipe
from moerl.config.task import Source
from moerl.data.prompts import PromptTemplate
from moerl.data.readers import read_demonstrations, read_problems
from moerl.errors import InputError

PRIME = "Which is prime?\n\nA. 4\nB. 6\nC. 7\nD. 9"


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def saved(tmp_path):
    def save(*rows, **keys):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Source(path=str(tmp_path / "a.jsonl"), **keys)

    return save


def pairs(source, **options):
    return [(problem.prompt, problem.answer) for problem in read_problems(source, **options)]


def printed_overrides(source, **options):
    """The one that uses every column, and the one that leaves them out, as a shell would pass them."""
    with pytest.raises(InputError, match="a part of the problem that the model would not see") as refusal:
        pairs(source, **options)
    return [shlex.split(each)[0] for each in re.findall(r'data\.prompt_template="[^"]*"', str(refusal.value))]


def with_override(source, override):
    (read,) = load_recipe("quickstart", [f"data.train={source.path}", override]).data.train_sources
    return read.model_copy(update={"columns": source.columns, "choices_from": source.choices_from})


def as_told(source, **options):
    return pairs(with_override(source, printed_overrides(source, **options)[0]), **options)


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("data_prompt_in_two_columns.jsonl", "Ana has 9 pears and eats 2.\n\nHow many are left?", "7"),
        (
            "files/context.jsonl",
            [said("system", "Answer in French"), said("user", "Tom has 3 cats.\n\nHow many cats has Tom?")],
            "3",
        ),
    ],
)
def test_the_printed_template_works_in_a_shell_without_one_and_in_a_recipe(shared_file, tmp_path, name, prompt, answer):
    source = Source(path=str(shared_file(f"cases/{name}")))
    assert as_told(source) == [(prompt, answer)]
    with pytest.raises(InputError) as refusal:
        pairs(source)
    with_quotes = re.search(r'data\.prompt_template="[^"]*"', str(refusal.value))[0]
    assert pairs(with_override(source, with_quotes)) == [(prompt, answer)]
    line = re.search(r'in a recipe, (prompt_template: "[^"]*")', str(refusal.value))[1]
    (tmp_path / "r.yaml").write_text(f"extends: quickstart\ndata:\n  train: {source.path}\n  {line}\n")
    assert pairs(load_recipe(tmp_path / "r.yaml").data.train_sources[0]) == [(prompt, answer)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"options": ["Paris", "Rome", "Oslo"], "answer": 1}, "B as a position counted from 0, or A as"),
        ({"options": ["2", "4", "5"], "answer": ["A", "C"]}, "names several options"),
    ],
)
def test_an_answer_that_could_mean_other_options_is_refused(saved, row, message):
    with pytest.raises(InputError, match=message):
        as_told(saved({"question": "Which?"} | row))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "2 or 3?", "choices": ["2", "3"]}, "2 or 3?\n\nA. 2\nB. 3"),
        ({"question": "Who?", "Context_1": "Al ran.", "Context_2": "Bo sat."}, "Al ran.\n\nBo sat.\n\nWho?"),
        ({"instruction": "Sort them.", "inputs": "B A"}, "Sort them.\n\nB A"),
        (
            {"question": "Who?", "choices": "{'text': array(['Al',\n 'Bo'], dtype=object), 'label': ['A', 'B']}"},
            "Who?\n\nA. Al\nB. Bo",
        ),
    ],
)
def test_parts_that_are_easily_missed(saved, row, prompt):
    assert as_told(saved(row | {"answer": "A"})) == [(prompt, "A")]


def test_messages_beside_a_prompt_may_only_repeat_it(saved):
    row = {"prompt": "6*7?", "messages": [said("user", "6*7?"), said("assistant", "52")], "answer": "52"}
    assert pairs(saved(row)) == [("6*7?", "52")]
    row["messages"].insert(0, said("system", "Answer in base 8."))
    with pytest.raises(InputError, match="'messages' has messages that 'prompt' lacks"):
        pairs(saved(row))
    assert pairs(saved(row, columns={"prompt": "prompt"})) == [("6*7?", "52")]


def test_a_reply_of_weight_0_is_context_or_refused(saved):
    turns = [
        said("user", "6*7?"),
        said("assistant", "41") | {"weight": 0},
        said("user", "No."),
        said("assistant", "42"),
    ]
    ((problem, response),) = read_demonstrations(saved({"messages": turns}))
    assert (problem.prompt, response) == (turns[:3], turns[3:])
    with pytest.raises(InputError, match="only replies before the first trained one"):
        list(read_demonstrations(saved({"messages": turns[2:] + turns[:2]})))


def test_numbers_as_spreadsheets_and_arrow_store_them(tmp_path):
    (tmp_path / "a.csv").write_text("question;answer\nMetres?;1.200\nGrams?;#DIV/0!\n")
    with pytest.raises(InputError, match="may group thousands"):
        pairs(Source(path=str(tmp_path / "a.csv")))
    assert pairs(Source(path=str(tmp_path / "a.csv"), decimal_mark=",")) == [("Metres?", "1200"), ("Grams?", None)]
    (tmp_path / "b.csv").write_text("question,answer\nPi?,3.142\n")
    assert pairs(Source(path=str(tmp_path / "b.csv"))) == [("Pi?", "3.142")]
    table = pyarrow.table({"question": ["A tenth?"], "answer": pyarrow.array([0.1], "float32")})
    pyarrow.parquet.write_table(table, tmp_path / "c.parquet")
    assert pairs(Source(path=str(tmp_path / "c.parquet"))) == [("A tenth?", "0.1")]


@pytest.mark.parametrize(("doubtful", "clear"), [("04/03/2024", "25/03/2024"), ("3/4/24", "4/04/24"), ("4-Mar", "3/4")])
def test_a_date_that_a_spreadsheet_may_have_turned_is_refused(tmp_path, doubtful, clear):
    (tmp_path / "a.csv").write_text(f"question,answer\nWhen?,{clear}\nAnd then?,{doubtful}\n")
    problems = read_problems(Source(path=str(tmp_path / "a.csv")))
    assert next(problems).answer == clear
    with pytest.raises(InputError, match=f"a.csv:3: the answer {doubtful} may"):
        next(problems)


def test_a_picture_is_not_dropped_unasked(saved):
    rows = [{"question": "Find x.", "images": images, "answer": 3} for images in ([], ["triangle.png"])]
    assert pairs(saved(rows[0])) == [("Find x.", "3")]
    (override,) = printed_overrides(saved(*rows))
    assert pairs(with_override(saved(*rows), override)) == [("Find x.", "3")] * 2


def test_each_benchmark_loads_whole_with_its_gold_answers(shared_file):
    def stored(name):
        path = shared_file(f"data/benchmarks/{name}")
        text = path.read_text()
        rows = json.loads(text) if name.endswith(".json") else map(json.loads, text.rstrip().split("\n"))
        return Source(path=str(path)), list(rows)

    source, rows = stored("aime24.jsonl")
    assert pairs(source) == [(row["problem"], row["answer"]) for row in rows]
    source, rows = stored("olympiadbench.jsonl")
    assert pairs(source) == [(row["question"], row["final_answer"]) for row in rows]
    source, rows = stored("leetcode.json")
    assert pairs(source, needs_answer=False) == [(row["problem"], None) for row in rows]
    source, rows = stored("minerva_math.jsonl")
    for (prompt, answer), row in zip(pairs(source), rows, strict=True):
        assert prompt == row["problem"] and answer.split(", ")[-1] in row["solution"].rpartition("\\boxed")[2]
    source, rows = stored("asdiv.jsonl")
    assert as_told(source) == [(f"{row['body']}\n\n{row['question']}", row["answer"]) for row in rows]
    source, rows = stored("mmlu_stem.jsonl")
    for (prompt, letter), row in zip(as_told(source), rows, strict=True):
        assert prompt.startswith(row["question"]) and f"\n{letter}. {row['choices'][row['answer']].strip()}" in prompt
        assert letter == "ABCD"[row["answer"]]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"PASSAGE": "p", "Question": "q"}, "p\n\nq"),
        ({"Input": "i", "question": "q"}, "q\n\ni"),
        ({"context": "c", "input": "i"}, "c\n\ni"),
        ({"instruction": "do", "context": "c", "input": "i"}, "c\n\ndo\n\ni"),
        ({"instruction": "Answer briefly.", "question": "q"}, "Answer briefly.\n\nq"),
        ({"prompt": "import math", "query": "q"}, "import math\n\nq"),
        ({"question": "q", "Starter Code": "def f():"}, "q\n\ndef f():"),
        ({"question": "q", "contexts": ["one", "two"]}, "one\n\ntwo\n\nq"),
        ({"question": "Is 31 odd?", "input": 3}, "Is 31 odd?\n\n3"),
        ({"prompt": [said("user", "q")], "context": "c"}, [said("user", "c\n\nq")]),
    ],
)
def test_a_part_under_any_of_its_names_stops_start_up_with_its_template(saved, row, prompt):
    assert as_told(saved(row | {"answer": "x"})) == [(prompt, "x")]


def test_the_template_covers_later_rows_and_the_other_one_leaves_the_columns_out(saved):
    rows = [{"question": "q0"}, {"question": "q1", "context": "c"}, {"question": "q2", "context": None, "input": "i"}]
    source = saved(*(row | {"answer": 1} for row in rows))
    using, leaving = (pairs(with_override(source, each)) for each in printed_overrides(source))
    assert [prompt for prompt, _ in using] == ["q0", "c\n\nq1", "q2\n\ni"]
    assert [prompt for prompt, _ in leaving] == ["q0", "q1", "q2"]


def test_choosing_the_prompts_column_settles_rivals_but_drops_no_other_part(saved):
    row = {"Riddle": "r", "question": "the same in French", "answer": 1}
    assert pairs(saved(row, columns={"prompt": "riddle"})) == [("r", "1")]
    assert as_told(saved(row | {"context": "c"}, columns={"prompt": "riddle"})) == [("c\n\nr", "1")]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "do", "input": "[]"}, "do\n\n[]"),
        ({"instruction": "do", "input": ""}, "do"),
        ({"instruction": "do", "input": "it", "text": "### Instruction:\ndo\n\n### Input:\nit"}, "do\n\nit"),
        ({"question": "q", "context": None, "choices": [], "body": " ", "input": float("nan")}, "q"),
        ({"prompt": None, "problem": None, "question": "q", "reward_model": None, "label": None}, "q"),
        ({"prompt": "Read: a  b.\nWhy?", "context": "a b.", "question": "Why?"}, "Read: a  b.\nWhy?"),
        ({"question": "3 + 4", "a": 3, "b": 4}, "3 + 4"),
        ({"question": "Is it x or y?", "options": ["x", "y"]}, "Is it x or y?"),
        ({"question": "q", "System Prompt": "s"}, [said("system", "s"), said("user", "q")]),
        ({"prompt": [said("user", "q")], "system": "s"}, [said("system", "s"), said("user", "q")]),
        (
            {"instruction": "q", "history": [["hi", "hello"]]},
            [said("user", "hi"), said("assistant", "hello"), said("user", "q")],
        ),
    ],
)
def test_a_row_that_loses_nothing_loads_unchanged(saved, row, prompt):
    assert pairs(saved(row | {"answer": "x"})) == [(prompt, "x")]


def test_a_system_column_can_be_chosen_left_out_or_given_to_a_model_without_roles(saved):
    row = {"question": "q", "system": "s", "persona": "p", "answer": 1}
    assert pairs(saved(row, columns={"system": "persona"})) == [([said("system", "p"), said("user", "q")], "1")]
    assert pairs(saved(row, columns={"system": None})) == [("q", "1")]
    assert as_told(saved(row), has_roles=False) == [("s\n\nq", "1")]


FOUR = ["4", "6", "7", "9"]


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"options": FOUR, "answer": "c"}, "C"),
        ({"Choices": str(FOUR), "label": "2"}, "C"),
        ({"choices": "['4' '6' '7' '9']", "answer": 2.0}, "C"),
        ({"choices": [4, 6, 7, 9], "answer": 7}, ["C", "7"]),
        ({"choices": {"text": FOUR, "label": list("ABCD")}, "answer": "C"}, "C"),
        (
            {
                "choices": [{"label": label, "text": text} for label, text in zip("ABCD", FOUR, strict=True)],
                "answer": 2,
            },
            "C",
        ),
        ({"options": dict(zip("abcd", FOUR, strict=True)) | {"e": None}, "answer": "(C)"}, "C"),
        ({"options": ["A)4", "B)6", "C)7", "D)9"], "answer": "C"}, "C"),
        (dict(zip("ABCD", FOUR, strict=True)) | {"answer": "C"}, "C"),
        (dict(zip(["opa", "opb", "opc", "opd"], FOUR, strict=True)) | {"answer": 0}, "A"),
    ],
)
def test_options_in_any_shape_are_lettered(saved, row, answer):
    assert as_told(saved({"question": "Which is prime?"} | row, choices_from=0)) == [(PRIME, answer)]


def test_positions_that_may_count_from_0_or_1_are_refused_with_the_ways_on(shared_file, saved):
    source = Source(path=str(shared_file("cases/files/mmlu.jsonl")))
    with pytest.raises(InputError, match="C as a position counted from 0, or B as") as refusal:
        as_told(source)
    for override, letter in zip(re.findall(r"data\.choices_from=\d", str(refusal.value)), "CB", strict=True):
        recipe = load_recipe("quickstart", [f"data.train={source.path}", printed_overrides(source)[0], override])
        assert pairs(recipe.data.train_sources[0]) == [(PRIME, letter)]

    lettered = saved({"prompt": PRIME, "choices": FOUR, "answer": 2})
    with pytest.raises(InputError, match="do not settle it") as refusal:
        pairs(lettered)
    (as_the_release_read_it,) = shlex.split(re.search(r'data\.prompt_template="[^"]*"', str(refusal.value))[0])
    assert pairs(with_override(lettered, as_the_release_read_it)) == [(PRIME, "2")]
    with pytest.raises(InputError, match="does not fit"):
        pairs(saved({"prompt": PRIME, "choices": FOUR, "answer": 0}, choices_from=1))


def test_an_index_becomes_the_letter_that_the_prompt_shows_already(saved):
    assert pairs(saved({"prompt": PRIME, "choices": FOUR, "answer": 2}, choices_from=0)) == [(PRIME, "C")]
    assert pairs(saved({"prompt": PRIME, "choices": FOUR, "answer": 7})) == [(PRIME, "7")]
    mentioned = {"question": "Is 4 or 6 larger?", "choices": [4, 6], "answer": 1}
    assert as_told(saved(mentioned, choices_from=0)) == [("Is 4 or 6 larger?\n\nA. 4\nB. 6", "B")]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("xyz", 1), ("xyz", 0)], ["B", "A"]),
        ([("xyz", 1), ("xyz", 3)], ["A", "C"]),
        ([("213", 1), ("xyz", 0)], ["B", "A"]),
        ([("321", 1), ("xyz", "y")], [["C", "1"], ["B", "y"]]),
        ([("123", 2)], "may be B as an option's text, or C as a position counted from 0"),
        ([("xyz", 0), ("xyz", 3)], "a.jsonl:2: the answer 3 may be C as a position counted from 1, which does not fit"),
        ([("BAO", "A"), ("BAO", "O")], ["B", ["C", "O"]]),
        ([("BAO", "A"), ("xyz", "C")], ["A", "C"]),
        ([("BAO", "A")], "may be B as an option's text, or A as a label"),
        ([("xyz", -1)], "none of the 3 options"),
    ],
)
def test_the_whole_file_says_what_a_number_means(saved, rows, expected):
    rows = [{"question": "q", "choices": list(options), "answer": answer} for options, answer in rows]
    source = saved(*rows, prompt_template="{question} {choices}")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            pairs(source)
    else:
        assert [answer for _, answer in pairs(source)] == expected


def test_columns_numbered_from_1_do_not_say_how_the_answers_count(saved):
    row = {"question": "q", "option1": "x", "option2": "y"}
    assert [answer for _, answer in as_told(saved(row | {"answer": 1}, row | {"answer": 2}))] == ["A", "B"]
    with pytest.raises(InputError, match="the other rows do not settle it"):
        as_told(saved(row | {"answer": 1}))


def test_a_demonstration_of_a_choice_writes_its_letter(saved):
    source = saved(
        {"question": "Which is prime?", "choices": FOUR, "answer": 2},
        prompt_template=r"{question}\n\n{choices}",
        choices_from=0,
    )
    assert [(problem.prompt, response) for problem, response in read_demonstrations(source)] == [(PRIME, "C")]


@pytest.mark.parametrize(
    "literal",
    [
        *(r"\boxed{}", r"\boxed{answer}", r"\boxed{\frac{\sqrt{a}}{b}}", r"\sum_{i} x^{n} \{a\}", r"\sqrt[3]{x}"),
        *(r"a \neq \nu \times \text{b}", '{"answer": {"value": 1}}', "{}", "{1, 2}", "}{", "%s $HOME"),
    ],
)
def test_latex_and_json_in_a_template_stand_as_typed(literal):
    assert PromptTemplate(f"{{q}} {literal} {{q}}").render({"q": "{x}"}) == f"{{x}} {literal} {{x}}"


@pytest.mark.parametrize("text", [r"{q} \boxed{{}}", '{{"a": {{"b": {q}}}}}', r"\text{{{q}}} {{q}}", "{q}{q}"])
def test_a_template_written_for_str_format_means_the_same(text):
    assert PromptTemplate(text).render({"q": "7"}) == text.format(q="7")


def test_typed_escapes_are_line_breaks_and_tabs():
    assert PromptTemplate(r"{q}\nanswer:\t{q}\n{q}").render({"q": "7"}) == "7\nanswer:\t7\n7"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{qustion}", "names 'qustion', but no row has that column"),
        ("{question} {choices[0]}", "names 'choices[0]'"),
        ("{{question}}", "names no column"),
        ("{question} Answer: {Answer}", "would show the model 'answer'"),
        ("{context}", "the prompt is empty"),
    ],
)
def test_a_mistaken_template_is_refused(saved, template, message):
    with pytest.raises(InputError, match=re.escape(message)):
        pairs(saved({"question": "q", "context": "", "answer": 1}, prompt_template=template))


def test_prompt_stands_for_any_sources_own_and_a_dot_looks_inside(saved):
    source = saved({"problem": "q", "meta": {"Hint": "h"}, "answer": 1}, prompt_template="{prompt} ({meta.hint})")
    assert pairs(source) == [("q (h)", "1")]
    plain, framed = (
        next(read_problems(Source(path="builtin:addition", prompt_template=t))) for t in (None, "Q {prompt}")
    )
    assert (framed.prompt, framed.answer) == (f"Q {plain.prompt}", plain.answer)
