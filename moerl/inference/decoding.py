"""The in-process engine's KV cache, and its attention for one new token of each row.

transformers' own attention prefills. In decoding it would read a copy of the prompt for each response, expand all of
latent attention's cache for each token, and in some releases and families repeat the keys for every query head.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface
from transformers.cache_utils import DynamicCache, DynamicLayer

from moerl.inference import fp8

_IMPLEMENTATION = "moerl_decoding"
"""The name that `_attend` is registered under. transformers makes no masks for a name that it does not know."""
_SPARE_TOKENS = 32
"""How many tokens the KV cache grows by at a time."""


class BatchCache(DynamicCache):
    """The cache of one batch. It has a row for each prompt in the prefill, and after `keep` one for each response.

    A layer that attends to every token goes on holding each prompt once. Windows and recurrent states are
    transformers' own, and are copied to the responses.
    """

    def __init__(self, config: Any, kv_cache_dtype: str, prompt_mask: Tensor, most_tokens: int) -> None:
        """`prompt_mask` is [prompts, width], and false on the padding. A response caches `most_tokens` at most."""
        super().__init__(config=config)
        self._round, self._prompt_mask = fp8.CACHE_ROUNDINGS[kv_cache_dtype], prompt_mask
        layers: list[Any] = self.layers
        layers[:] = [_WholeLayer(most_tokens) if type(layer) is DynamicLayer else layer for layer in layers]
        self._prompt_of = np.arange(len(prompt_mask))
        self._sharing: dict[int, _Sharing] = {}
        self._row_padding = ~prompt_mask

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return super().update(self._round(keys), self._round(values), *args, **kwargs)

    @staticmethod
    def joined(parts: "list[BatchCache]") -> "BatchCache":
        """One cache for the prompts of `parts`, which were prefilled at one width. It takes their tensors from them."""
        whole = parts[0]
        for layers in zip(*(part.layers for part in parts), strict=True):
            for held in zip(*map(_row_tensors, layers), strict=True):
                (first, key), tensors = held[0], [holder[key] for holder, key in held]
                for holder, _ in held:
                    holder[key] = None
                first[key] = torch.cat(tensors)
        whole._prompt_mask = torch.cat([part._prompt_mask for part in parts])
        whole._prompt_of, whole._row_padding = np.arange(len(whole._prompt_mask)), ~whole._prompt_mask
        return whole

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these rows, which may repeat, and free the prompts that none of them follows."""
        device = self._prompt_mask.device
        prompts, self._prompt_of = _even_groups(self._prompt_of[rows])
        kept_prompts = torch.tensor(prompts, device=device)
        self._prompt_mask, self._sharing = self._prompt_mask[kept_prompts], {}
        self._row_padding = ~self._prompt_mask[torch.tensor(self._prompt_of, device=device)]
        self.reorder_cache(torch.tensor(rows, device=device))
        for layer in self.layers:
            if isinstance(layer, _WholeLayer):
                _replace_each(layer.prompts, lambda states: states.index_select(0, kept_prompts))

    def prompts_of(self, index: int) -> "tuple[list[Tensor], _Sharing] | None":
        """The prompts' keys and values in a layer, and how rows reach them. None if the layer has a window."""
        layer = self.layers[index]
        if not isinstance(layer, _WholeLayer):
            return None
        if (heads := layer.prompts[0].shape[1]) not in self._sharing:
            self._sharing[heads] = _Sharing(self._prompt_of, self._prompt_mask, heads)
        return [states.flatten(0, 1) for states in layer.prompts], self._sharing[heads]

    def padding_in_window(self, index: int, length: int) -> Tensor:
        """Where the first of a layer's last `length` tokens are padding, as [rows, as many as are the prompts']."""
        return self._row_padding[:, self.layers[index].get_seq_length() - length :]


def _row_tensors(layer: Any) -> list[tuple[Any, Any]]:
    """Where a layer's cache holds each tensor that has a row for each prompt: a list or a dict, and the key in it."""
    if isinstance(layer, _WholeLayer):
        return [(buffers, index) for buffers in (layer.prompts, layer._responses) for index in range(len(buffers))]
    places = [(vars(layer), name) for name in ("keys", "values")]
    for name in ("conv_states", "recurrent_states"):
        places += [(getattr(layer, name), key) for key in getattr(layer, name, ())]
    return [(holder, key) for holder, key in places if holder.get(key) is not None]


def _even_groups(prompt_of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group the rows by prompt, and return each group's prompt and each row's group.

    Groups are padded to one size, so a prompt with more than twice the mean number of rows gets several.
    """
    most = 2 * math.ceil(len(prompt_of) / len(np.unique(prompt_of)))
    groups, group_of = np.unique(prompt_of * len(prompt_of) + _places(prompt_of) // most, return_inverse=True)
    return groups // len(prompt_of), group_of


def _places(group_of: np.ndarray) -> np.ndarray:
    """For each row, the number of earlier rows in its group."""
    order = group_of.argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(group_of[order], group_of[order])
    return places


class _Sharing:
    """The rearrangement by which all the rows of a prompt meet one of its KV heads in one matrix product."""

    def __init__(self, prompt_of: np.ndarray, prompt_mask: Tensor, heads: int) -> None:
        places = _places(prompt_of)
        size, self._batch = int(places.max()) + 1, len(prompt_mask) * heads
        slots = ((prompt_of[:, None] * heads + np.arange(heads)) * size + places[:, None]).flatten()
        sources = np.zeros(self._batch * size, np.int64)  # what a slot without a row computes is never read
        sources[slots] = np.arange(len(slots))
        self._slots, self._sources = (torch.tensor(index, device=prompt_mask.device) for index in (slots, sources))
        self._size = size
        self.bias = prompt_mask.float().log().repeat_interleave(heads, 0)[:, None]
        """[prompts x KV heads, 1, width]: what to add to the scores, so that no padding is seen."""

    def by_prompt(self, values: Tensor) -> Tensor:
        """Turn [rows x KV heads, queries, N] into [prompts x KV heads, slots x queries, N]."""
        return values.index_select(0, self._sources).view(self._batch, -1, values.shape[-1])

    def by_row(self, values: Tensor) -> Tensor:
        """The inverse of `by_prompt`."""
        return values.view(self._batch * self._size, -1, values.shape[-1]).index_select(0, self._slots)


class _WholeLayer(DynamicLayer):
    """The cache of a layer without a window. The responses' part has spare room, so a token does not copy it."""

    def __init__(self, most_tokens: int) -> None:
        super().__init__()
        self._most_tokens, self._length = most_tokens, 0
        self.prompts: list[Tensor] = []
        """The prompts' keys and values, each [prompts, KV heads, width, head_dim]."""
        self._responses: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """Return the prompts' keys and values in the prefill, and after that only the responses'."""
        if not self.prompts:
            self.prompts, self.is_initialized = [keys, values], True
            self._responses = [states.new_empty(*states.shape[:2], 0, states.shape[3]) for states in self.prompts]
            return keys, values
        if self._length == self._responses[0].shape[2]:
            more = min(_SPARE_TOKENS, self._most_tokens - self._length)
            _replace_each(self._responses, lambda buffer: F.pad(buffer, (0, 0, 0, more)))
        for buffer, states in zip(self._responses, (keys, values), strict=True):
            buffer.narrow(2, self._length, 1).copy_(states)
        self._length += 1
        return tuple(buffer.narrow(2, 0, self._length) for buffer in self._responses)

    def get_seq_length(self) -> int:
        return self.prompts[0].shape[2] + self._length if self.prompts else 0

    def reorder_cache(self, indices: Tensor) -> None:
        _replace_each(self._responses, lambda buffer: buffer.index_select(0, indices))


def _replace_each(buffers: list[Tensor], change: Callable[[Tensor], Tensor]) -> None:
    """Replace the buffers one after the other, so that only one is ever held twice."""
    for index in range(len(buffers)):
        buffers[index] = change(buffers[index])


@contextmanager
def decoding(model: Any) -> Iterator[None]:
    """Make `model` attend with `_attend`. Call it with one token a row, and with its `BatchCache` as `batch_cache`."""
    latent = [module for module in model.modules() if hasattr(module, "expand_kv")]
    prefills_with, model.config._attn_implementation = model.config._attn_implementation, _IMPLEMENTATION
    for module in latent:
        module.expand_kv = lambda latents, rotated: (latents, rotated)
    try:
        yield
    finally:
        model.config._attn_implementation = prefills_with
        for module in latent:
            del module.expand_kv


def _attend(
    module: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    batch_cache: BatchCache,
    scaling: float,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """An attention function as transformers calls it. `query` is [rows, heads, 1, head_dim], and `s_aux` the sinks."""
    rows, heads, kv_heads = *query.shape[:2], keys.shape[1]
    query = query.reshape(rows * kv_heads, heads // kv_heads, -1)
    cached = [keys.flatten(0, 1), values.flatten(0, 1)]
    sinks = None if s_aux is None else s_aux.float().view(kv_heads, -1, 1).repeat(rows, 1, 1) / scaling
    if not hasattr(module, "expand_kv"):
        output = _weighted_values([query], cached, batch_cache, module.layer_idx, scaling, sinks)
    else:  # the matrix that would expand every cached latent multiplies the one query and the one output instead
        sizes = [module.qk_nope_head_dim, module.v_head_dim]
        to_keys, to_values = module.kv_b_proj.weight.view(heads, sum(sizes), -1).split(sizes, 1)
        unrotated, rotated = query.tensor_split(sizes[:1], -1)
        queries = [torch.bmm(unrotated.transpose(0, 1), to_keys).transpose(0, 1), rotated]
        latents = _weighted_values(queries, cached, batch_cache, module.layer_idx, scaling, sinks)
        output = torch.bmm(latents.transpose(0, 1), to_values.mT).transpose(0, 1)
    return output.reshape(rows, 1, heads, -1), None


def _weighted_values(
    queries: list[Tensor], cached: list[Tensor], cache: BatchCache, layer: int, scale: float, sinks: Tensor | None
) -> Tensor:
    """Attend to a layer's two `cached` tensors, and to its prompts' two. All are [rows x KV heads, *, *].

    With one tensor of `queries` those are keys and values. With two, both are keys, and the first is the values too.
    """
    values = 1 if len(queries) == 1 else 0
    scores = [reduce(Tensor.add_, (_product(query, keys.mT) for query, keys in zip(queries, cached, strict=False)))]
    length = scores[0].shape[-1]
    if shared := cache.prompts_of(layer):
        prompts, sharing = shared
        parts = (_product(sharing.by_prompt(query), keys.mT) for query, keys in zip(queries, prompts, strict=False))
        scores.append(sharing.by_row(reduce(Tensor.add_, parts).add_(sharing.bias)))
    elif (padding := cache.padding_in_window(layer, length)).numel():
        scores[0].view(len(padding), -1, length)[..., : padding.shape[1]].masked_fill_(padding[:, None], -math.inf)
    weights = torch.cat(scores if sinks is None else [*scores, sinks], -1).mul_(scale).softmax(-1)
    output = _product(weights[..., :length], cached[values])
    if shared:
        on_prompts = sharing.by_prompt(weights.narrow(-1, length, prompts[values].shape[1]))
        output += sharing.by_row(_product(on_prompts, prompts[values]))
    return output.to(cached[values].dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matrix product in float32, as a fused attention kernel keeps its scores and its sums."""
    if right.is_cuda and right.dtype != torch.float32:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


AttentionInterface.register(_IMPLEMENTATION, _attend)
