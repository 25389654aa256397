"""What each node checks of its own machine, before it starts any of a job's processes."""

import torch

from moerl import machine, vendors
from moerl.config.job import Placement
from moerl.config.schema import Recipe
from moerl.launch.extras import require_extra


def require_software(recipe: Recipe) -> None:
    """It comes before the job is placed, because a driver that torch cannot use would place it on the CPU."""
    machine.require_usable_machine()
    if recipe.model.backend == "te" and torch.cuda.is_available():  # without a GPU, placing the job refuses it
        require_extra("te", "set model.backend=torch")
        vendors.require_loadable()


def require_room_for_processes(placement: Placement, node: int, has_teacher: bool) -> None:
    gpus = [*range(placement.layout.ranks), *placement.server_cards, *[placement.teacher_gpu] * has_teacher]
    machine.require_compute_mode(gpu % placement.cards_per_node for gpu in gpus if placement.node_of(gpu) == node)
