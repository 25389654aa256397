"""The count of a model's FLOPs, from which its utilisation (MFU) is computed and a step's time is estimated."""

import math
from collections import Counter

from moerl.batch import MicroBatch
from moerl.config.schema import Recipe
from moerl.models.decoder import EMBEDDING, HEAD
from moerl.models.spec import ModelSpec


class ModelFlops:
    """The FLOPs of a pass through the whole model, however ranks divide it.

    Only products on tokens that are really computed count: no padding, recomputation or adapter. Of attention only the
    visible pairs count, and of a recurrent block only what a scan by single tokens would do.
    """

    def __init__(self, spec: ModelSpec, recipe: Recipe) -> None:
        arch, trained = spec.arch, {entry.name for entry in spec.trained(recipe)}
        self.by_block = [0.0] * len(arch.blocks)
        """The multiply-adds of a token with each block's weights."""
        self.head, self._trained = arch.vocab * arch.hidden, 0.0
        for entry in spec.weights:
            if entry.is_matrix and entry.block is not None:
                active = math.prod(entry.shape) * (arch.top_k / arch.experts if entry.by_expert else 1)
                self.by_block[entry.block] += active
                self._trained += active if entry.name in trained else 0
        self._trained_head = self.head if (EMBEDDING if arch.tied_embeddings else HEAD) in trained else 0
        self._blocks = Counter(arch.blocks)

    def mixing(self, tokens: int, earlier: int) -> float:
        """The multiply-adds that mix a run of `tokens` with each other and with `earlier` ones, in all blocks."""
        return sum(copies * block.mixing_flops(tokens, earlier) for block, copies in self._blocks.items())

    def of_pass(self, tokens: float, scored: float, mixing: float, with_gradients: bool) -> float:
        """A forward pass over `tokens`, of which `scored` reach the head, and `with_gradients` its backward pass."""
        forward = tokens * sum(self.by_block) + scored * self.head + mixing
        if not with_gradients:
            return 2 * forward
        # The backward pass repeats the products for the inputs' gradients, and again for those of trained weights.
        return 2 * (2 * forward + tokens * self._trained + scored * self._trained_head + mixing)


class FlopCounter:
    """A running count of `ModelFlops` and of trained tokens."""

    def __init__(self, spec: ModelSpec, recipe: Recipe) -> None:
        self.flops, self.trained_tokens, self._model = 0.0, 0, ModelFlops(spec, recipe)

    def count(self, batch: MicroBatch, with_gradients: bool) -> None:
        """Add a forward pass over `batch`, and `with_gradients` its backward pass too."""
        if batch.is_filler:
            return
        earlier = (0 if parent < 0 else batch.lengths[parent] for parent in batch.parents)
        spans = Counter(zip(batch.lengths, earlier, strict=True))
        mixing = sum(repeats * self._model.mixing(*span) for span, repeats in spans.items())
        self.flops += self._model.of_pass(len(batch.tokens), len(batch.scored), mixing, with_gradients)
        if with_gradients:
            self.trained_tokens += len(batch.tokens)
