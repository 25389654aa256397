"""Metrics of the policy that a step began with, and of how far its routes then moved."""

import math

import torch
from torch import Tensor

from moerl.backend.trainer import Scores
from moerl.config.schema import Recipe
from moerl.data.batch import MicroBatch
from moerl.objectives.mismatch import correction_weights, token_kl
from moerl.routing import statistics
from moerl.training.tally import Tally

_LOW_QUANTILE = 0.05


def observe_old_policy(tally: Tally, batch: MicroBatch, scores: Scores, recipe: Recipe) -> None:
    if batch.is_filler:
        return
    assert batch.sampler_logprobs is not None and batch.routes is not None
    logprobs, routers = scores.logprobs.detach(), scores.routers
    log_rho = (logprobs - batch.sampler_logprobs).double()
    weights, corrected = correction_weights(logprobs, batch, recipe.mismatch)
    weights = log_rho.exp() if recipe.mismatch.correction == "none" else weights.double()
    tally.average("policy/entropy", scores.entropy)
    tally.average("mismatch/kl", token_kl(logprobs, batch.sampler_logprobs))
    tally.average("mismatch/mean_ratio", log_rho.exp())
    tally.average("mismatch/outliers", log_rho.abs() > math.log(2))
    tally.average("mismatch/corrected", corrected)
    tally.average("weight", weights)
    tally.average("squared weight", weights.square())
    tally.peak("mismatch/max_abs", log_rho.abs().max())
    if not routers.logits.numel():  # a dense model
        return

    preferred = routers.preferred[batch.reads]
    tally.add("load", statistics.expert_load(preferred, routers.logits.shape[-1]))
    tally.add("flips", statistics.count_flips(batch.routes[batch.reads], preferred))
    tally.add("margins", statistics.margin_histogram(routers.margin[batch.reads]))
    if recipe.router.jitter:
        tally.average("router/jitter", routers.jitter[batch.reads])


def observe_movement(tally: Tally, batch: MicroBatch, old_routes: Tensor, scores: Scores) -> None:
    tally.add("update flips", statistics.count_flips(old_routes[batch.reads], scores.routers.preferred[batch.reads]))
    tally.add("update choices", torch.tensor(len(batch.reads) * old_routes.shape[2]))


def summarise(whole: Tally, updates: int) -> tuple[dict[str, float], dict[str, Tensor]]:
    """Metrics, and router statistics by layer, from a tally over all ranks."""
    metrics = whole.means() | {name: value.item() for name, value in whole.peaks.items()}
    metrics |= {name: total.item() / updates for name, total in whole.sums.items() if name.endswith("loss")}
    metrics |= {name: int(count) for name, count in whole.sums.items() if name.startswith("entropy/")}
    weight, squared = metrics.pop("weight"), metrics.pop("squared weight")
    metrics["mismatch/ess"] = weight * weight / squared if squared else 0.0

    if (load := whole.sums.get("load")) is None:
        return metrics, {}
    layers = statistics.describe_load(load) | {
        "flip_rate": whole.sums["flips"] / load.sum(-1),
        "low_margin": statistics.margin_quantile(whole.sums["margins"], _LOW_QUANTILE),
    }
    if "update flips" in whole.sums:
        layers["update_flip_rate"] = whole.sums["update flips"] / whole.sums["update choices"]
    return metrics | summarise_layers(layers), layers | {"load": load.int()}


def summarise_layers(layers: dict[str, Tensor]) -> dict[str, float]:
    return {
        f"router/{name}": (values.max() if name == "peak_load" else values.mean()).item()
        for name, values in layers.items()
    }
