"""The map between the trainer's parameters and Hugging Face's tensors.

A `Weight` describes one parameter, and its `tensor_layouts` convert it to and from Hugging Face tensors. Import,
export, conversion and weight sync all read this one map.
"""

import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

import torch
from torch import Tensor

from moerl.errors import InputError
from moerl.models.tensor_layouts import SameTensor, Shape, TensorLayout

Split = Literal["experts", "rows", "columns"] | None


class Role(Enum):
    """What a weight is for. LoRA, quantisation, weight decay, FLOPs and initial values go by this, never by shape."""

    VOCABULARY = auto()
    """The embedding or the output head."""
    ATTENTION = auto()
    """A projection of a block that mixes tokens: attention or a recurrent block."""
    MLP = auto()
    """A matrix of a dense MLP or a shared expert, or a projection around the experts."""
    EXPERTS = auto()
    """One matrix of every routed expert."""
    GATE = auto()
    """A narrow matrix that gives gates or decay rates. It is neither adapted nor quantised."""
    ROUTER = auto()
    ROUTER_BIAS = auto()
    """A bias on a router's logits."""
    SELECTION_BIAS = auto()
    """A router's bias that only takes part in choosing experts. No gradient reaches it."""
    CONVOLUTION = auto()
    SCALE = auto()
    """Factors that start at 1: a norm's weight, or Mamba's skip connection."""
    BIAS = auto()
    """Terms that start at 0: a bias, attention sinks, or the weight of a norm that multiplies by 1 + weight."""
    DECAY = auto()
    """The logarithms of a recurrent block's decay rates."""
    ADAPTER = auto()


LORA_TARGETS = {Role.ATTENTION: "attention", Role.MLP: "mlp", Role.EXPERTS: "experts"}
"""The roles of the blocks' large matrices, with their names in `lora.targets`."""


@dataclass(frozen=True)
class Weight:
    """The description of one trainer parameter: its name, shape, Hugging Face layouts and sharding, but no values."""

    name: str
    """Its name in the Megatron model, with layers counted over all PP stages."""
    role: Role
    shape: Shape
    """Its whole shape, before ranks divide it."""
    in_memory: TensorLayout
    """Its layout in transformers' modules."""
    for_vllm: TensorLayout
    """The layout that vLLM's loader takes."""
    stored: TensorLayout
    """Its layout in the model's own files, and so in an export."""
    alternatives: tuple[TensorLayout, ...]
    """The layouts other than `in_memory` that a model's files may use."""
    split: Split
    """How ranks divide it: EP by `experts`, which are its first axis, and TP by `rows` or `columns`."""
    layer: int | None
    """Its layer as Hugging Face counts them, or None for the embedding, the final norm and the head."""
    block: int | None = None
    """Its block's place in `Architecture.blocks`, or None where `layer` is."""
    stored_in_float32: bool = False
    """Whether the model's files keep it in float32, although they keep most of the model in fewer bits."""

    @property
    def by_expert(self) -> bool:
        """Whether the first axis runs over the experts."""
        return self.split == "experts"

    @property
    def is_router(self) -> bool:
        """Whether it is a router's matrix or bias, which are frozen together."""
        return self.role in (Role.ROUTER, Role.ROUTER_BIAS)

    @property
    def is_selection_bias(self) -> bool:
        return self.role is Role.SELECTION_BIAS

    @property
    def is_projection(self) -> bool:
        """Whether it is one of a block's large matrices, which LoRA adapts and a sampler may quantise."""
        return self.role in LORA_TARGETS

    @property
    def is_matrix(self) -> bool:
        """Whether activations are multiplied by it. These start random, and weight decay applies to them alone."""
        return self.role not in (Role.ROUTER_BIAS, Role.SELECTION_BIAS, Role.SCALE, Role.BIAS, Role.DECAY)

    def dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """The dtype of the values that the trainer and the sampler compute with. It is the model's, or float32.

        bfloat16 could not tell selection biases apart. Decay rates are as precise as the files have them, as in vLLM.
        """
        is_precise = self.is_selection_bias or (self.role is Role.DECAY and self.stored_in_float32)
        return torch.float32 if is_precise else model_dtype

    def export_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """Its dtype in an export or a checkpoint, which round nothing that the model's files keep in float32."""
        return torch.float32 if self.stored_in_float32 else self.dtype(model_dtype)

    def is_rounded_in(self, model_dtype: torch.dtype) -> bool:
        """Whether it is computed with in less precision than it is exported in."""
        return self.dtype(model_dtype) != self.export_dtype(model_dtype)


def weight(
    name: str,
    role: Role,
    shape: Shape,
    in_memory: TensorLayout | str,
    *alternatives: TensorLayout,
    for_vllm: int = 0,
    split: Split = None,
    layer: int | None = None,
) -> Weight:
    """Make a `Weight`. A string stands for a `SameTensor`, and `for_vllm` indexes the layouts as they are given."""
    layout = SameTensor(in_memory, shape) if isinstance(in_memory, str) else in_memory
    served = (layout, *alternatives)[for_vllm]  # also how a model without files is exported
    return Weight(name, role, shape, layout, served, served, alternatives, split, layer)


def match_stored(weights: list[Weight], found: Mapping[str, Shape], origin: str) -> list[Weight]:
    """Set each weight's `stored` to the layout in `found`. A missing, misshapen or unused tensor is an error."""
    matched, unused = [], dict(found)
    for entry in weights:
        options = entry.in_memory, *entry.alternatives
        layout = max(options, key=lambda option: sum(name in found for name in option.shapes))
        for name, shape in layout.shapes.items():
            if name not in unused:
                raise InputError(f"{origin}: the tensor {name} is missing.")
            if (actual := unused.pop(name)) != shape:
                raise InputError(f"{origin}: {name} has shape {actual}, but config.json implies {shape}.")
        matched.append(replace(entry, stored=layout))
    if unused:
        raise InputError(f"{origin}: {len(unused)} tensors belong to no part of this model, such as {min(unused)}.")
    return matched


def select(weights: list[Weight], patterns: Iterable[str]) -> set[str]:
    """The Megatron names of the weights whose transformers names match the `model.freeze` patterns."""
    names = [name for entry in weights for name in entry.in_memory.shapes]
    matches: set[str] = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(names, pattern)):
            examples = ", ".join(name for name in names if ".layers." not in name or ".layers.0." in name)
            raise InputError(f"model.freeze: '{pattern}' matches no parameter. Names look like: {examples}.")
        matches.update(found)
    chosen = [entry for entry in weights if matches & entry.in_memory.shapes.keys()]
    for entry in chosen:
        if not matches.issuperset(entry.in_memory.shapes):
            raise InputError(f"model.freeze: {', '.join(entry.in_memory.shapes)} are one matrix. Freeze all or none.")
    return {entry.name for entry in chosen}


def in_chunks(groups: Iterable[dict[str, Tensor]], max_bytes: float) -> Iterator[dict[str, Tensor]]:
    """Merge tensors into chunks of at most `max_bytes`. A larger tensor travels alone.

    A chunk is emptied when the next one is asked for, or the caller's loop variable would keep it in memory.
    """
    chunk: dict[str, Tensor] = {}
    size = 0
    for group in groups:
        for name, tensor in group.items():
            if chunk and size + tensor.nbytes > max_bytes:
                yield chunk
                chunk.clear()
                size = 0
            chunk[name] = tensor
            size += tensor.nbytes
    if chunk:
        yield chunk
