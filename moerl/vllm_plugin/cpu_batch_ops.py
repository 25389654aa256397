"""Batch bookkeeping and sampling for vLLM's CPU runner.

Each public function stands in for the `torch.ops._C` op of its name and follows that op's contract in vLLM
(Apache-2.0), for the requests that moerl sends. `requests` maps a batch row to its slot in the per-request state;
`starts` holds each row's first token in the flat batch.
"""

import numpy as np
import torch
from torch import Tensor


def _tokens(requests: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch: its request, and its offset among that request's tokens in this batch."""
    rows = torch.repeat_interleave(starts[: len(requests) + 1].diff().long())
    return requests[rows].long(), torch.arange(len(rows)) - starts[rows]


def init_cpu_memory_env(numa_nodes: list[int]) -> None:
    """Memory placement is left to the kernel."""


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
    slots.fill_(padding_slot)
    if enabled:
        owners, _ = _tokens(requests, starts)
        own = positions[: len(owners)]
        in_cache = table[owners, own // block_size].long() * block_size + own % block_size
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
    """`lookahead` is read only by speculative decoding, which moerl does not turn on."""
    owners, offsets = _tokens(requests, starts)
    prefilling = (computed[owners] < prefill_lengths[owners]).nonzero()[:, 0]
    owners = owners[prefilling]
    input_ids[prefilling] = all_ids[owners, computed[owners] + offsets[prefilling]]


def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, offsets = _tokens(requests, starts)
    positions[: len(owners)] = computed[owners] + offsets
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()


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
    """The token that follows each of the batch's. What follows a prompt's last is never used."""
    owners, offsets = _tokens(requests, starts)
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
    """Inverse-CDF sampling: the same distribution for one draw a row, which depends on its seed and position alone."""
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


def _scramble(words: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(multiplier)
    return words ^ (words >> np.uint64(31))
