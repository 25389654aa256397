"""The kinds of block that a model is a list of. Each follows a norm, and adds its output to the residual stream.

`base.Block` says what a kind declares. `attention` and `recurrent` have the kinds that mix tokens, and `feed_forward`
those that work on each token alone. `moerl.backend.build` pairs each kind with its module.
"""

from moerl.models.blocks.attention import Attention, LatentAttention
from moerl.models.blocks.base import Block, Names, require_feature
from moerl.models.blocks.feed_forward import Activation, Gating, Mlp, Moe
from moerl.models.blocks.recurrent import DeltaNet, Mamba

__all__ = [
    "Activation",
    "Attention",
    "Block",
    "DeltaNet",
    "Gating",
    "LatentAttention",
    "Mamba",
    "Mlp",
    "Moe",
    "Names",
    "require_feature",
]
