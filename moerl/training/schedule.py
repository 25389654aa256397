import math

from moerl.config.schema import Recipe


def learning_rates(recipe: Recipe, step: int, per_step: int | None = None) -> list[float]:
    """The rate of each update of `step`, which counts from 1. There is no scheduler state to save."""
    config, per_step = recipe.optimizer, per_step or recipe.train.updates_per_step
    warmup, total = config.warmup_steps * per_step, recipe.train.steps * per_step

    def rate(update: int) -> float:
        if update <= warmup:
            return config.lr * update / warmup
        if config.schedule == "constant":
            return config.lr
        done = (update - 1 - warmup) / (total - warmup)
        return config.min_lr + (config.lr - config.min_lr) * (1 + math.cos(math.pi * done)) / 2

    return [rate((step - 1) * per_step + update) for update in range(1, per_step + 1)]
