"""The host memory that a step's rollouts take, in the servers, the collector and the ranks.

`tools/rollout_memory.py` measures the collector's and the ranks' part against this estimate.
"""

from moerl.config.schema import Recipe
from moerl.models.architecture import Architecture
from moerl.runtime.job import Placement

PACKED_BYTES = 60
"""A token's seven indices and its log-prob in a micro-batch."""
_COLLECTED_BYTES = 100  # its id as a Python integer, its text and log-prob, and the allocator's waste
_REPLY_BYTES = 500  # an unmeasured allowance for its log-prob as Python objects and as JSON
_SET_REPLY_BYTES, _KEPT_REPLY_BYTES, _TOP_REPLY_BYTES = 300, 60, 200  # the same for a kept set, a member, a top token
_SCATTER_COPIES = 3  # the pickles by which rank 0 hands out the in-process engine's batch


def host_bytes(recipe: Recipe, arch: Architecture, placement: Placement, sequences: int, max_length: int) -> float:
    """The most that the first node holds of steps that have this many sequences of this length."""
    layout, rollout, tokens = placement.layout, recipe.rollout, sequences * max_length
    routes = arch.moe_layers * arch.top_k * (2 if arch.experts > 256 else 1)
    teacher = 12 * recipe.distill.top_k if recipe.distill.teacher else 0
    kept, top = rollout.planned_kept, recipe.mismatch.top_logprobs
    sets = 4 + 4 * kept if kept else 0  # like the routes, packing does not copy them
    collected, packed = _COLLECTED_BYTES + routes + sets + teacher + 8 * top, PACKED_BYTES + teacher + 8 * top
    copies = len(placement.ranks_on(0)) / layout.data  # all ranks with the same tokens have their own
    received, scored = copies * (packed + routes + sets), copies * _snapshot_bytes(recipe, arch, routes, placement)
    ahead = collected * rollout.max_staleness * tokens
    if rollout.engine != "vllm":
        handed_out = received * (1 + _SCATTER_COPIES) if layout.ranks > 1 else routes + sets
        return (collected + packed + handed_out + scored) * tokens + ahead

    # The collector lets go of a step once the ranks have it, and they let go of it before they ask for the next.
    held = (received + max(collected + packed, scored)) * tokens
    # Until its group has ended and its reply is read, a response takes this much more than in the collector.
    under_way = min(sequences * (1 + rollout.max_staleness), len(placement.servers) * placement.concurrency)
    candidates = (_SET_REPLY_BYTES + _KEPT_REPLY_BYTES * kept if kept else 0) + _TOP_REPLY_BYTES * top
    replies = (_REPLY_BYTES + routes + candidates) * max(under_way, rollout.group_size) * max_length
    return held + ahead + replies if rollout.max_staleness else max(held, collected * tokens + replies)


def _snapshot_bytes(recipe: Recipe, arch: Architecture, routes: int, placement: Placement) -> float:
    """What a rank keeps of the old and the initial policy's view of a token."""
    router, updates = recipe.router, recipe.train.updates_per_step
    kept = routes + (4 * arch.moe_layers * arch.top_k if router.shift_coef else 0)
    anchors = 4 * arch.moe_layers * arch.experts if router.kl_coef else 0
    if placement.device == "cuda":  # torch rounds pinned buffers up to a power of two
        anchors *= 2
    return kept * (1 if router.replay == "trainer" or recipe.train.passes > 1 else (updates - 1) / updates) + anchors
