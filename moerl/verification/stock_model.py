"""Scoring with stock transformers, one sequence at a time and in host memory, where it takes nothing from a card."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from moerl.data.batch import Sequence
from moerl.fingerprints import Fingerprints, fingerprints
from moerl.models.spec import ModelSpec


@dataclass(frozen=True)
class StockScores:
    sequences: list[Sequence]
    """With transformers' own routes."""
    logprobs: Tensor
    """[M]"""
    layer_outputs: Tensor
    """[M, layers, hidden]"""
    weights: Fingerprints


@torch.no_grad()
def score_with_transformers(
    spec: ModelSpec, dtype: torch.dtype, drawn: dict[str, Tensor] | None, sequences: list[Sequence], temperature: float
) -> StockScores:
    """transformers reads the model's files itself, unless its weights were `drawn` at random."""
    disable_progress_bar()
    if drawn is None:
        model = AutoModelForCausalLM.from_pretrained(spec.folder, dtype=dtype, trust_remote_code=False)
    else:
        model = AutoModelForCausalLM.from_config(spec.config, dtype=dtype).eval()
        for name, tensor in spec.tensors_in(model).items():
            tensor.copy_(drawn[name])
    routes: list[Tensor] = []
    outputs: list[Tensor] = []

    def record_routes(router: Any, inputs: Any, results: tuple[Tensor, ...]) -> None:
        routes.extend(result for result in results if not result.is_floating_point())

    for name in spec.router_names():
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(record_routes)
    for layer in model.model.layers:
        layer.register_forward_hook(lambda layer, inputs, output: outputs.append(output[0]))

    routed, logprobs, layer_outputs = [], [], []
    for sequence in sequences:
        routes.clear()
        outputs.clear()
        targets = torch.tensor(sequence.response_ids)
        inputs = torch.tensor([sequence.prompt_ids + sequence.response_ids[:-1]])
        logits = model(inputs, use_cache=False, logits_to_keep=len(targets), output_router_logits=False).logits[0]
        routed.append(replace(sequence, routes=torch.stack(routes, dim=1).short().numpy() if routes else None))
        logprobs.append((logits.float() / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0])
        layer_outputs.append(torch.stack([output[-len(targets) :] for output in outputs], dim=1))
    # transformers keeps some routers in float32 whatever the model's dtype.
    tensors, routers = spec.tensors_in(model).items(), spec.router_names()
    held = fingerprints((name, tensor.to(dtype) if name in routers else tensor) for name, tensor in tensors)
    return StockScores(routed, torch.cat(logprobs), torch.cat(layer_outputs), held)
