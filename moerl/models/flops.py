"""The count of FLOPs from which the trainer's model FLOPs utilisation (MFU) is computed."""

import math
from collections import Counter

from moerl.batch import MicroBatch
from moerl.config.schema import Recipe
from moerl.models.decoder import EMBEDDING, HEAD
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight


class FlopCounter:
    """A running count of FLOPs and trained tokens for the whole model, however ranks divide it.

    Only products on tokens that are really computed count: no padding, recomputation or adapter. Of attention only the
    visible pairs count, and of a recurrent block only what a scan by single tokens would do.
    """

    def __init__(self, spec: ModelSpec, recipe: Recipe) -> None:
        self.flops, self.trained_tokens = 0.0, 0
        arch, trained = spec.arch, {entry.name for entry in spec.trained(recipe)}

        def active_elements(entry: Weight) -> float:
            return math.prod(entry.shape) * (arch.top_k / arch.experts if entry.by_expert else 1)

        matrices = [entry for entry in spec.weights if entry.is_matrix and entry.layer is not None]
        head, self._blocks = arch.vocab * arch.hidden, Counter(arch.blocks)
        # Multiply-adds for a token, for a scored token, and for each that mixes tokens.
        self._forward = sum(map(active_elements, matrices)), head, 1
        # The backward pass repeats them for the inputs' gradients, and again for those of trained weights.
        trained_elements = sum(active_elements(entry) for entry in matrices if entry.name in trained)
        head_name = EMBEDDING if arch.tied_embeddings else HEAD
        self._weight_gradients = trained_elements, head if head_name in trained else 0, 1

    def count(self, batch: MicroBatch, with_gradients: bool) -> None:
        """Add a forward pass over `batch`, and `with_gradients` its backward pass too."""
        if batch.is_filler:
            return
        earlier = (0 if parent < 0 else batch.lengths[parent] for parent in batch.parents)
        spans = Counter(zip(batch.lengths, earlier, strict=True))
        mixing = sum(
            copies * repeats * block.mixing_flops(*span)
            for block, copies in self._blocks.items()
            for span, repeats in spans.items()
        )
        sizes = len(batch.tokens), len(batch.scored), mixing
        for size, forward, weight_gradients in zip(sizes, self._forward, self._weight_gradients, strict=True):
            self.flops += 2 * size * (2 * forward + weight_gradients if with_gradients else forward)
        if with_gradients:
            self.trained_tokens += len(batch.tokens)
