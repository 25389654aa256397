"""Batches: from a step's sequences to each rank's packed micro-batches.

The collector makes a `TokenSequence` of each segment of an episode, and most episodes have one. `share_prefixes` marks
what a group's sequences can compute together. `divide_step` splits the groups into updates, each update into a
`RankBatch` for each data-parallel rank, and that into `MicroBatch`es.

Shapes: T input tokens, R response tokens, S sequences, L layers with experts, E experts, K experts per token. A whole
update has B episodes, N sequences and M response tokens. U is T with a shared prefix counted once for each sequence.
"""

from moerl.batch.balancing import ExpertSpread
from moerl.batch.division import divide_step, divide_update
from moerl.batch.kept_sets import KeptSets
from moerl.batch.packing import MicroBatch, RankBatch, Stacked, UpdateTotals
from moerl.batch.sequences import TokenSequence, share_prefixes

__all__ = [
    "ExpertSpread",
    "KeptSets",
    "MicroBatch",
    "RankBatch",
    "Stacked",
    "TokenSequence",
    "UpdateTotals",
    "divide_step",
    "divide_update",
    "share_prefixes",
]
