"""Estimates, from a model's config alone, of the disk space that its files and a run on it take."""

import math
from collections.abc import Iterable

import torch
from transformers import AutoConfig, AutoModel

from moerl.config.schema import Recipe
from moerl.models.blocks import Attention, LatentAttention, Mlp, Moe
from moerl.models.peft_adapter import adapter_elements
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.objectives.loss import stores_reference
from moerl.runs.directory import CHECKPOINT_BUCKET_BYTES
from moerl.runtime.job import Placement

_PLAIN = 2  # the bytes of a published value that is not quantised


def run_bytes(spec: ModelSpec, recipe: Recipe, placement: Placement) -> float:
    """The disk space for the base model, the exports, any reference model, and the checkpoints.

    Beside the checkpoints that are kept, one is being written, and one may have been promoted.
    """
    has_files = not recipe.model.starts_random
    carried = _PLAIN * _carried_parameters(spec) if has_files else 0
    base = _published_bytes(spec) + carried if has_files else 0
    export = spec.parameters * getattr(torch, placement.dtype).itemsize + carried
    checkpoint = _checkpoint_bytes(spec, recipe, placement) + (0 if recipe.lora.rank else carried)
    checkpoints = recipe.checkpoint.keep + (2 if recipe.promotion.validation else 1)
    exports = (recipe.export.merged + stores_reference(recipe)) * export
    if not recipe.adapter_obstacle:
        exports += adapter_elements(spec, recipe) * getattr(torch, placement.dtype).itemsize
    return base + exports + checkpoints * checkpoint


def _checkpoint_bytes(spec: ModelSpec, recipe: Recipe, placement: Placement) -> int:
    """The bytes of the trainer's state in a checkpoint: Adam's, and the adapters or else all weights."""
    trained = _elements(spec.trained(recipe))
    return 12 * trained + getattr(torch, placement.dtype).itemsize * (trained if recipe.lora.rank else spec.parameters)


def checkpoint_buffer_bytes(spec: ModelSpec) -> int:
    """The most host memory that one rank takes to save or load a checkpoint, beside the state itself."""
    return 2 * min(CHECKPOINT_BUCKET_BYTES, 4 * max(_elements([entry]) for entry in spec.weights))


def _published_bytes(spec: ModelSpec) -> float:
    """The bytes of the text model in its own files."""
    if (quantisation := spec.quantisation) is None:
        return _PLAIN * spec.parameters
    quantised = _elements(entry for entry in spec.weights if entry.role in quantisation.roles)
    return quantisation.value_bytes * quantised + _PLAIN * (spec.parameters - quantised)


def _carried_parameters(spec: ModelSpec) -> int:
    """The parameters of the multi-token-prediction layers and the vision tower that the config claims."""
    return len(spec.carried.claimed_layers) * _prediction_layer_parameters(spec) + _vision_parameters(spec)


def _prediction_layer_parameters(spec: ModelSpec) -> int:
    """Such a layer has the model's last attention and feed-forward blocks, after a matrix that joins its two inputs."""
    arch = spec.arch
    lasts = {
        max((number for number, block in enumerate(arch.blocks) if isinstance(block, kinds)), default=-1)
        for kinds in ((Attention, LatentAttention), (Mlp, Moe))
    }
    # DeepSeek-V3's kind, which is in no module of its own, also stores a copy of the embedding and of the head.
    vocabulary = 0 if spec.carried.modules else 2 * arch.vocab * arch.hidden
    return _elements(entry for entry in spec.weights if entry.block in lasts) + 2 * arch.hidden**2 + vocabulary


def _vision_parameters(spec: ModelSpec) -> int:
    if spec.carried.vision is None:
        return 0
    wrapper = AutoConfig.from_pretrained(spec.folder, trust_remote_code=False)
    if not hasattr(wrapper, "vision_config"):  # the text model was saved alone
        return 0
    with torch.device("meta"):
        return AutoModel.from_config(wrapper.vision_config).num_parameters()


def _elements(weights: Iterable[Weight]) -> int:
    return sum(math.prod(entry.shape) for entry in weights)
