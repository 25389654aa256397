"""The description of a model's architecture that a run stores the hash of, and must find again when it resumes."""

import json
from dataclasses import fields, is_dataclass
from typing import Any

from moerl.models.blocks import Attention, Block, LatentAttention
from moerl.models.spec import ModelSpec

_FLAT_FAMILIES = ("qwen3_moe", "granitemoe", "olmoe", "mixtral", "glm4_moe", "deepseek_v3", "qwen3")
"""The families that format version 1 describes by one flat record, as a repeated layer after some dense ones."""


def describe_architecture(spec: ModelSpec) -> str:
    """The architecture as JSON. It leaves out default values, so that a new field changes no earlier description."""
    described = _without_defaults(spec.arch)
    if spec.config.model_type in _FLAT_FAMILIES:
        described = {key: value for key, value in described.items() if key not in ("stack", "padding_token")}
        described |= {key: value for key, value in _flat_record(spec).items() if value}
    return json.dumps(described, sort_keys=True)


def _without_defaults(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_without_defaults, value))
    if not is_dataclass(value):
        return value
    pairs = ((field, getattr(value, field.name)) for field in fields(value))
    described = {field.name: _without_defaults(inner) for field, inner in pairs if inner != field.default}
    return described | {"kind": type(value).__name__} if isinstance(value, Block) else described


def _flat_record(spec: ModelSpec) -> dict[str, Any]:
    arch, (attention,) = spec.arch, spec.arch.attentions
    record: dict[str, Any] = {key: getattr(attention, key) for key in ("heads", "head_dim", "rope_dim")}
    record |= {"layers": arch.layers, "dense_layers": arch.layers - arch.moe_layers, "attention_scale": attention.scale}
    if isinstance(attention, Attention):
        record |= {key: getattr(attention, key) for key in ("kv_heads", "qk_norm", "qkv_bias")}
    if isinstance(attention, LatentAttention):
        latent = {key: getattr(attention, key) for key in ("query_rank", "key_value_rank", "value_dim")}
        record |= {"kv_heads": attention.heads, "latent": latent}
    if not arch.moe or arch.moe.gating.sigmoid:  # these families' records have it even without a dense layer
        record["dense_hidden"] = spec.config.intermediate_size
    if moe := arch.moe:
        record |= {"experts": moe.experts, "top_k": moe.top_k, "expert_hidden": moe.width}
        record |= {"gating": _without_defaults(moe.gating), "shared_hidden": moe.shared and moe.shared.width}
    return record
