import shutil
from datetime import datetime

import pytest

from moerl.config.schema import DataConfig
from moerl.data.problem import Problem
from moerl.data.rendering import Renderer
from moerl.errors import InputError
from tests.support.models import BOS, END_OF_TURN, EOS, make_tokenizer

USER = {"role": "user", "content": "12+3"}


def renderer(folder, **data):
    return Renderer(folder, DataConfig(train="unused", **data), datetime(2001, 2, 3))


def problem(prompt):
    return Problem("p:1", "p", prompt, "15")


@pytest.fixture
def untemplated(tiny_model, tmp_path):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    make_tokenizer(template=None).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("prompt", "system_prompt", "messages"),
    [
        ("12+3", None, [USER]),
        ([USER], "hi", [{"role": "system", "content": "hi"}, USER]),
        ([{"role": "system", "content": "own"}, USER], "hi", [{"role": "system", "content": "own"}, USER]),
    ],
)
def test_prompt_ids_are_the_chat_templates_own_with_one_bos(tiny_model, prompt, system_prompt, messages):
    ids = renderer(tiny_model(), system_prompt=system_prompt).encode_prompt(problem(prompt))
    assert ids == make_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(BOS) == 1


def test_a_template_prints_the_runs_date_not_todays(tiny_model):
    dated = renderer(tiny_model(), chat_template_kwargs={"dated": True})
    assert dated.decode_prompt(dated.encode_prompt(problem("x"))) == "<bos>2001-02-03u:x<end>a:"


def test_without_a_template_text_stands_as_it_is(untemplated):
    plain = renderer(untemplated)
    assert plain.decode_prompt(plain.encode_prompt(problem("12+3"))) == "<bos>12+3"
    with pytest.raises(InputError, match="p:1: a list of messages needs a chat template"):
        plain.encode_prompt(problem([USER]))
    with pytest.raises(InputError, match="system_prompt needs a chat template"):
        renderer(untemplated, system_prompt="hi")


def test_a_template_variable_that_nothing_reads_is_refused(tiny_model):
    with pytest.raises(InputError, match="reads 'enable_thinking'"):
        renderer(tiny_model(), chat_template_kwargs={"enable_thinking": False})


def test_every_declared_eos_stops_and_ids_beyond_the_tokenizer_decode(tiny_model):
    own = renderer(tiny_model())
    assert own.stop_ids == (EOS, END_OF_TURN)
    assert len(own.tokenizer) == 120
    answer = own.encode_answer(problem("x"))
    assert answer[-1] == EOS and own.decode_response([125, *answer]) == "15"


def test_a_missing_tokenizer_is_named(tiny_model, tmp_path):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    with pytest.raises(InputError, match="has no tokenizer"):
        renderer(tmp_path)
