import re

import pytest

from moerl.data.readers import read_problems
from moerl.data.stream import Stream
from moerl.errors import InputError


def read(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_problems(str(tmp_path / "rows.jsonl"), held_out=False)


def test_rows_keep_their_line_and_other_columns(tmp_path):
    first, second = read(
        tmp_path,
        '\ufeff{"prompt": "a\u2028b", "answer": 0, "level": 3}\r\n\r\n'
        '{"prompt": [{"role": "user", "content": "c"}], "answer": "x #### 1", "data_source": "mine"}',
    )
    assert (first.id, first.source, first.prompt, first.answer) == ("rows.jsonl:1", "rows", "a\u2028b", "0")
    assert first.extra == {"level": 3}
    assert (second.id, second.source, second.answer) == ("rows.jsonl:3", "mine", "x #### 1")


def test_every_gsm8k_answer_is_its_final_number(shared_file):
    for name, count in (("train", 7473), ("test", 1319)):
        problems = read_problems(str(shared_file(f"data/gsm8k/{name}.jsonl")), held_out=False)
        assert len(problems) == count
        assert all(re.fullmatch(r"-?\d+", problem.answer) for problem in problems)
    assert problems[0].answer == "18"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "has no rows"),
        ('{"prompt": "a", "answer": "b"}\n{"prompt": "a"', "rows.jsonl:2: not valid JSON"),
        ('{"text": "a", "answer": "b"}', "rows.jsonl:1: a row needs 'prompt'"),
        ('[{"prompt": "a", "answer": "b"}]', "this is a JSON list"),
        ('{"prompt": " ", "answer": "b"}', "'prompt' must be text"),
        ('{"prompt": [{"role": "user"}], "answer": "b"}', "'prompt' must be text"),
        ('{"prompt": "a", "answer": null}', "'answer' must be a number or non-empty text"),
        ('{"prompt": "a", "answer": "b"}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, content)


def test_addition_is_correct_and_holds_out_both_orders_of_a_sum():
    train, held_out = (read_problems("builtin:addition", held_out) for held_out in (False, True))
    assert len(train) + len(held_out) == 90 * 90 == len({problem.prompt for problem in train + held_out})
    assert all(sum(map(int, p.prompt[:-1].split("+"))) == int(p.answer) for p in train + held_out)
    seen, unseen = ({frozenset(p.prompt[:-1].split("+")) for p in split} for split in (train, held_out))
    assert not seen & unseen


def test_each_epoch_is_a_new_order_and_any_position_can_be_resumed():
    whole = [Stream(list(range(10)), seed=0)[position] for position in range(30)]
    assert all(sorted(whole[start : start + 10]) == list(range(10)) for start in (0, 10, 20))
    assert whole[:10] != whole[10:20]
    for start in (0, 7, 10):
        resumed = Stream(list(range(10)), seed=0)
        assert [resumed[position] for position in range(start, 30)] == whole[start:]
    assert [Stream(list(range(10)), seed=1)[position] for position in range(30)] != whole
