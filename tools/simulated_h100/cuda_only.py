"""Models of the operators that only CUDA has, or that behave differently there.

Their rules are transcribed from torch's source. Each model's first argument is a list, to which it adds the bytes of
any scratch memory that the real kernel takes. On a hollow GPU its tensors are on the meta device.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulated_h100 import device
from simulated_h100.device import require

_TIMED_PRODUCT = (8192, 8192)
_arrival_order = np.random.default_rng(0)


def host_generator(generator: torch.Generator | None) -> torch.Generator | None:
    """Return a CPU generator that is seeded from a CUDA generator's seed and offset, and advance that offset."""
    if generator is None or generator.device.type == "cpu":
        return generator
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    seed = np.random.SeedSequence([generator.initial_seed(), offset]).generate_state(1)[0]
    return torch.Generator().manual_seed(int(seed))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices in float32, as tensor cores add up. Few CPUs multiply bfloat16 quickly."""
    require(left.dtype == right.dtype, f"expected mat1 and mat2 to have the same dtype: {left.dtype}, {right.dtype}")
    wide = torch.promote_types(left.dtype, torch.float32)
    return torch.mm(left.to(wide), right.to(wide))


def _mm(scratch: list[int], left: Tensor, right: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _product(left, right).to(dtype or left.dtype)


def _bmm(scratch: list[int], left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    require(left.dtype == right.dtype, f"expected both batches to have the same dtype: {left.dtype}, {right.dtype}")
    return torch.bmm(left.float(), right.float()).to(dtype)


def _mm_into(scratch: list[int], left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    if left.shape == right.shape == _TIMED_PRODUCT:  # moerl times these and discards them; a CPU would take minutes
        return out
    return out.resize_(len(left), right.shape[1]).copy_(_product(left, right))


def _grouped_mm(
    scratch: list[int], left: Tensor, right: Tensor, ends: Tensor, bias: None = None, out_dtype: None = None
) -> Tensor:
    """The grouped matmul, with the checks of ATen/native/GroupedMMUtils.h and of cuda/GroupMMCommon.cuh's kernel."""
    require(left.dtype == right.dtype == torch.bfloat16, "grouped_mm has a kernel only for bfloat16")
    require(ends.dtype == torch.int32 and len(ends) < 1024, "grouped_mm takes under 1024 int32 offsets")
    require(left.ndim == 2, "the simulation has no model of grouped_mm with a stack of matrices on the left")
    for matrix in (left, right):
        require(
            1 in matrix.stride()[-2:] and max(matrix.stride()[-2:]) % 8 == 0, "strides should be multiple of 16 bytes"
        )
    splits_inner = right.ndim == 2
    shape = len(left), right.shape[-1]
    product = left.new_zeros((len(ends), *shape) if splits_inner else shape)
    if left.is_meta:
        return product
    require(left.data_ptr() % 16 == right.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
    runs = [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]
    require(all(run.start <= run.stop for run in runs), "device-side assert: a group has a negative size")
    require(runs[-1].stop <= (len(right) if splits_inner else len(left)), "device-side assert: offsets out of range")
    runs_along_memory = (left.stride(1) == 1 or right.stride(0) == 1) if splits_inner else left.stride(1) != 1
    is_aligned = not any(run.start % 8 for run in runs)
    require(is_aligned or not runs_along_memory, "device-side assert: a group is not a multiple of 16 bytes")
    for group, run in enumerate(runs):
        if splits_inner:
            product[group] = _product(left[:, run], right[run])
        elif run.start < run.stop:
            product[run] = _product(left[run], right[group])
    return product


def _rms_norm(scratch: list[int], values: Tensor, shape: list[int], weight: Any, eps: float) -> tuple[Tensor, ...]:
    if not values.is_contiguous():
        scratch.append(values.nbytes)
    inverse = (values.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (values * inverse * (1 if weight is None else weight)).to(values.dtype).contiguous(), inverse


def _rms_norm_backward(
    scratch: list[int], grad: Tensor, values: Tensor, shape: list[int], inverse: Tensor, weight: Any, wanted: Any
) -> tuple[Tensor | None, ...]:
    scratch += [tensor.nbytes for tensor in (grad, values) if not tensor.is_contiguous()]
    normed, of_normed = values * inverse, grad.float() * (1 if weight is None else weight)
    of_values = inverse * (of_normed - normed * (of_normed * normed).mean(-1, keepdim=True))
    of_weight = (grad * normed).reshape(-1, *shape).sum(0)
    grads = (tensor.to(values.dtype).contiguous() for tensor in (of_values, of_weight))
    return tuple(tensor if is_wanted else None for tensor, is_wanted in zip(grads, wanted, strict=True))


def _attention_scores(
    query: Tensor, key: Tensor, value: Tensor, bounds: list[Any], is_causal: bool, scale: float, window: dict[str, int]
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each span's queries and keys, and its [heads, queries, keys] scores, after the checks of flash_api.cpp."""
    query_bounds, key_bounds, most_queries, most_keys = bounds
    require(query.dtype in (torch.bfloat16, torch.half), "FlashAttention only supports fp16 and bf16")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query.stride(2) == key.stride(2) == value.stride(2) == 1, "the last dimension must be contiguous")
    require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "the head size must be a multiple of 8, up to 256")
    require(key.shape == value.shape and key.shape[2] == query.shape[2], "key and value have the wrong shape")
    require(query_bounds.dtype == key_bounds.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(1 < len(query_bounds) == len(key_bounds) <= 2**16, "the number of spans must be positive and fit the grid")
    require(most_queries > 1 or query.shape[1] == key.shape[1], "with one query, the kernel regroups the log-sums")
    if query.is_meta:
        return
    require(query_bounds[-1] == len(query) and key_bounds[-1] == len(key), "the spans do not cover the tokens")
    by_side = (itertools.starmap(slice, itertools.pairwise(edges.tolist())) for edges in (query_bounds, key_bounds))
    for queries, keys in zip(*by_side, strict=True):
        scores = _by_head(query[queries], query) @ _by_head(key[keys], query).mT * scale
        _, rows, columns = scores.shape
        require(rows <= most_queries and columns <= most_keys, "a span is longer than max_seqlen")
        if is_causal:
            scores.masked_fill_(torch.ones(rows, columns, dtype=torch.bool).triu(1 + columns - rows), -math.inf)
        if window:
            require(is_causal and window["window_size_right"] == 0, "the simulation has only causal windows")
            too_early = torch.ones(rows, columns, dtype=torch.bool).tril(
                columns - rows - window["window_size_left"] - 1
            )
            scores.masked_fill_(too_early, -math.inf)
        yield queries, keys, scores


def _by_head(tokens: Tensor, query: Tensor) -> Tensor:
    """Lay [tokens, heads, size] out as [query heads, tokens, size], in float32."""
    return tokens.float().transpose(0, 1).repeat_interleave(query.shape[1] // tokens.shape[1], 0)


def _flash(
    scratch: list[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *options: Any,
    scale: float | None = None,
    **window: int,
) -> tuple[Tensor, ...]:
    (tokens, heads, size), (*bounds, dropout, is_causal, _debug) = query.shape, options
    require(not dropout, "the simulation has no model of attention's dropout")
    output, log_sums = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
    for queries, keys, scores in _attention_scores(query, key, value, bounds, is_causal, scale or size**-0.5, window):
        log_sums[:, queries] = scores.logsumexp(-1)
        output[queries] = (scores.softmax(-1).to(query.dtype).float() @ _by_head(value[keys], query)).transpose(0, 1)
    seed, offset = (query.new_zeros(shape, dtype=torch.long) for shape in ((2,), ()))
    return output, log_sums, seed, offset, query.new_empty(0)


def _flash_backward(
    scratch: list[int],
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *options: Any,
    scale: Any = None,
    **window: int,
) -> tuple[Tensor, ...]:
    (tokens, heads, size), (output, log_sums, *bounds, _dropout, is_causal, _seed, _offset) = query.shape, options
    require(log_sums.shape == (heads, tokens) and log_sums.is_contiguous(), "the kernel reads [heads, tokens] log-sums")
    require(
        log_sums.dtype == torch.float32 and grad.dtype == output.dtype == query.dtype, "a tensor has the wrong dtype"
    )
    scale, unit = scale or size**-0.5, 32 if size <= 128 else 64
    padded_rows = (tokens + 128 * (len(bounds[0]) - 1)) * heads
    scratch += [padded_rows * 4, padded_rows * math.ceil(size / unit) * unit * 4]
    if key.shape[1] != heads:
        scratch += [len(key) * heads * size * key.itemsize] * 2
    of_query, of_key, of_value = (torch.empty_like(tensor) for tensor in (query, key, value))
    for queries, keys, scores in _attention_scores(query, key, value, bounds, is_causal, scale, window):
        weights, of_output = (scores - log_sums[:, queries, None]).exp(), _by_head(grad[queries], query)
        baseline = (of_output * _by_head(output[queries], query)).sum(-1, keepdim=True)
        of_scores = weights * (of_output @ _by_head(value[keys], query).mT - baseline) * scale
        of_query[queries] = (of_scores @ _by_head(key[keys], query)).transpose(0, 1)
        for into, by_head in (
            (of_key, of_scores.mT @ _by_head(query[queries], query)),
            (of_value, weights.mT @ of_output),
        ):
            into[keys] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return of_query, of_key, of_value


def _add_atomically(total: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """`scatter_add_` as atomics do it: addends arrive in any order, and each addition rounds."""
    if total.is_meta or not total.is_floating_point() or not index.numel():
        return total.scatter_add_(dim, index, values)
    require(index.min() >= 0 and index.max() < total.shape[dim], "device-side assert: index out of bounds")
    coordinates = list(torch.meshgrid(*map(torch.arange, index.shape), indexing="ij"))
    addends = values[tuple(coordinates)].flatten()
    coordinates[dim] = index
    targets = np.ravel_multi_index(tuple(axis.flatten().numpy() for axis in coordinates), total.shape)
    arrivals = _arrival_order.permutation(len(targets))
    by_target = arrivals[np.argsort(targets[arrivals], kind="stable")]
    rounds = np.arange(len(targets)) - np.searchsorted(targets[by_target], targets[by_target])
    flat = total.flatten().clone()
    for addend in np.split(by_target[np.argsort(rounds, kind="stable")], np.bincount(rounds).cumsum()[:-1]):
        flat[torch.from_numpy(targets[addend])] += addends[torch.from_numpy(addend)]
    return total.copy_(flat.view(total.shape))


def _scatter_add(scratch: list[int], total: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _add_atomically(total, dim, index, values)


def _index_add(scratch: list[int], total: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Tensor:
    dim %= total.ndim
    if total.is_meta or not total.is_floating_point() or len(index.unique()) == len(index):
        return total.index_add_(dim, index, values, alpha=alpha)
    spread = index.long().view(-1, *[1] * (total.ndim - dim - 1)).expand(values.shape)
    return _add_atomically(total, dim, spread, values * alpha)


def _on_a_copy(in_place: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make an operator's out-of-place model from its in-place one."""
    return lambda scratch, total, *args, **kwargs: in_place(scratch, total.clone(), *args, **kwargs)


def _histc(scratch: list[int], values: Tensor, *options: Any) -> Tensor:
    """`histc` as CUDA has it: it also takes integers, and without a range it waits for the GPU to find one."""
    if not any(options[1:]):
        device.wait("histc")
    return values.double().histc(*options).to(values.dtype)


def _depthwise(scratch: list[int], values: Tensor, weight: Tensor, size: Any, bias: Any, *geometry: Any) -> Tensor:
    """The depthwise convolution, for which only CUDA has an operator of its own."""
    stride, padding, dilation = geometry
    return torch.conv2d(values, weight, bias, stride, padding, dilation, groups=values.shape[1])


MODELS: dict[str, Callable[..., Any]] = {
    "mm": _mm,
    "mm.dtype": _mm,
    "bmm.dtype": _bmm,
    "mm.out": _mm_into,
    "_grouped_mm": _grouped_mm,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_flash_attention_forward": _flash,
    "_flash_attention_backward": _flash_backward,
    "scatter_add_": _scatter_add,
    "scatter_add": _on_a_copy(_scatter_add),
    "index_add_": _index_add,
    "index_add": _on_a_copy(_index_add),
    "histc": _histc,
    "_conv_depthwise2d": _depthwise,
}
