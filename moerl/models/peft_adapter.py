"""Writing LoRA's matrices as an adapter folder, which PEFT and vLLM load.

A fused matrix's adapter becomes one for each of transformers' modules, with a copy of its A and their rows of its B.
Routed experts take one of two forms. Where a family's checkpoints have a module for each expert, the adapter has too:
vLLM reads that as it is, and PEFT fuses it on loading. Otherwise all experts lie in one pair, as PEFT saves it for
`target_parameters`.
"""

import json
import math
import shlex
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor

from moerl.config.schema import Recipe
from moerl.models.adapters import DOWN, UP, per_expert_layout
from moerl.models.card import Origin, fenced, write_card
from moerl.models.families import deepseek_v3
from moerl.models.hf_folder import ADAPTER_CONFIG, ADAPTER_STEM, copy_base_description, declared_stop_ids, save_tensors
from moerl.models.spec import ModelSpec
from moerl.models.tensor_layouts import PerExpert, Rearranged
from moerl.models.weight_map import Weight
from moerl.runs import files

_WRAPPED_ROOT = "model.language_model."
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's --max-lora-rank takes."""
_PEFT_REFUSES = (
    "PEFT refuses every adapter of Nemotron's out_proj, so this one is for vLLM alone. To train one that PEFT loads, "
    "set lora.targets=[q_proj,k_proj,v_proj,o_proj,in_proj,up_proj,down_proj]."
)


@dataclass
class _Adapter:
    """An adapter in PEFT's terms, with transformers' names for a text model."""

    pairs: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each module's A and B."""
    modules: list[str] = field(default_factory=list)
    """PEFT's `target_modules`."""
    parameters: list[str] = field(default_factory=list)
    """PEFT's `target_parameters`."""

    def add_linear(self, entry: Weight, down: Tensor, up: Tensor) -> None:
        """Add a plain or fused matrix. A projection that `lora.targets` left out of it has a B of zeros."""
        parts = entry.in_memory.split(up)
        for tensor in [tensor for tensor, rows in parts.items() if rows.any()] or parts:
            self.modules.append(tensor.removesuffix(".weight"))
            self.pairs[self.modules[-1]] = down, parts[tensor]

    def add_each_expert(self, layout: PerExpert, down: Tensor, up: Tensor) -> None:
        for index, (tensor, rows) in enumerate(layout.split(up).items()):
            self.pairs[tensor.removesuffix(".weight")] = down[index // len(layout.templates)], rows

    def add_all_experts(self, entry: Weight, down: Tensor, up: Tensor, is_first: bool) -> None:
        """PEFT wraps the experts' module once for each matrix, so the first one's wrapper is the second's base."""
        if isinstance(entry.in_memory, Rearranged):  # gpt-oss's gate and up rows alternate
            up = entry.in_memory.split(up)[entry.in_memory.name].mT
        module = _experts_module(entry) + (".base_layer" if is_first else "")
        self.pairs[module] = rearrange(down, "e r i -> (e r) i"), rearrange(up, "e o r -> o (r e)")


def write_adapter(
    folder: Path, spec: ModelSpec, matrices: Mapping[str, Tensor], scale: float, origin: Origin, base: Path
) -> None:
    """Write the whole `matrices`, named as in a checkpoint, with a config, a card and the tokenizer."""
    adapter, (rank,) = _translate(spec, matrices), {matrices[name].shape[-1] for name in matrices if name.endswith(UP)}
    is_wrapped = "text_config" in files.read_json(spec.folder / "config.json")

    def in_base(name: str) -> str:
        return _WRAPPED_ROOT + name.removeprefix("model.") if is_wrapped else name

    tensors = {
        f"base_model.model.{in_base(module)}.lora_{letter}.weight": matrix.clone(memory_format=torch.contiguous_format)
        for module, pair in adapter.pairs.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    save_tensors(tensors, folder / f"{ADAPTER_STEM}.safetensors")
    name, alpha = origin.hub_name or str(base.resolve()), round(scale * rank, 9)
    revision = origin.manifest["model_revision"] if origin.hub_name else None
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        # Whole names make PEFT refuse a wrapper's text model alone, on which it would leave the matrices unloaded.
        "target_modules": list(map(in_base, adapter.modules)),
        "target_parameters": list(map(in_base, adapter.parameters)) or None,
    }
    files.write_json(folder / ADAPTER_CONFIG, config)
    copy_base_description(spec, folder)
    stops = sorted(set(declared_stop_ids(folder)) - set(declared_stop_ids(base)))
    (folder / "config.json").unlink()  # with one, transformers would take the folder for a whole model
    usage = [
        _PEFT_REFUSES if _peft_refuses(spec, matrices) else _in_peft(name, revision, is_wrapped),
        _in_vllm(name, revision, rank, spec, adapter, is_wrapped),
    ]
    if stops:
        usage.append(
            f"Training also ended a reply at the tokens {stops}, which the base model does not declare. Add them to "
            "`eos_token_id` in transformers, or send them as `stop_token_ids` to vLLM."
        )
    write_card(folder, origin, "\n\n".join(usage))


def adapter_cautions(spec: ModelSpec, recipe: Recipe) -> Iterator[str]:
    """Yield what a LoRA run should hear about its adapter before it trains."""
    if not recipe.lora.rank:
        return
    if obstacle := recipe.adapter_obstacle:
        yield f"This run will write merged weights but no adapter, because {obstacle}."
    elif _peft_refuses(spec, {entry.name for entry in spec.trained(recipe)}):
        yield _PEFT_REFUSES


def adapter_elements(spec: ModelSpec, recipe: Recipe) -> int:
    """The most values in a run's adapter, in which a fused matrix's projections each have a copy of its A."""
    sizes, total = {entry.name: math.prod(entry.shape) for entry in spec.trained(recipe)}, 0
    for entry in spec.weights:
        layout = _served_layout(spec, entry)
        copies = len(layout.templates if layout else entry.in_memory.shapes)
        forms = 2 if layout and _is_ungated(entry) else 1
        total += forms * (copies * sizes.get(entry.name + DOWN, 0) + sizes.get(entry.name + UP, 0))
    return total


def _translate(spec: ModelSpec, matrices: Mapping[str, Tensor]) -> _Adapter:
    adapter, by_block = _Adapter(), defaultdict[int | None, list[Weight]](list)
    for entry in spec.weights:
        if entry.by_expert and entry.is_projection:
            by_block[entry.block].append(entry)
        elif entry.name + UP in matrices:
            adapter.add_linear(entry, matrices[entry.name + DOWN], matrices[entry.name + UP])
    for first, second in by_block.values():
        for entry, down, up in _both_or_neither((first, second), matrices):
            layout = _served_layout(spec, entry)
            if layout:
                adapter.add_each_expert(layout, down, up)
            if not layout or _is_ungated(entry):  # PEFT cannot fuse an ungated up_proj, so that is there in both forms
                adapter.add_all_experts(entry, down, up, is_first=entry is first)
            if layout and not _is_ungated(first):  # by these names PEFT knows to give gate and up twice the rank
                adapter.modules += [f"{_experts_module(entry)}.{each.split('.')[-2]}" for each in layout.templates]
            else:
                adapter.parameters += entry.in_memory.shapes
    return adapter


def _both_or_neither(
    experts: tuple[Weight, Weight], matrices: Mapping[str, Tensor]
) -> Iterator[tuple[Weight, Tensor, Tensor]]:
    """The A and B of a block's two matrices of experts. vLLM needs both, so one that has no adapter gets zeros."""
    if held := [matrices[entry.name + UP] for entry in experts if entry.name + UP in matrices]:
        for entry in experts:
            if entry.name + UP in matrices:
                yield entry, matrices[entry.name + DOWN], matrices[entry.name + UP]
            else:
                (count, rows, columns), rank = entry.shape, held[0].shape[-1]
                yield entry, held[0].new_zeros(count, rank, columns), held[0].new_zeros(count, rows, rank)


def _served_layout(spec: ModelSpec, entry: Weight) -> PerExpert | None:
    """The names of each expert's own adapters, unless they lie in one pair, as vLLM also expects of Qwen3.5."""
    return None if spec.config.model_type.startswith("qwen3_5") else per_expert_layout(entry)


def _peft_refuses(spec: ModelSpec, matrices: Container[str]) -> bool:
    """Whether these adapters' matrices include one that PEFT holds to be incompatible with Mamba."""
    adapted = (tensor for entry in spec.weights if entry.name + UP in matrices for tensor in entry.in_memory.shapes)
    return spec.config.model_type == "nemotron_h" and any(tensor.endswith(".out_proj.weight") for tensor in adapted)


def _is_ungated(entry: Weight) -> bool:
    return next(iter(entry.in_memory.shapes)).endswith(".up_proj")


def _experts_module(entry: Weight) -> str:
    return next(iter(entry.in_memory.shapes)).rpartition(".")[0]


def _in_peft(base: str, revision: str | None, is_wrapped: bool) -> str:
    pinned = f", revision={revision!r}" if revision else ""
    loader = "AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM"
    lines = [
        "from peft import PeftModel",
        f"from transformers import {loader}\n",
        f"base = {loader}.from_pretrained({base!r}{pinned})",
        "model = PeftModel.from_pretrained(base, 'THIS_FOLDER')",
    ]
    return fenced("\n".join(lines), "python")


def _in_vllm(base: str, revision: str | None, rank: int, spec: ModelSpec, adapter: _Adapter, is_wrapped: bool) -> str:
    most = next((allowed for allowed in _VLLM_RANKS if allowed >= rank), rank)
    pinned = [f"--revision={revision}"] if revision else []
    command = ["vllm", "serve", base, *pinned, "--enable-lora", f"--max-lora-rank={most}"]
    if spec.config.model_type == "deepseek_v3":
        command += ["--hf-overrides", json.dumps(deepseek_v3.ROUTING)]
    in_one_pair = adapter.parameters and not any(_served_layout(spec, entry) for entry in spec.weights)
    if in_one_pair and not is_wrapped and spec.config.model_type != "gpt_oss":  # vLLM expects that only of these
        module = '{"name": "trained", "path": "THIS_FOLDER", "is_3d_lora_weight": true}'
        command += ["--enable-mixed-moe-lora-format", "--lora-modules", module]
    else:
        command += ["--lora-modules", "trained=THIS_FOLDER"]
    return fenced(shlex.join(command), "bash")
