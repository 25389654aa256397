"""A model as its folder's config describes it."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import takewhile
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
from moerl.models.architecture import Architecture, head_size
from moerl.models.decoder import decoder_weights
from moerl.models.families import deepseek_v3, glm4_moe, granite_moe, mixtral, olmoe, qwen3, qwen3_moe
from moerl.models.weight_map import Shape, Weight, match_stored, select

_FAMILIES = {
    "qwen3_moe": qwen3_moe,
    "granitemoe": granite_moe,
    "olmoe": olmoe,
    "mixtral": mixtral,
    "glm4_moe": glm4_moe,
    "deepseek_v3": deepseek_v3,
    "qwen3": qwen3,
}
PREDICTION_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")
"""A config's two names for its number of multi-token-prediction layers."""


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    config: Any
    """transformers' config object."""
    arch: Architecture
    weights: list[Weight]
    has_prediction_layers: bool = False
    """Whether `folder` stores multi-token-prediction layers, which are not trained but belong in an export."""
    stop_ids: tuple[int, ...] = ()
    """The tokens that it is trained to stop at, which an export must declare."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        try:
            model_type = json.loads(path.read_text()).get("model_type")
        except (OSError, ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is missing or not a JSON object ({error}).") from None
        if not isinstance(model_type, str) or model_type not in _FAMILIES:
            raise InputError(f"{path}: model_type '{model_type}' is not supported; use one of {', '.join(_FAMILIES)}.")
        family = _FAMILIES[model_type]
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            arch = family.architecture(config)
        except Exception as error:  # transformers' validators raise many kinds
            raise InputError(f"{path}: {error}") from None
        return cls(folder, config, arch, decoder_weights(arch, family.NAMES))

    @property
    def parameters(self) -> int:
        """As transformers counts them: without padding, a tied head or selection biases."""
        counted = (entry for entry in self.weights if not entry.is_selection_bias)
        return sum(math.prod(shape) for entry in counted for shape in entry.in_memory.shapes.values())

    def stored_as(self, shapes: dict[str, Shape]) -> Self:
        """The same model, exporting under the tensor names that it was stored with."""
        own = {name: shape for name, shape in shapes.items() if not self._is_extra(name)}
        weights = match_stored(self.weights, own, str(self.folder))
        return replace(self, weights=weights, has_prediction_layers=bool(self.prediction_layers(shapes)))

    @property
    def claimed_prediction_layers(self) -> int:
        return getattr(self.config, PREDICTION_KEYS[0], 0) or 0

    def prediction_layers(self, names: Collection[str]) -> list[list[str]]:
        """Of those tensors, each multi-token-prediction layer's, up to the first layer that has none."""
        layers = ([name for name in names if name.startswith(prefix)] for prefix in self._prediction_prefixes())
        return list(takewhile(bool, layers))

    def stored_shapes(self) -> dict[str, Shape]:
        return {name: shape for entry in self.weights for name, shape in entry.stored.shapes.items()}

    def tensors_in(self, model: torch.nn.Module) -> dict[str, Tensor]:
        """A transformers model's own tensors for all of `weights`. Some are buffers there."""
        held = model.state_dict()
        return {name: held[name] for entry in self.weights for name in entry.in_memory.shapes}

    def router_names(self) -> list[str]:
        """Each MoE layer's router matrix, by transformers' name."""
        return [name for entry in self.weights if entry.is_router for name in entry.in_memory.shapes]

    def quantised_names(self) -> set[str]:
        """What `rollout.quantization` rounds, by transformers' names: the layers' matrices, but not the routers."""
        matrices = [entry for entry in self.weights if entry.layer is not None and len(entry.shape) > 1]
        return {name for entry in matrices if not entry.is_router for name in entry.in_memory.shapes}

    def trained(self, recipe: Recipe) -> list[Weight]:
        """What the optimizer steps: the weights that are not frozen, or under LoRA their adapters."""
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
        """The weights whose values move, once any adapter is merged."""
        trained = {entry.name.removesuffix(DOWN) for entry in self.trained(recipe)}
        moves_biases = recipe.router.bias_update > 0
        return [entry for entry in self.weights if entry.name in trained or (moves_biases and entry.is_selection_bias)]

    def require_usable_by(self, recipe: Recipe) -> None:
        self.trained(recipe)
        router, kind = recipe.router, self.config.model_type
        if router.bias_update and not self.arch.gating.sigmoid:
            raise InputError(f"router.bias_update needs a selection bias, and {kind} has none. Set it to 0.")
        for key, field in RouterConfig.model_fields.items() if not self.arch.experts else ():
            if getattr(router, key) != field.default and key != "probe_every" and getattr(router, key) != "none":
                default = json.dumps(field.default)
                raise InputError(f"router.{key} does nothing: {kind} has no routers. Leave it at {default}.")

    def rope(self) -> tuple[Tensor, float]:
        """[rope_dim / 2] angular frequencies, and the factor on their sines and cosines."""
        parameters = self.config.rope_parameters
        if parameters["rope_type"] == "default":
            exponents = torch.arange(0, self.arch.rope_dim, 2, dtype=torch.float32) / self.arch.rope_dim
            return 1.0 / parameters["rope_theta"] ** exponents, 1.0
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](self.config)

    def _is_extra(self, name: str) -> bool:
        """Stored tensors that no sampled token depends on: multi-token-prediction layers, and rope's frequencies."""
        return name.endswith("rotary_emb.inv_freq") or name.startswith(self._prediction_prefixes())

    def _prediction_prefixes(self) -> tuple[str, ...]:
        return tuple(f"model.layers.{self.arch.layers + index}." for index in range(self.claimed_prediction_layers))


# FOLD: A teacher for distillation. vLLM loads it, so it may be of any family, but it must read text as the
# student does.
@dataclass(frozen=True)
class TeacherSize:
    parameters: int
    cached_values: int
    """Keys and values for one token."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = _config(folder)
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
        kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        return cls(parameters, 2 * config.num_hidden_layers * kv_heads * head_size(config))


@dataclass(frozen=True)
class TeacherSpec:
    folder: Path
    size: TeacherSize

    @classmethod
    def read(cls, folder: Path, student: ModelSpec, top_k: int, max_length: int) -> Self:
        config = _config(folder)
        theirs, ours = (_conventions(load_tokenizer(own)) for own in (folder, student.folder))
        if differing := [name for name in ours if ours[name] != theirs[name]]:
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


def _config(folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except (OSError, ValueError) as error:
        raise InputError(f"distill.teacher: {folder} has no config that transformers can read ({error}).") from None


def _conventions(tokenizer: Any) -> dict[str, Any]:
    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    splitting = [stored["normalizer"], stored["pre_tokenizer"], stored["model"].get("merges")]
    return {
        "tokenizer": [tokenizer.get_vocab(), splitting, tokenizer.encode("a")],
        "chat template": tokenizer.chat_template,
    }
