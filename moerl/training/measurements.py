"""Metrics of the policy that a step began with, over all ranks' tokens."""

import torch

from moerl.backend import parallel
from moerl.backend.trainer import Scores
from moerl.data.batch import MicroBatch
from moerl.models.architecture import Architecture
from moerl.objectives.mismatch import token_kl
from moerl.routing.statistics import count_flips, expert_load, load_entropy


def measure_policy(batches: list[MicroBatch], scores: list[Scores], arch: Architecture) -> dict[str, float]:
    device = parallel.device()
    sums = torch.zeros(4, dtype=torch.float64, device=device)
    load = torch.zeros(arch.layers, arch.experts, dtype=torch.long, device=device)
    largest_gap = torch.zeros((), device=device)
    for batch, own in zip(batches, scores, strict=True):
        if batch.is_filler:
            continue
        assert batch.sampler_logprobs is not None and batch.routes is not None
        sums[0] += len(batch.targets)
        sums[1] += own.entropy.sum()
        sums[2] += token_kl(own.logprobs, batch.sampler_logprobs).sum()
        sums[3] += count_flips(batch.routes, own.preferred_routes)
        load += expert_load(own.preferred_routes, arch.experts)
        largest_gap = largest_gap.maximum((own.logprobs - batch.sampler_logprobs).abs().max())

    tokens, entropy, kl, flips = parallel.total(sums).tolist()
    load = parallel.total(load)
    return {
        "policy/entropy": entropy / tokens,
        "mismatch/kl": kl / tokens,
        "mismatch/max_abs": parallel.maximum(largest_gap).item(),
        "router/flip_rate": flips / load.sum().item(),
        "router/load_entropy": load_entropy(load).mean().item(),
    }
