"""Counting the arithmetic that a model's passes need."""

import math

from moerl.batch import MicroBatch
from moerl.config.schema import Recipe
from moerl.models.decoder import EMBEDDING, HEAD
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight


class Work:
    """Running totals for the whole model, however ranks divide it.

    Only matmuls on tokens that are really computed count: no padding, recomputation or adapter, and of attention
    only the pairs that are visible.
    """

    def __init__(self, spec: ModelSpec, recipe: Recipe) -> None:
        self.flops, self.trained_tokens = 0.0, 0
        arch, trained = spec.arch, {entry.name for entry in spec.trained(recipe)}

        def active(entry: Weight) -> float:
            return math.prod(entry.shape) * (arch.top_k / arch.experts if entry.by_expert else 1)

        matrices = [entry for entry in spec.weights if len(entry.shape) > 1 and entry.layer is not None]
        head, values = arch.vocab * arch.hidden, arch.latent.value_dim if arch.latent else arch.head_dim
        # Multiply-adds for a token, for a scored token, and for a query with a key.
        self._forward = sum(map(active, matrices)), head, arch.layers * arch.heads * (arch.head_dim + values)
        # The backward pass repeats them for the inputs' gradients, and again for those of trained weights.
        self._again = (
            sum(active(entry) for entry in matrices if entry.name in trained),
            head * ((EMBEDDING if arch.tied_embeddings else HEAD) in trained),
            self._forward[2],
        )

    def count(self, batch: MicroBatch, with_gradients: bool) -> None:
        if batch.is_filler:
            return
        pairs = sum(length * (length + 1) // 2 for length in batch.lengths)
        pairs += sum(map(math.prod, zip(batch.continuations, batch.lengths, strict=False)))
        sizes = len(batch.tokens), len(batch.scored), pairs
        for size, forward, again in zip(sizes, self._forward, self._again, strict=True):
            self.flops += 2 * size * (2 * forward + again if with_gradients else forward)
        self.trained_tokens += len(batch.tokens) * with_gradients
