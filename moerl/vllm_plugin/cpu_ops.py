"""PyTorch kernels for vLLM's CPU runner: batch bookkeeping, sampling, paged attention and experts.

Each public function stands in for the `torch.ops._C` op of its name and follows that op's contract in vLLM
(Apache-2.0), for the requests that moerl sends and for causal, unquantised models of text.

`requests` maps a batch row to its slot in the per-request state, and `starts` holds each row's first token in the flat
batch. Caches are [blocks, kv_heads, block_size, head_dim].
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

# Rows are attended together until their gathered keys reach this many elements, which keeps them in the CPU's cache.
_GATHER_ELEMENTS = 2**20
# gpt-oss's clamped SwiGLU. vLLM has them built in, and passes neither.
_SWIGLU_LIMIT, _SWIGLU_SLOPE = 7.0, 1.702
_PADDING_ELEMENTS = 2**16  # which take about as long as another call of the kernel


def init_cpu_memory_env(numa_nodes: list[int]) -> None:
    """Do nothing: memory placement is left to the operating system."""


def gather_block_table_cpu(
    table: Tensor, out: Tensor, requests: Tensor, block_counts: Tensor, padded_rows: int
) -> None:
    out[:padded_rows] = 0
    out[: len(requests)] = table[requests]


def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding_slot: int,
) -> None:
    """Write each token's place in the KV cache to `slots`."""
    slots.fill_(padding_slot)
    if enabled:
        owners, _ = _token_owners(requests, starts)
        position = positions[: len(owners)]
        in_cache = table[owners, position // block_size].long() * block_size + position % block_size
        slots[: len(owners)] = in_cache.masked_fill(owners < 0, padding_slot)


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    lookahead: Tensor,
    requests: Tensor,
    starts: Tensor,
    all_ids: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Feed prefilling rows their prompt tokens. `lookahead` is for speculative decoding, which moerl leaves off."""
    owners, offsets = _token_owners(requests, starts)
    prefilling = (computed[owners] < prefill_lengths[owners]).nonzero()[:, 0]
    owners = owners[prefilling]
    input_ids[prefilling] = all_ids[owners, computed[owners] + offsets[prefilling]]


def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, offsets = _token_owners(requests, starts)
    positions[: len(owners)] = computed[owners] + offsets
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prefill_positions: Tensor,
    shifts: Tensor,
    requests: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Write multimodal RoPE's [axes, tokens] positions. In text alone, every axis counts tokens."""
    owners, offsets = _token_owners(requests, starts)
    assert not shifts[owners].any(), "images and videos are not supported"
    positions[:, : len(owners)] = computed[owners] + offsets


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    new_tokens: int,
) -> Tensor:
    """Feed decoding rows their last token. Returns the positions whose logits are needed."""
    assert logit_count == len(requests) and new_tokens == 1, "speculative decoding is not supported"
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill_lengths[requests]
    input_ids[ends[decoding]] = last_sampled.flatten()[requests[decoding]].to(input_ids.dtype)
    return ends


def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, requests: Tensor, computed: Tensor, all_ids: Tensor
) -> Tensor:
    """The token that follows each token of the batch. What follows a prompt's last is never used."""
    owners, offsets = _token_owners(requests, starts)
    return all_ids[owners, (computed[owners] + offsets + 1).clamp(max=all_ids.shape[1] - 1)].long()


def post_update_cpu(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    all_ids: Tensor,
    total_lengths: Tensor,
) -> None:
    """Append each request's sampled token to its state, and advance its count of computed tokens."""
    real = requests >= 0
    grew = real & (sampled_counts > 0)
    owners, tokens = requests[grew].long(), sampled[grew, 0]
    last_sampled.view(-1)[owners] = tokens
    all_ids[owners, total_lengths[owners]] = tokens.to(all_ids.dtype)
    total_lengths[owners] += 1
    if token_counts is not None:
        token_counts[owners, tokens] += 1
    advance = -rejected_counts if starts is None else starts[: len(requests) + 1].diff() - rejected_counts
    computed[requests[real]] += advance[real].to(computed.dtype)


def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Sample by the inverse CDF, not Gumbel noise: one draw a row, which depends on its seed and position alone.

    The distribution is the same.
    """
    temperature = temperatures[requests]
    greedy = temperature == 0
    scaled = logits / temperature.masked_fill(greedy, 1)[:, None] if apply_temperature else logits
    cumulative = scaled.softmax(-1).cumsum(-1, dtype=torch.float64)
    bits = _scramble(_scramble(seeds[requests].numpy().view(np.uint64)) + positions.numpy().astype(np.uint64))
    uniform = torch.from_numpy((bits >> np.uint64(11)) * 2.0**-53)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]
    # A row of NaN draws past the vocabulary, which would crash the engine. Its NaN log-prob tells the client instead.
    drawn.clamp_(max=logits.shape[1] - 1)
    return torch.where(greedy, logits.argmax(-1), drawn)


def get_scheduler_metadata(*_: Any) -> None:
    """Return nothing: only vLLM's own attention kernel needs a schedule."""


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any
) -> None:
    real = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[real]
    value_cache[blocks, :, offsets] = value[real]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    out: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    schedule: None,
    sinks: Tensor | None,
    *_: Any,
) -> None:
    """`window` counts the token itself, and is -1 where there is none. A sink is a head's logit for a value of zero."""
    assert causal and alibi_slopes is None and not softcap
    kv_heads, block_size, head_dim = key_cache.shape[1:]
    query_counts, ends = starts.diff()[: len(lengths)], lengths.long()
    reach = window if window > 0 else int(ends.max())
    firsts = (ends - query_counts - reach + 1).clamp(min=0)
    for count in query_counts[query_counts > 0].unique().tolist():
        alike = (query_counts == count).nonzero()[:, 0]
        for rows in _similar_rows(alike, (ends - firsts)[alike] * kv_heads * head_dim):
            # A masked NaN would still spread, so gather no slot that is unwritten, or given back behind the window.
            key_positions = firsts[rows, None] + torch.arange(int((ends - firsts)[rows].max()))
            written = key_positions.minimum(ends[rows, None] - 1)
            blocks, offsets = block_table[rows].long().gather(1, written // block_size), written % block_size
            tokens = starts[rows, None] + torch.arange(count)
            behind = (ends[rows, None] - count + torch.arange(count))[..., None] - key_positions[:, None]
            gathered = (query[tokens], key_cache[blocks, :, offsets], value_cache[blocks, :, offsets])
            q, k, v = (rearrange(heads, "b t h d -> b h t d").float() for heads in gathered)
            mask = ((behind >= 0) & (behind < reach))[:, None]
            if sinks is not None:  # one more key, of zeros, whose logit comes from the mask
                k, v = (F.pad(heads, (0, 0, 0, 1)) for heads in (k, v))
                logits = torch.where(mask, 0.0, -torch.inf).expand(-1, len(sinks), -1, -1)
                mask = torch.cat([logits, sinks.float()[:, None, None].expand(len(rows), -1, count, 1)], -1)
            attended = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
            out[tokens] = rearrange(attended, "b h t d -> b t h d").to(out.dtype)


def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    """Copy the weight unchanged: `cpu_fused_moe` needs no packed layout."""
    out.copy_(weight)


def cpu_fused_moe(
    out: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gates: Tensor,
    experts: Tensor,
    gates_already_applied: bool,
    activation: str,
    isa: str,
) -> None:
    def project(weights: Tensor, biases: Tensor | None, expert: int, columns: Tensor) -> Tensor:
        # Weights on the left: for the few tokens that an expert gets in decoding, that is about twice as fast.
        product = weights[expert] @ columns
        return product if biases is None else product + biases[expert, :, None]

    assert not gates_already_applied
    by_expert = experts.flatten().argsort(stable=True)
    sources = by_expert // experts.shape[1]
    outputs = []
    for expert, routed in enumerate(tokens[sources].split(experts.flatten().bincount().tolist())):
        if len(routed):
            inner = _activate(project(gate_up, gate_up_bias, expert, routed.T), activation)
            outputs.append(project(down, down_bias, expert, inner.T.contiguous().T).T)
    weighted = torch.cat(outputs).float() * gates.flatten()[by_expert, None]
    out.copy_(weighted.new_zeros(out.shape).index_add_(0, sources, weighted))


def _similar_rows(rows: Tensor, sizes: Tensor) -> Iterator[Tensor]:
    """Divide `rows` into batches, each of which is padded to its largest size, so that few are padded far."""
    sizes, order = sizes.sort(descending=True)
    rows = rows[order]
    while len(rows):
        worth_padding = int(((sizes[0] - sizes).cumsum(0) <= _PADDING_ELEMENTS).sum())
        count = max(1, min(worth_padding, _GATHER_ELEMENTS // int(sizes[0])))
        yield rows[:count]
        rows, sizes = rows[count:], sizes[count:]


def _activate(projected: Tensor, activation: str) -> Tensor:
    """An expert's activation, by vLLM's name for it, of [features, tokens]."""
    if activation == "silu":
        gate, up = projected.chunk(2)
        return F.silu(gate) * up
    if activation == "swigluoai":  # the gate's rows and the other's alternate
        gate, up = projected[::2].clamp(max=_SWIGLU_LIMIT), projected[1::2].clamp(-_SWIGLU_LIMIT, _SWIGLU_LIMIT)
        return gate * (_SWIGLU_SLOPE * gate).sigmoid() * (up + 1)
    if activation == "relu2_no_mul":
        return projected.relu().square()
    raise NotImplementedError(f"Experts with the activation {activation} have no CPU kernel.")


def _token_owners(requests: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch: its request, and its offset among that request's tokens in this batch."""
    rows = torch.repeat_interleave(starts[: len(requests) + 1].diff().long())
    return requests[rows].long(), torch.arange(len(rows)) - starts[rows]


def _scramble(words: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(multiplier)
    return words ^ (words >> np.uint64(31))
