"""Sampling in this process, from a transformers model. It starts at once and needs no vLLM."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.initialization import no_init_weights

from moerl.config.rollout import RolloutConfig
from moerl.errors import RunError
from moerl.fingerprints import Fingerprints, fingerprints
from moerl.models.spec import ModelSpec
from moerl.rollout import fp8
from moerl.rollout.engine import Completion, Engine, Prompt, Sampling


class TransformersEngine(Engine):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, config: RolloutConfig) -> None:
        with device, no_init_weights():
            self._model = AutoModelForCausalLM.from_config(spec.config, dtype=dtype).eval().requires_grad_(False)
        self._model.tie_weights()
        self._tensors = spec.tensors_in(self._model)
        self._device, self._max_concurrent = device, config.max_concurrent
        self._quantised = spec.quantised_names() if config.quantization else set()
        self._cache_class = fp8.RoundingCache if config.kv_cache_dtype == "fp8" else DynamicCache
        self._version: int | None = None
        self._layer_routes: list[Tensor] = []
        for name in spec.router_names():
            self._model.get_submodule(name.removesuffix(".weight")).register_forward_hook(self._record_routes)

    def load_weights(self, chunks: Iterable[dict[str, Tensor]], version: int) -> None:
        self._version = None
        pending = dict(self._tensors)
        for chunk in chunks:
            for name, tensor in chunk.items():
                pending.pop(name).copy_(fp8.round_weight(tensor) if name in self._quantised else tensor)
        if pending:
            raise RunError(f"The weight sync left out {len(pending)} tensors, such as {min(pending)}.")
        self._version = version

    def fingerprints(self) -> dict[str, Fingerprints]:
        return {"the sampler": fingerprints(self._tensors.items())}

    def stream(self, prompts: list[Prompt], sampling: Sampling) -> Iterator[tuple[int, list[Completion]]]:
        rows = [replace(prompt, seed=prompt.seed + index) for prompt in prompts for index in range(sampling.count)]
        completions = (
            completion
            for batch in itertools.batched(rows, self._max_concurrent)
            for completion in self._generate_rows(batch, sampling)
        )
        return enumerate(map(list, itertools.batched(completions, sampling.count)))

    def _record_routes(self, router: torch.nn.Module, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        (experts,) = (output for output in outputs if not output.is_floating_point())
        self._layer_routes.append(experts.short())

    @torch.inference_mode()
    def _generate_rows(self, rows: tuple[Prompt, ...], sampling: Sampling) -> list[Completion]:
        if self._version is None:
            raise RunError("The sampler has no complete set of weights.")
        width = max(len(row.ids) for row in rows)
        padding = [width - len(row.ids) for row in rows]
        inputs = self._tensor([[0] * pad + row.ids for pad, row in zip(padding, rows, strict=True)])
        mask = torch.arange(width, device=self._device) >= self._tensor(padding)[:, None]
        # Each row's draws come from its own seed, so its neighbours in the batch cannot change them.
        draws = self._tensor(
            np.stack([np.random.default_rng(row.seed).random(sampling.max_new_tokens) for row in rows])
        )
        stop_ids = self._tensor(sampling.stop_ids)
        limits = self._tensor([row.max_new_tokens or sampling.max_new_tokens for row in rows])
        running = torch.ones(len(rows), dtype=torch.bool, device=self._device)
        lengths = torch.zeros_like(running, dtype=torch.long)
        cache = self._cache_class(config=self._model.config)
        tokens: list[Tensor] = []
        logprobs, routes = [], []

        while running.any():
            self._layer_routes.clear()
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
            output = self._model(
                inputs, mask, positions, cache, use_cache=True, logits_to_keep=1, output_router_logits=False
            )
            inputs, logprob = _sample(output.logits[:, -1].float(), sampling.temperature, draws[:, len(tokens), None])
            if self._layer_routes:
                routes.append(rearrange(self._layer_routes, "l (b t) k -> b t l k", b=len(rows)))
            tokens.append(inputs)
            logprobs.append(logprob)
            lengths += running
            running &= ~torch.isin(inputs[:, 0], stop_ids) & (lengths < limits)
            mask = torch.nn.functional.pad(mask, (0, 1), value=True)

        all_tokens, all_logprobs = (torch.cat(parts, 1).cpu().numpy() for parts in (tokens, logprobs))
        all_routes = torch.cat(routes, 1).cpu().numpy() if routes else None
        return [
            Completion(
                ids=all_tokens[row, :length].tolist(),
                logprobs=all_logprobs[row, :length],
                routes=None if all_routes is None else all_routes[row, padding[row] : width + length - 1],
                finish="stop" if all_tokens[row, length - 1] in sampling.stop_ids else "length",
                versions=np.full(length, self._version),
            )
            for row, length in enumerate(lengths.tolist())
        ]

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._device)


def _sample(logits: Tensor, temperature: float, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, 1] tokens and their log-probs."""
    logprobs = (logits / (temperature or 1.0)).log_softmax(-1)
    if temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        if cumulative[:, -1].isnan().any():
            raise RunError("The sampler's logits are not finite: the weights are damaged or have diverged.")
        tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return tokens, logprobs.gather(1, tokens)
