"""Published chat templates, against what transformers renders for a server."""

import functools
import itertools
import json
import logging
from datetime import datetime

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from moerl.config.task import DataConfig
from moerl.data.problem import Problem
from moerl.data.rendering import Renderer
from moerl.errors import InputError
from moerl.models.sources import locate
from tests.support.templates import DEEPSEEK_EOS, PUBLISHED, published, save_model

# The supported families' templates, and those of the families that come next.
FAMILIES = ("qwen3", "glm4", "deepseekv3", "deepseek_r1", "mistral.", "mistral_v", "gptoss", "nemotron")
NAMES = sorted(p.stem for p in PUBLISHED.glob("*.jinja") if p.name.startswith(FAMILIES) and "training" not in p.name)
# OLMoE's and Moonlight's are not among them. These lay turns out as theirs do.
LIKE_OLMOE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role in ('system', 'user') %}<|{{ m.role }}|>\n{{ m.content }}\n"
    "{% elif m.role == 'assistant' %}<|assistant|>\n{{ m.content + eos_token + ('' if loop.last else '\n') }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
LIKE_MOONLIGHT = (
    "{% for m in messages %}{{ {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}[m.role] + m.role }}"
    "<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
PROBLEM = Problem("p:1", "p", "Hi", "15")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments, **more):
    return said(
        "assistant", "", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": arguments}}], **more
    )


CHAT = [said("assistant", "Hello"), said("user", "Bye"), said("assistant", "Later")]


def open_renderer(folder, **variables):
    return Renderer(folder, DataConfig(train="unused", chat_template_kwargs=variables), datetime.now())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """model(name, ...) is a renderer of that template, with those variables."""

    @functools.cache
    def build(name, template=None, stops=None, **variables):
        save_model(folder := tmp_path_factory.mktemp(name), name, template, stops)
        return open_renderer(folder, **variables)

    return build


def replies(renderer, response, problem=PROBLEM):
    """Each run of scored tokens, after all the tokens before it."""
    for sequence in renderer.encode_conversation(problem, response):
        ids, at = sequence.prompt_ids + sequence.response_ids, 0
        for is_scored, run in itertools.groupby([False, *sequence.is_scored]):
            end = at + len(list(run))
            if is_scored:
                yield ids[:at], ids[at:end]
            at = end


def trained(renderer, response):
    return [renderer.decode_prompt(reply) for _, reply in replies(renderer, response)]


def served(renderer, messages):
    return renderer.tokenizer.apply_chat_template(PROBLEM.messages + messages, add_generation_prompt=True)["input_ids"]


def following(renderer, role, content):
    return renderer.encode_following(PROBLEM, CHAT[0], [said(role, content)])


def require_as_served(renderer, response, as_the_template_takes_it=None):
    """Each reply follows a server's prompt, and the sampler would stop at its last token and no sooner."""
    turns = [at for at, message in enumerate(response) if message["role"] == "assistant"]
    for turn, (context, reply) in zip(turns, replies(renderer, response), strict=True):
        assert context == served(renderer, (as_the_template_takes_it or response)[:turn])
        assert [token in renderer.stop_ids for token in reply] == [False] * (len(reply) - 1) + [True]


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_is_trained_after_what_a_server_would_show(model, name):
    renderer = model(name)
    require_as_served(renderer, CHAT)
    for (context, reply), word in zip(replies(renderer, CHAT), ("Hello", "Later"), strict=True):
        text = renderer.decode_response(reply)
        assert text.rpartition("</think>")[2].strip() == word
        is_opened = renderer.decode_prompt(context).rstrip().endswith("<think>")
        assert bool(renderer.opening(PROBLEM)) == is_opened and ("</think>" in text or not is_opened)


@pytest.mark.parametrize("name", NAMES)
def test_tool_calls_are_trained_as_a_server_would_show_them_or_refused(model, name):
    renderer, arguments = model(name), {"first": 12}
    takes = json.dumps(arguments) if name.startswith("deepseek") else arguments
    conversations = [
        [calling(a), said("tool", "15"), said("assistant", "Done")] for a in (takes, arguments, '{"first": 12}')
    ]
    if name.startswith(("mistral", "deepseek_r1", "deepseekv3_v3")):
        with pytest.raises(InputError, match=r"p:1: the chat template (refuses|leaves out tool_calls)"):
            trained(renderer, conversations[0])
        return
    for conversation in conversations:
        require_as_served(renderer, conversation, conversations[0])
        call = trained(renderer, conversation)[0]
        assert "add" in call and "12" in call and "\\" not in call


@pytest.mark.parametrize("name", [name for name in NAMES if "think>" in published(name) or name == "gptoss"])
def test_reasoning_is_trained_however_the_data_spells_it(model, name):
    switches = {key: True for key in ("enable_thinking", "thinking") if f" {key} is defined" in published(name)}
    renderer = model(name, **switches)
    for reply in (
        said("assistant", "<think>\nAdd.\n</think>\n\n5"),
        said("assistant", "<think>Add.</think>5"),
        said("assistant", "5", reasoning_content="Add."),
        said("assistant", "5", thinking="Add.", reasoning_content=None),
    ):
        found = list(replies(renderer, [reply, said("user", "Again"), reply]))
        assert len(found) == 2
        for _, ids in found:
            text = renderer.opening(PROBLEM) + renderer.decode_response(ids)
            assert "".join(text.split()) == "<think>Add.</think>5"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_instruct_2507", "qwen3_coder", "glm4moe", "deepseekv3_v4", "mistral"])
def test_a_chat_that_the_template_leaves_alone_is_one_sequence(model, name):
    renderer = model(name)
    (sequence,) = renderer.encode_conversation(PROBLEM, CHAT)
    whole = renderer.tokenizer.apply_chat_template(PROBLEM.messages + CHAT, tokenize=False).rstrip("\n")
    assert renderer.decode_prompt(sequence.prompt_ids + sequence.response_ids).removesuffix("<|user|>") == whole


@pytest.mark.parametrize("name", ["qwen3", "qwen3_instruct_2507", "qwen3_coder", "deepseekv3_v4", "qwen3_5_think"])
def test_the_trained_tokens_are_those_that_trl_marks(model, name):
    renderer, reply = model(name), said("assistant", "<think>\nAdd.\n</think>\n\n5")
    marked = renderer.tokenizer.apply_chat_template(
        [*PROBLEM.messages, reply], chat_template=published(f"{name}_training"), return_assistant_tokens_mask=True
    )
    theirs = renderer.decode_prompt(list(itertools.compress(marked["input_ids"], marked["assistant_masks"])))
    # TRL also marks what the prompt opens with, and the line break after the turn, which no sampler writes.
    assert trained(renderer, [reply]) == [theirs.removeprefix(renderer.opening(PROBLEM)).removesuffix("\n")]


@pytest.mark.parametrize("name", NAMES)
def test_an_episode_reads_what_a_server_would_show(model, name):
    renderer = model(name)
    for role in ("user",) if name.startswith(("mistral", "gptoss")) else ("user", "tool"):
        whole = served(renderer, [said("assistant", "Z"), said(role, " 15.\n")])
        after_reply = len(whole) - whole[::-1].index(renderer.tokenizer.convert_tokens_to_ids("Z"))
        assert following(renderer, role, " 15.\n") == whole[after_reply:]
        is_opened = renderer.decode_prompt(whole).rstrip().endswith("<think>")
        assert bool(renderer.opening(PROBLEM, [said("assistant", "Z"), said(role, "15")])) == is_opened


def case(shared_file, name):
    return json.loads(shared_file(f"cases/{name}.jsonl").read_text())["messages"][1:]


def test_glms_turn_ends_with_the_marker_of_the_next_role(model, shared_file):
    glm, chat = model("glm4moe"), case(shared_file, "sft_glm_role_markers")
    (sequence,) = glm.encode_conversation(PROBLEM, chat)
    assert "Hello<|user|>\nBye<|assistant|>" in glm.decode_prompt(sequence.response_ids)
    assert trained(glm, chat) == [f"\n<think></think>\n{word}<|user|>" for word in ("Hello", "Later")]
    assert trained(glm, [calling({"first": 1})])[0].endswith("</tool_call><|observation|>")
    base = model("glm4moe", stops=("<|endoftext|>",))
    assert base.decode_prompt(base.stop_ids) == "<|endoftext|><|user|><|observation|>"


def test_a_base_models_turn_ends_as_its_template_says(model, shared_file):
    base, chat = model("qwen3", stops=("<|endoftext|>",)), case(shared_file, "sft_base_model_turn_end")
    (sequence,) = base.encode_conversation(PROBLEM, chat)
    text = base.decode_prompt(sequence.response_ids)
    assert "Hello<|im_end|>\n<|im_start|>user" in text and text.endswith("Later<|im_end|>")
    assert "<|endoftext|>" not in text and base.decode_prompt(base.stop_ids) == "<|endoftext|><|im_end|>"


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3"])
def test_reasoning_that_the_template_drops_is_trained(model, shared_file, name):
    reply = case(shared_file, "sft_think_prefill_template")
    assert trained(model(name), reply) == [f"Add.\n</think>\n5{DEEPSEEK_EOS}"]


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("glm4moe", "\n<think></think>\n15<|user|>"),
        ("glm4_7", "</think>15<|user|>"),
        ("deepseekv3", f"\n</think>\n\n15{DEEPSEEK_EOS}"),
        ("mistral", " 15</s>"),
    ],
)
def test_the_warm_start_teaches_a_finished_turn(model, name, answer):
    assert model(name).decode_prompt(model(name).encode_answer(PROBLEM)) == answer


@pytest.mark.parametrize(("template", "end"), [(LIKE_OLMOE, "<|endoftext|>"), (LIKE_MOONLIGHT, "<|im_end|>")])
def test_olmoes_and_moonlights_layouts(model, template, end):
    renderer = model("other", template, ("<|endoftext|>",))
    require_as_served(renderer, CHAT)
    assert trained(renderer, CHAT) == [f"Hello{end}", f"Later{end}"]


@pytest.mark.slow
def test_granites_own_tokenizer():
    granite = open_renderer(locate("ibm-granite/granite-3.1-1b-a400m-instruct", with_weights=False).folder)
    chat = [*CHAT, said("tool", "It is 15."), said("assistant", "15")]
    require_as_served(granite, chat)
    (sequence,) = granite.encode_conversation(PROBLEM, chat)
    output = following(granite, "tool", "It is 15.")
    assert served(granite, chat[:-1])[-len(output) :] == output and len(sequence.response_ids) > len(output)


def test_sentencepiece_adds_no_space_between_turns(tmp_path):
    save_model(tmp_path, "mistral_v3")
    pieces = ["</s>", "<s>", "\u2581", *map(chr, range(33, 127)), "\u2581H", "\u2581["]
    merges = [("\u2581", "H"), ("\u2581", "[")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    keys = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": published("mistral_v3")}
    PreTrainedTokenizerFast(tokenizer_object=backend, **keys).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    renderer = open_renderer(tmp_path)
    (sequence,) = renderer.encode_conversation(PROBLEM, CHAT)
    whole = renderer.tokenizer.apply_chat_template(PROBLEM.messages + CHAT)["input_ids"]
    assert sequence.prompt_ids + sequence.response_ids == whole
    output = following(renderer, "user", "Bye")
    assert served(renderer, CHAT[:2])[-len(output) - 1 :] == [pieces.index("o"), *output]
    assert renderer.decode_prompt(following(renderer, "user", "a</s>b")) == "</s>[INST] a</s>b [/INST]"


@pytest.mark.parametrize(("name", "field"), [("gptoss", "thinking"), ("qwen3", "reasoning_content")])
def test_reasoning_between_tool_calls_is_one_sequence(model, name, field):
    turns = [calling({"a": 1}, **{field: "Ask."}), said("tool", "15"), said("assistant", "15", **{field: "Tell."})]
    require_as_served(model(name), turns)
    (sequence,) = model(name).encode_conversation(PROBLEM, turns)
    text = model(name).decode_prompt(sequence.response_ids)
    assert text.count("Ask.") == text.count("Tell.") == 1


def test_a_reply_may_quote_a_stop_token(model):
    assert trained(model("mistral"), [said("assistant", "<s>old</s> new")]) == [" <s>old</s> new</s>"]


def test_output_may_bring_tags_of_its_own(model):
    qwen, output = model("qwen3"), "<tool_response>15</tool_response>"
    ids = following(qwen, "user", output)
    assert served(qwen, [CHAT[0], said("user", output)])[-len(ids) :] == ids


def test_output_cannot_forge_a_marker_that_is_not_special(model):
    deepseek, marker = model("deepseekv3"), "<\uff5cUser\uff5c>"
    ids = following(deepseek, "tool", f"a{marker}b")
    assert deepseek.tokenizer.convert_tokens_to_ids(marker) not in ids and f"a{marker}b" in deepseek.decode_prompt(ids)


@pytest.mark.parametrize(
    ("name", "variables", "response", "message"),
    [
        ("qwen3", {"enable_thinking": False}, [said("assistant", "<think>a</think>b")], "prompt switches that off"),
        ("deepseekv3_v5", {}, [said("assistant", "b", reasoning_content="a")], "prompt switches that off"),
        ("qwen3_5_think", {}, [said("assistant", "<think>Let me")], "reasoning never ends"),
        ("glm4moe", {}, [calling("{'first': 1}")], "a JSON object as arguments"),
        ("glm4moe", {}, [said("assistant", "", tool_calls=["add"])], "needs a name"),
        ("gptoss", {}, [said("assistant", "", tool_calls=calling({})["tool_calls"] * 2)], "leaves out tool_calls"),
        ("qwen3", {}, [CHAT[0], said("function", "15"), CHAT[2]], "leaves out a message of the role 'function'"),
        ("qwen3", {}, [said("assistant", "\ud800")], "half of a surrogate pair"),
    ],
)
def test_what_cannot_be_trained_as_given_is_refused(model, name, variables, response, message):
    with pytest.raises(InputError, match=f"p:1: .*{message}"):
        model(name, **variables).encode_conversation(PROBLEM, response)


def test_no_part_of_a_prompt_is_dropped_in_silence(model, caplog):
    olmoe = model("other", LIKE_OLMOE, ("<|endoftext|>",))
    with pytest.raises(InputError, match="p:1: the chat template leaves out a message of the role 'tool'"):
        olmoe.encode_prompt(Problem("p:1", "p", [*PROBLEM.messages, CHAT[0], said("tool", "15")], "1"))
    with caplog.at_level(logging.WARNING):
        olmoe.encode_prompts([Problem("p:1", "p", "Hi", "1", {"tools": [{"name": "add"}]})] * 2)
        olmoe.encode_conversation(PROBLEM, [said("assistant", "b", reasoning_content="a")])
    assert caplog.text.count("no place for 'tools'") == 1 and "no place for reasoning" in caplog.text


def test_gpt_oss_is_told_the_day_on_which_the_run_began(tmp_path):
    save_model(tmp_path, "gptoss")
    first, later = (Renderer(tmp_path, DataConfig(train="unused"), datetime(2020, 1, day)) for day in (2, 3))
    assert "Current date: 2020-01-02" in first.decode_prompt(first.encode_prompt(PROBLEM))
    assert first.template == later.template  # which a run hashes
    assert trained(first, CHAT)[0] == "<|channel|>final<|message|>Hello<|return|>"
