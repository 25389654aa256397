import json
import shutil

import pytest
import torch

from moerl.errors import InputError
from moerl.models.sources import locate, open_model
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import in_chunks
from tests.support.models import VARIANTS, edit_config, edit_tensors
from tests.support.training import make_recipe

EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jamba"}, "model_type 'jamba' is not supported"),
        ({"model_type": "mixtral", "sliding_window": 64}, "sliding_window=64"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv=8.0"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ({"is_causal": False}, "is_causal=False"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type='dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"moe_intermediate_size": 30}, "multiples of 8"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": 140}, r"embed_tokens.weight has shape \(131, 64\)"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=message):
        open_model(folder, make_recipe())


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("qwen35-text", "attn_output_gate", False),
        ("qwen35-text", "output_gate_type", "sigmoid"),
        ("qwen35-text", "linear_allow_neg_eigval", True),
        ("qwen35-text", "layer_scale", True),
        ("qwen35-text", "norm_topk_prob", False),
        ("qwen35-text", "layer_types", ["linear_attention", "sliding_attention"]),
        ("qwen35-text", "linear_num_value_heads", 6),
        ("qwen-next", "qkv_bias", True),
        ("qwen-next", "mlp_only_layers", [0]),
        ("qwen-next", "shared_expert_intermediate_size", 0),
        ("gpt-oss", "swiglu_limit", 5.0),
        ("gpt-oss", "layer_types", ["full_attention", "sliding_attention"]),
        ("gpt-oss", "rope_parameters", VARIANTS["gpt-oss"][1]["rope_parameters"] | {"attention_factor": 2.0}),
        ("gpt-oss", "tie_word_embeddings", True),
        ("glm-flash", "index_topk", 64),
        ("glm-flash", "mlp_layer_types", ["sparse", "dense", "sparse"]),
        ("nemotron", "mlp_hidden_act", "silu"),
        ("nemotron", "time_step_limit", [0.01, 1.0]),
        ("nemotron", "sliding_window", 8),
        ("nemotron", "n_shared_experts", 2),
        ("nemotron", "tie_word_embeddings", True),
        ("granite-hybrid", "mamba_proj_bias", True),
        ("granite-hybrid", "time_step_limit", None),
        ("granite-hybrid", "shared_intermediate_size", 0),
        ("llama", "mlp_bias", True),
        ("llama", "logit_scale", 0.5),
        ("llama", "qkv_bias", False),
        ("qwen2", "use_sliding_window", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_a_family_does_not_implement_is_refused(tmp_path, variant, key, value):
    config_class, arguments, _ = VARIANTS[variant]
    (tmp_path / "config.json").write_text(json.dumps(arguments | {"model_type": config_class.model_type}))
    ModelSpec.read(tmp_path)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(InputError, match=rf"json: {key.replace('rope_parameters', 'attention_factor')}(=| must)"):
        ModelSpec.read(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(EXPERT), f"{EXPERT} is missing"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda tensors: tensors.update({"model.mtp.weight": torch.ones(1)}), "such as model.mtp.weight"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT].T.contiguous()}), f"{EXPERT} has shape"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT].to(torch.int8)}), f"{EXPERT} is I8"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_fatal(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(InputError, match=message):
        open_model(folder, make_recipe())


def test_a_head_that_differs_from_the_embedding_it_is_tied_to_is_fatal(folder):
    edit_config(folder, tie_word_embeddings=True)
    spec, source = open_model(folder, make_recipe())
    with pytest.raises(InputError, match=r"lm_head\.weight differs"):
        source(spec.weights[0], slice(None))


def test_cut_off_or_absent_weights_are_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors is missing or damaged"):
        open_model(folder, make_recipe())
    path.unlink()
    with pytest.raises(InputError, match=r"model\.init=random"):
        open_model(folder, make_recipe())


def test_a_models_file_is_not_taken_for_a_hub_name(tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model().parent)
    with pytest.raises(InputError, match="Name the model's folder"):
        locate(f"{tiny_model().name}/config.json", with_weights=False)


def test_a_mistyped_folder_is_not_sent_to_the_hub(tmp_path):
    with pytest.raises(InputError, match="neither a folder nor a hub name"):
        locate(str(tmp_path / "absent"), with_weights=True)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [(["*.expert.*"], "matches no parameter"), (["*.q_proj.*"], "one matrix"), (["*"], "nothing to train")],
)
def test_a_freeze_pattern_that_cannot_be_honoured_is_refused(tiny_model, patterns, message):
    with pytest.raises(InputError, match=message):
        ModelSpec.read(tiny_model()).trained(make_recipe(model={"freeze": patterns}))


def test_chunks_keep_to_their_bound_and_an_oversized_tensor_goes_alone():
    sizes = {"a": 4, "b": 5, "c": 2, "d": 30, "e": 10}
    groups = [{name: torch.zeros(size, dtype=torch.uint8)} for name, size in sizes.items()]
    assert [list(chunk) for chunk in in_chunks(groups, 10)] == [["a", "b"], ["c"], ["d"], ["e"]]
