"""A model as its folder's config describes it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig

from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.models import granite_moe, mixtral, olmoe, qwen3_moe
from moerl.models.architecture import Architecture
from moerl.models.spellings import Shape
from moerl.models.weight_map import Weight, decoder_weights, match_stored, select

_FAMILIES = {"qwen3_moe": qwen3_moe, "granitemoe": granite_moe, "olmoe": olmoe, "mixtral": mixtral}


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    config: Any
    """transformers' config object."""
    arch: Architecture
    weights: list[Weight]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        try:
            model_type = json.loads(path.read_text()).get("model_type")
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is missing or not a JSON object ({error}).") from None
        if model_type not in _FAMILIES:
            raise InputError(f"{path}: model_type '{model_type}' is not supported; use one of {', '.join(_FAMILIES)}.")
        family = _FAMILIES[model_type]
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            arch = family.architecture(config)
        except Exception as error:  # transformers' validators raise many kinds
            raise InputError(f"{path}: {error}") from None
        return cls(folder, config, arch, decoder_weights(arch, family.NAMES))

    def stored_as(self, shapes: dict[str, Shape]) -> Self:
        """The same model, exporting under the tensor names that it was stored with."""
        return replace(self, weights=match_stored(self.weights, shapes, str(self.folder)))

    def stored_shapes(self) -> dict[str, Shape]:
        return {name: shape for entry in self.weights for name, shape in entry.stored.shapes.items()}

    def routers(self) -> list[Weight]:
        return [entry for entry in self.weights if entry.name.endswith(".router.weight")]

    def router_names(self) -> list[str]:
        """Each layer's router matrix, by transformers' name."""
        return [name for entry in self.routers() for name in entry.in_memory.shapes]

    def quantised_names(self) -> set[str]:
        """What `rollout.quantization` rounds, by transformers' names: the layers' matrices, but not the routers."""
        matrices = [entry for entry in self.weights if ".layers." in entry.name and len(entry.shape) > 1]
        return {name for entry in matrices for name in entry.in_memory.shapes} - set(self.router_names())

    def frozen(self, recipe: Recipe) -> set[str]:
        routers = self.router_names() if recipe.router.freeze_after == 0 else []
        frozen = select(self.weights, [*recipe.model.freeze, *routers])
        if len(frozen) == len(self.weights):
            raise InputError("model.freeze leaves nothing to train.")
        return frozen

    def rope(self) -> tuple[Tensor, float]:
        """[head_dim / 2] angular frequencies, and the factor on their sines and cosines."""
        parameters = self.config.rope_parameters
        if parameters["rope_type"] == "default":
            exponents = torch.arange(0, self.arch.head_dim, 2, dtype=torch.float32) / self.arch.head_dim
            return 1.0 / parameters["rope_theta"] ** exponents, 1.0
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](self.config)
