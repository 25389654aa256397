"""Descriptions of the trained model and of a distillation teacher, read from their folders without any weights."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from moerl.config.objective import RouterConfig
from moerl.config.schema import Recipe
from moerl.data.rendering import load_tokenizer
from moerl.errors import InputError
from moerl.models.adapters import DOWN, adapters_of
from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Block
from moerl.models.blocks.attention import head_size
from moerl.models.carried import Carried
from moerl.models.decoder import decoder_weights
from moerl.models.families import FAMILIES, REFUSED
from moerl.models.quantised import CONFIG_KEY, Quantisation, declared_quantisation
from moerl.models.tensor_layouts import Shape
from moerl.models.weight_map import Role, Weight, match_stored, select
from moerl.runtime import vendors

vendors.keep_transformers_on_pytorch()  # here, since whatever builds one of its models reads a spec first


@dataclass(frozen=True)
class ModelSpec:
    """The description of a model to train: its config, its architecture and the list of its weights."""

    folder: Path
    config: Any
    """transformers' config object. For a multimodal wrapper, it is the text model's. It never has a quantisation."""
    arch: Architecture
    weights: list[Weight]
    carried: Carried
    """Where its files keep what is not trained but belongs in an export."""
    quantisation: Quantisation | None = None
    """The format of the quantised tensors in `folder`, which are dequantised as they are read."""
    has_carried_tensors: bool = False
    """Whether exports have any tensors to take from `folder`. They have none if the weights start random."""
    stop_ids: tuple[int, ...] = ()
    """The tokens that the model is trained to stop at, which an export must declare."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a folder's config.json, and refuse a model that moerl does not support."""
        path = folder / "config.json"
        try:
            settings = json.loads(path.read_text())
            model_type = settings.get("model_type")
        except (OSError, ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is missing or not a JSON object ({error}).") from None
        for beginning, reason in REFUSED.items():
            if str(model_type).startswith(beginning):
                raise InputError(f"{path}: model_type '{model_type}' is not supported, because {reason}.")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise InputError(f"{path}: model_type '{model_type}' is not supported; use one of {', '.join(FAMILIES)}.")
        family, quantisation = FAMILIES[model_type], declared_quantisation(settings, folder)
        try:
            config = _text_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
            arch = family.architecture(config)
            carried = getattr(family, "carried", Carried.after_last_layer)(config)
        except Exception as error:  # transformers' validators raise many kinds
            raise InputError(f"{path}: {error}") from None
        return cls(folder, config, arch, decoder_weights(arch, family.NAMES), carried, quantisation)

    @property
    def parameters(self) -> int:
        """The number of parameters, as transformers counts them: without padding, a tied head or selection biases."""
        counted = (entry for entry in self.weights if not entry.is_selection_bias)
        return sum(math.prod(shape) for entry in counted for shape in entry.in_memory.shapes.values())

    def stored_as(self, shapes: dict[str, Shape], float32: Collection[str] = ()) -> Self:
        """Check the stored tensors' `shapes`, and return a spec that reads and exports under their names.

        `float32` names those that are stored so. They are marked, unless they are most of the model.
        """
        used = {name: shape for name, shape in shapes.items() if not self._is_unused(name)}
        precise = used.keys() & float32
        if 2 * sum(math.prod(used[name]) for name in precise) > sum(map(math.prod, used.values())):
            precise = set()
        weights = [
            replace(entry, stored_in_float32=not precise.isdisjoint(entry.stored.shapes))
            for entry in match_stored(self.weights, used, str(self.folder))
        ]
        return replace(self, weights=weights, has_carried_tensors=bool(self.carried.among(shapes)))

    def stored_shapes(self) -> dict[str, Shape]:
        """The shape of each of the weights' tensors, by its name in the model's files."""
        return {name: shape for entry in self.weights for name, shape in entry.stored.shapes.items()}

    def tensors_in(self, model: torch.nn.Module) -> dict[str, Tensor]:
        """The tensors of a transformers `model` that `weights` map to, by name. Some are buffers there."""
        state = model.state_dict()
        return {name: state[name] for entry in self.weights for name in entry.in_memory.shapes}

    def router_names(self) -> list[str]:
        """transformers' name for each MoE layer's router matrix."""
        return [name for entry in self.weights if entry.role is Role.ROUTER for name in entry.in_memory.shapes]

    def quantised_names(self) -> set[str]:
        """transformers' names for what `rollout.quantization` rounds: the blocks' large matrices."""
        return {name for entry in self.weights if entry.is_projection for name in entry.in_memory.shapes}

    def trained(self, recipe: Recipe) -> list[Weight]:
        """The weights that the optimizer steps: those that are not frozen, or under LoRA their adapters."""
        frozen = select(self.weights, recipe.model.freeze)
        if recipe.router.freeze_after == 0:
            frozen |= {entry.name for entry in self.weights if entry.is_router}
        trained = [entry for entry in self.weights if entry.name not in frozen and not entry.is_selection_bias]
        if recipe.lora.rank:
            pairs = adapters_of(self.weights, recipe.lora)
            trained = [adapter for entry in trained for adapter in pairs.get(entry.name, ())]
        if not trained:
            raise InputError("model.freeze leaves nothing to train.")
        return trained

    def changing(self, recipe: Recipe) -> list[Weight]:
        """The weights whose values change during training, once any adapter is merged."""
        trained = {entry.name.removesuffix(DOWN) for entry in self.trained(recipe)}
        moves_biases = recipe.router.bias_update > 0
        return [entry for entry in self.weights if entry.name in trained or (moves_biases and entry.is_selection_bias)]

    def require_usable_by(self, recipe: Recipe) -> None:
        """Refuse a recipe whose freeze, LoRA or router settings do not suit this model."""
        self.trained(recipe)
        router, kind = recipe.router, self.config.model_type
        if recipe.model.backend == "te" and (lacking := self.arch.beyond_transformer_engine):
            raise InputError(f"model.backend=te has no {lacking}, which {kind} needs. Set it to torch.")
        if router.bias_update and not any(entry.is_selection_bias for entry in self.weights):
            raise InputError(f"router.bias_update needs a selection bias, and {kind} has none. Set it to 0.")
        if self.arch.experts:
            return
        for key, field in RouterConfig.model_fields.items():
            if key != "probe_every" and getattr(router, key) not in (field.default, "none"):
                default = json.dumps(field.default)
                raise InputError(f"router.{key} does nothing: {kind} has no routers. Leave it at {default}.")

    def rope(self) -> tuple[Tensor, float]:
        """RoPE's [rope_dim / 2] angular frequencies, and the factor on their sines and cosines."""
        if not self.arch.rope_dim:
            return torch.zeros(0), 1.0
        parameters = self.config.rope_parameters
        if parameters["rope_type"] == "default":
            exponents = torch.arange(0, self.arch.rope_dim, 2, dtype=torch.float32) / self.arch.rope_dim
            return 1.0 / parameters["rope_theta"] ** exponents, 1.0
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](self.config)

    def _is_unused(self, name: str) -> bool:
        """Whether no sampled token depends on a stored tensor, as with those that are carried and RoPE's angles."""
        return name.endswith("rotary_emb.inv_freq") or self.carried.covers(name)


@dataclass(frozen=True)
class TeacherSize:
    """The size of a distillation teacher, from which its memory is planned."""

    parameters: int
    """Those of its text model."""
    blocks: tuple[Block, ...]
    """Its blocks, or for a model that moerl could not train, full attention in every layer."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = _teacher_config(folder)
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
        if config.model_type in FAMILIES:
            with suppress(InputError):
                return cls(parameters, FAMILIES[config.model_type].architecture(config).blocks)
        heads = config.num_attention_heads
        attention = Attention(heads, getattr(config, "num_key_value_heads", heads), head_size(config), rope_dim=0)
        return cls(parameters, (attention,) * config.num_hidden_layers)


@dataclass(frozen=True)
class TeacherSpec:
    """A distillation teacher. vLLM loads it, so it may be of any family, but it must read text as the student does."""

    folder: Path
    size: TeacherSize

    @classmethod
    def read(cls, folder: Path, student: ModelSpec, top_k: int, max_length: int) -> Self:
        """Read a teacher's folder, and refuse a teacher that cannot score the student's sequences."""
        config = _teacher_config(folder)
        teachers, students = _text_conventions(folder), _text_conventions(student.folder)
        if differing := [name for name in students if students[name] != teachers[name]]:
            raise InputError(
                f"distill.teacher has another {' and '.join(differing)} than model.path, so the student's tokens "
                "would mean something else to it. Choose a teacher from the same series."
            )
        if config.vocab_size < student.arch.vocab:
            raise InputError(
                f"distill.teacher has {config.vocab_size} token ids, but the student can sample {student.arch.vocab}."
            )
        if top_k > student.arch.vocab:
            raise InputError(f"distill.top_k={top_k} is more than the {student.arch.vocab} tokens that there are.")
        if config.max_position_embeddings <= max_length:
            raise InputError(
                f"distill.teacher has {config.max_position_embeddings} positions, too few for sequences of "
                f"{max_length} tokens. Lower rollout.max_new_tokens."
            )
        return cls(folder, TeacherSize.read(folder))


def _text_config(config: Any) -> Any:
    """The config of the text model, which is all that is trained of a multimodal wrapper."""
    text = config.get_text_config()
    if text.tie_word_embeddings != config.tie_word_embeddings:
        raise InputError("tie_word_embeddings differs between the model and its text_config. Make them agree.")
    vars(text).pop(CONFIG_KEY, None)  # whatever is built from this config is given plain weights
    return text


def _teacher_config(folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except (OSError, ValueError) as error:
        raise InputError(f"distill.teacher: {folder} has no config that transformers can read ({error}).") from None


def _text_conventions(folder: Path) -> dict[str, Any]:
    """Everything that decides how a model reads text, under the names that an error message gives."""
    tokenizer = load_tokenizer(folder)
    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    splitting = [stored["normalizer"], stored["pre_tokenizer"], stored["model"].get("merges")]
    return {
        "tokenizer": [tokenizer.get_vocab(), splitting, tokenizer.encode("a")],
        "chat template": tokenizer.chat_template,
    }
