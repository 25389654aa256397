"""The in-process sampler, which runs a transformers model."""

import copy
import itertools
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from moerl import heartbeat
from moerl.batch import KeptSets
from moerl.config.resources import RolloutConfig
from moerl.data.rendering import load_tokenizer
from moerl.errors import RunError
from moerl.inference import fp8, small_experts
from moerl.inference.decoding import BatchCache, decoding
from moerl.inference.engine import Completion, Engine, Prompt, Sampling
from moerl.inference.in_process_memory import prompts_per_pass
from moerl.inference.stop_texts import StopWatcher
from moerl.models.spec import ModelSpec
from moerl.runtime.fingerprints import Fingerprints, fingerprints

_WORTH_DROPPING = 0.9
"""Dropping finished rows copies the cache, so it waits until at most this share of the batch is still running."""
_WIDENED_ROWS = 1024
"""How many rows of the output head a CPU converts to float32 at a time."""


class TransformersEngine(Engine):
    """A sampler that runs a transformers model in this process. It starts at once and needs no vLLM."""

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, config: RolloutConfig, concurrency: int
    ) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and every token has a new one
        # Left to choose, transformers on a GPU copies an expert for each token of a small batch, which no plan counts.
        experts = "grouped_mm" if spec.arch.moe else None
        with device, no_init_weights():
            own_config = copy.deepcopy(spec.config)  # decoding changes it
            self._model = AutoModelForCausalLM.from_config(own_config, dtype=dtype, experts_implementation=experts)
        self._model.eval().requires_grad_(False).tie_weights()
        precise = {name for entry in spec.weights if entry.dtype(dtype) != dtype for name in entry.in_memory.shapes}
        for name, values in self._model.named_parameters():
            if name in precise:  # transformers would round the decay rates that the trainer keeps
                values.data = values.data.float()
        small_experts.adapt(self._model)
        self._tensors = spec.tensors_in(self._model)
        self._device, self._concurrency, self._spec = device, concurrency, spec
        rounded = [entry for entry in spec.weights if entry.is_projection and config.quantization]
        self._quantised = {name: entry for entry in rounded for name in entry.in_memory.shapes}
        fp8.round_activations(self._model, self._quantised)
        if dtype != torch.float32:
            self._model.lm_head.forward = partial(_float32_logits, self._model.lm_head.weight)
        self._kv_cache_dtype = config.kv_cache_dtype
        self._version: int | None = None
        self._layer_routes: list[Tensor] = []
        for name in spec.router_names():
            self._model.get_submodule(name.removesuffix(".weight")).register_forward_hook(self._record_routes)

    def load_weights(self, chunks: Iterable[dict[str, Tensor]], version: int) -> None:
        self._version = None
        pending = dict(self._tensors)
        for chunk in chunks:
            for name, tensor in chunk.items():
                weight = pending.pop(name).copy_(tensor)
                if name in self._quantised:  # from the sampler's precision, as vLLM does
                    fp8.round_weight_(self._quantised[name], weight)
        if pending:
            raise RunError(f"The weight sync left out {len(pending)} tensors, such as {min(pending)}.")
        self._version = version

    def fingerprints(self) -> dict[str, Fingerprints]:
        return {"the sampler": fingerprints(self._tensors.items())}

    def stream(self, prompts: list[Prompt], sampling: Sampling) -> Iterator[tuple[int, list[Completion]]]:
        rows = [replace(prompt, seed=prompt.seed + index) for prompt in prompts for index in range(sampling.count)]
        completions = (
            completion
            for batch in itertools.batched(rows, self._concurrency)
            for completion in self._generate_rows(batch, sampling)
        )
        return enumerate(map(list, itertools.batched(completions, sampling.count)))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which only stop texts need."""
        return load_tokenizer(self._spec.folder).backend_tokenizer

    def _record_routes(self, router: torch.nn.Module, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        """A router's forward hook that records the experts that it chose."""
        (experts,) = (output for output in outputs if not output.is_floating_point())
        self._layer_routes.append(experts.short())

    @torch.inference_mode()
    def _generate_rows(self, rows: tuple[Prompt, ...], sampling: Sampling) -> list[Completion]:
        """Sample one response for each row, in one batch. Rows with the same prompt share its prefill."""
        if self._version is None:
            raise RunError("The sampler has no complete set of weights.")
        prompts = {ids: number for number, ids in enumerate(dict.fromkeys(tuple(row.ids) for row in rows))}
        width, prompt_of = max(map(len, prompts)), [prompts[tuple(row.ids)] for row in rows]
        inputs = self._tensor([(0,) * (width - len(ids)) + ids for ids in prompts])
        mask = torch.arange(width, device=self._device) >= self._tensor([width - len(ids) for ids in prompts])[:, None]
        cache, logits, prompt_routes = self._prefill(inputs, mask, sampling)

        draws = np.stack([uniform_draws(row, sampling.max_new_tokens) for row in rows])
        limits = np.array([row.max_new_tokens or sampling.max_new_tokens for row in rows])
        tokens, logprobs = np.zeros(draws.shape, np.int64), np.zeros(draws.shape, np.float32)
        routes = np.zeros(draws.shape + prompt_routes.shape[2:], np.int16)
        lengths, has_stopped = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        watchers = [StopWatcher(self._tokenizer, row.ids, sampling.stop) for row in rows if sampling.stop]
        live, cache_rows = np.arange(len(rows)), np.array(prompt_of)
        starts = np.array([len(row.ids) for row in rows])
        logits, candidates = logits[cache_rows], _Candidates(sampling, len(rows))
        with decoding(self._model):
            for step in itertools.count():
                heartbeat.beat()
                sampling.interrupt()
                drawn = _next_tokens(logits, sampling, self._tensor(draws[live, step, None]), candidates, live)
                tokens[live, step], logprobs[live, step] = (column.flatten().cpu().numpy() for column in drawn)
                unfinished = live[lengths[live] == 0]
                has_stopped[unfinished] = np.isin(tokens[unfinished, step], sampling.stop_ids)
                if watchers:
                    newest = zip(unfinished, tokens[unfinished, step].tolist(), strict=True)
                    has_stopped[unfinished] |= [watchers[row].is_completed_by(token) for row, token in newest]
                lengths[unfinished[has_stopped[unfinished] | (limits[unfinished] == step + 1)]] = step + 1
                if not (running := lengths[live] == 0).any():
                    break
                if step == 0 or running.mean() <= _WORTH_DROPPING:
                    cache.keep(cache_rows[running])
                    live, cache_rows = live[running], np.arange(running.sum())
                inputs, positions = self._tensor(np.stack([tokens[live, step], starts[live] + step])[..., None])
                logits, routes[live, step : step + 1] = self._forward(inputs, positions, cache)

        completions = []
        for row, length in enumerate(lengths.tolist()):
            ids, row_routes = tokens[row, :length].tolist(), None
            if routes.size:
                of_prompt = prompt_routes[prompt_of[row], -len(rows[row].ids) :]
                row_routes = np.concatenate([of_prompt[rows[row].known_routes :], routes[row, : length - 1]])
            finish: Literal["stop", "length"] = "stop" if has_stopped[row] else "length"
            versions = np.full(length, self._version)
            completions.append(Completion(ids, logprobs[row, :length], row_routes, finish, versions))
        return candidates.added_to(completions)

    def _prefill(self, inputs: Tensor, mask: Tensor, sampling: Sampling) -> tuple[BatchCache, Tensor, np.ndarray]:
        """Read the prompts a few at a time, since a token's activations can be many times its share of the cache."""
        caches, outputs, count = [], [], prompts_per_pass(self._spec, inputs.shape[1])
        for ids, seen in zip(inputs.split(count), mask.split(count), strict=True):
            heartbeat.beat()
            sampling.interrupt()
            caches.append(BatchCache(self._model.config, self._kv_cache_dtype, seen, sampling.max_new_tokens - 1))
            outputs.append(self._forward(ids, (seen.cumsum(1) - 1).clamp(min=0), caches[-1], seen))
        if len(caches) == 1:
            return caches[0], *outputs[0]
        logits, routes = zip(*outputs, strict=True)
        return BatchCache.joined(caches), torch.cat(logits), np.concatenate(routes)

    def _forward(
        self, inputs: Tensor, positions: Tensor, cache: BatchCache, mask: Tensor | None = None
    ) -> tuple[Tensor, np.ndarray]:
        """The next token's [rows, vocabulary] logits, and the inputs' [rows, tokens, L, K] routes.

        Only the prefill has a `mask`. In decoding, the cache knows where the padding is.
        """
        self._layer_routes.clear()
        options = {"use_cache": True, "logits_to_keep": 1, "output_router_logits": False, "batch_cache": cache}
        output = self._model(inputs, mask, positions, cache, **options)
        routes = torch.stack(self._layer_routes, 1) if self._layer_routes else inputs.new_zeros(inputs.numel(), 0, 0)
        return output.logits[:, -1], routes.unflatten(0, inputs.shape).cpu().numpy()

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._device)


class _Candidates:
    """The kept sets and the likeliest tokens of a batch's rows, as far as `sampling` asks for them."""

    def __init__(self, sampling: Sampling, rows: int) -> None:
        self._sampling, self._steps, self._top = sampling, 0, sampling.top_logprobs
        self._sizes = np.zeros((rows, sampling.max_new_tokens * sampling.returns_kept_sets), np.int32)
        self._members = [array("i") for _ in range(rows)]
        self._top_ids = np.zeros((rows, sampling.max_new_tokens, self._top), np.int32)
        self._top_logprobs = np.zeros(self._top_ids.shape, np.float32)

    def record(self, logprobs: Tensor, live: np.ndarray) -> None:
        """Add the next token's distribution for each of the `live` rows."""
        step, self._steps = self._steps, self._steps + 1
        if self._sampling.returns_kept_sets:
            places, ids = logprobs.isfinite().nonzero().int().cpu().numpy().T
            self._sizes[live, step] = sizes = np.bincount(places)
            for row, members in zip(live, np.split(ids, sizes.cumsum()), strict=False):
                self._members[row].frombytes(members.tobytes())
        if self._top:
            likeliest, top_ids = logprobs.topk(self._top)
            self._top_logprobs[live, step] = likeliest.cpu().numpy()
            self._top_ids[live, step] = top_ids.masked_fill(likeliest.isinf(), 0).cpu().numpy()

    def added_to(self, completions: list[Completion]) -> list[Completion]:
        """Each row's completion with its candidates. A finished row may have gone on, so they are cut to its length."""
        extended = []
        for row, completion in enumerate(completions):
            own = slice(len(completion.ids))
            if self._sampling.returns_kept_sets:
                kept = KeptSets(self._sizes[row], np.frombuffer(self._members[row], np.int32))
                completion = replace(completion, kept_sets=kept[own])
            if self._top:
                ids, logprobs = self._top_ids[row, own].copy(), self._top_logprobs[row, own].copy()
                completion = replace(completion, top_ids=ids, top_logprobs=logprobs)
            extended.append(completion)
        return extended


def uniform_draws(row: Prompt, count: int) -> np.ndarray:
    """The random numbers that choose a row's tokens. They come from its own seed, so its batch cannot change them."""
    return np.random.default_rng(row.seed).random(count)


def _float32_logits(head: Tensor, hidden: Tensor) -> Tensor:
    """Compute logits in float32, as the trainer and vLLM do. In bfloat16, one above 16 would be off by up to 0.06."""
    rows = hidden.flatten(0, -2)
    if rows.is_cuda:
        logits = torch.mm(rows, head.T, out_dtype=torch.float32)
    else:  # a CPU has no such product, and a float32 copy of the whole head would not stay in its cache
        logits = torch.cat([rows.float() @ part.float().T for part in head.split(_WIDENED_ROWS)], dim=1)
    return logits.unflatten(0, hidden.shape[:-1])


def _next_tokens(
    logits: Tensor, sampling: Sampling, uniform: Tensor, candidates: _Candidates, live: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Choose each `live` row's next token, and return the [rows, 1] tokens and their log-probs."""
    logprobs = (logits / (sampling.temperature or 1.0)).log_softmax(-1)
    if logprobs[:, 0].isnan().any():  # one NaN or infinite logit spoils its whole row
        raise RunError("The sampler's logits are not finite: the weights are damaged or have diverged.")
    if sampling.temperature and (sampling.top_p < 1 or sampling.top_k):
        logprobs = _truncate(logprobs, sampling.top_p, sampling.top_k)
    candidates.record(logprobs, live)
    tokens = _sample(logprobs, uniform) if sampling.temperature else logprobs.argmax(-1, keepdim=True)
    return tokens, logprobs.gather(1, tokens)


def _truncate(logprobs: Tensor, top_p: float, top_k: int | None) -> Tensor:
    """Renormalise each row over the tokens that top-k and then top-p keep, in vLLM's order. The others get -inf."""
    vocab = logprobs.shape[1]
    likeliest, ids = logprobs.topk(min(top_k or vocab, vocab))
    if top_p < 1:
        shares = likeliest.softmax(-1)
        likeliest = likeliest.masked_fill(shares.cumsum(-1) - shares >= top_p, -torch.inf)
    return torch.full_like(logprobs, -torch.inf).scatter_(1, ids, likeliest.log_softmax(-1))


def _sample(logprobs: Tensor, uniform: Tensor) -> Tensor:
    """Sample each row's token by finding its `uniform` draw in the cumulative distribution."""
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
