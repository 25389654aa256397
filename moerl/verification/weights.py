"""Whether another copy of the model holds the trainer's weights, judged from fingerprints."""

import re
from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from moerl.fingerprints import Fingerprints, fingerprints
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.verification.report import Check

_TOLERANCE = 1e-10  # the same values, summed in float64 in another order


def expected_fingerprints(
    spec: ModelSpec, weights: Iterable[tuple[Weight, Tensor]], rounding: Callable[[Tensor], Tensor] | None
) -> list[Fingerprints]:
    """Of what a sampler holds once it has been sent these. A quantised one applies `rounding` to some."""
    rounded = spec.quantised_names()
    return [
        fingerprints(
            entry.in_memory.split(whole).items(), None if rounded.isdisjoint(entry.in_memory.shapes) else rounding
        )
        for entry, whole in weights
    ]


def check_weights(
    stage: str, holder: str, held: Fingerprints, expected: list[Fingerprints], earlier: list[Fingerprints] | None = None
) -> Check:
    """Each of `expected` is one trainer parameter, by transformers' names. `earlier` is the sync before."""
    errors = [_compare(parts, held)[0] for parts in expected]
    wrong = [index for index, error in enumerate(errors) if not error <= _TOLERANCE]
    figures: dict[str, float] = {"tensors": len(expected), "differing": len(wrong)}
    if not wrong:
        return Check(stage, "weights", f"all {len(expected)} tensors compared are the trainer's", figures)

    worst = expected[max(wrong, key=errors.__getitem__)]
    name, (_, wanted, found) = " + ".join(worst), _compare(worst, held)
    count = f"{len(wrong)} of {len(expected)} tensors"
    if earlier and all(_compare(earlier[index], held)[0] <= _TOLERANCE for index in wrong):
        fault = f"the weight sync was skipped: {holder} still holds its previous values in {count}, such as {name}"
    elif len(wanted) > 1 and _error(np.sort(wanted), np.sort(found)) <= _TOLERANCE:
        *others, last = np.flatnonzero(np.abs(found - wanted) > _TOLERANCE * wanted).tolist()
        fault = f"experts {', '.join(map(str, others))} and {last} are swapped in {name}, as {holder} holds it"
    else:
        fault = f"{holder} does not hold the trainer's weights: {count} differ, most of all {name}"
    return Check(stage, "weights", f"{count} differ; worst: {name}", figures, fault)


def _compare(parts: Fingerprints, held: Fingerprints) -> tuple[float, np.ndarray, np.ndarray]:
    """The relative error, the expected fingerprint, and the held one that stands for it."""
    if parts.keys() <= held.keys():
        wanted, found = (np.concatenate([source[name] for name in parts]) for source in (parts, held))
        candidates = [found] if len(found) == len(wanted) else []
    else:  # vLLM fuses and renames tensors, so take the closest one in the same layer
        wanted, layer = np.sum(list(parts.values()), axis=0), _layer(next(iter(parts)))
        candidates = [np.array(own) for name, own in held.items() if _layer(name) == layer and len(own) == len(wanted)]
    found = min(candidates, key=lambda own: _error(np.sort(wanted), np.sort(own)), default=np.zeros_like(wanted))
    return _error(wanted, found), wanted, found


def _error(wanted: np.ndarray, found: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(found - wanted) / np.maximum(wanted, 1e-30), nan=np.inf).max())


def _layer(name: str) -> list[str]:
    return re.findall(r"\.layers\.(\d+)\.", name)
