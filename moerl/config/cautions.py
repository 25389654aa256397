"""Settings that can run, but are unlikely to do what their author meant."""

from collections.abc import Collection, Iterator

from moerl.config.loading import flatten
from moerl.config.objective import RATIO_KEYS
from moerl.config.schema import Recipe

_READ_BY_SFT = (
    *("run_dir", "seed", "model.", "data.", "sft.", "optimizer.", "parallel.", "lora.", "wandb."),
    *("eval.every", "eval.max_problems", "router.freeze_after", "environment.name", "offload.optimizer"),
    *("checkpoint.every", "checkpoint.keep", "checkpoint.allow_changes", "checkpoint.background"),
    *("train.steps", "train.max_tokens_per_microbatch", "train.recompute", "train.logit_chunk", "train.profile_steps"),
    *("cluster.nodes", "cluster.trainer_ranks", "cluster.max_gpus", "cluster.hang_seconds", "cluster.require_fit"),
)


def cautions(recipe: Recipe) -> Iterator[str]:
    objective, train, freeze_after = recipe.objective, recipe.train, recipe.router.freeze_after
    if objective.kl_in == "reward" and objective.advantage == "zscore":
        yield (
            "With objective.kl_in=reward, z-scoring scales the KL penalty of a tied group up to a full-size "
            "advantage, whatever objective.kl_coef is. objective.advantage=mean or rloo keeps its scale."
        )
    tuned = [key for key in RATIO_KEYS if getattr(objective, key) != objective.preset_value(objective.name, key)]
    if tuned and train.updates_per_step == 1:
        keys = " and ".join(f"objective.{key}" for key in tuned)
        yield f"With train.updates_per_step=1 every ratio is 1, so {keys} can have no effect."
    if recipe.lora.rank and recipe.model.starts_random:
        yield "LoRA leaves the random embeddings and output head as they are, so this model will learn very little."
    if freeze_after is not None and freeze_after >= train.steps:
        yield f"router.freeze_after={freeze_after} comes too late to freeze any of train.steps={train.steps}."
    changed = _changed(recipe)
    if "sft.batch_size" in changed:
        yield "Only `moerl sft` reads sft.batch_size, so it does nothing here."
    if not recipe.data.eval and (keys := ", ".join(key for key in changed if key.startswith("eval."))):
        yield f"data.eval is empty, so these do nothing: {keys}."


def unused_sandbox(recipe: Recipe, rewards: Collection[str]) -> Iterator[str]:
    """`rewards` grade the data sources, which only reading them settles."""
    if "code" in rewards or recipe.environment.name == "python":
        return
    if keys := ", ".join(key for key in _changed(recipe) if key.startswith("sandbox.")):
        yield (
            f"Only the code reward and the Python tool use the sandbox, so these do nothing: {keys}. "
            "Your own functions run outside it."
        )


def unused_by_sft(recipe: Recipe) -> Iterator[str]:
    """One recipe may serve both commands, so these are not errors."""
    if keys := [
        key for key in _changed(recipe) if key not in _READ_BY_SFT and f"{key.split('.')[0]}." not in _READ_BY_SFT
    ]:
        yield f"Only RL reads these keys, so they do nothing here: {', '.join(keys)}."


def _changed(recipe: Recipe) -> list[str]:
    plain = flatten(Recipe(run_dir=recipe.run_dir, model=recipe.model, data=recipe.data))
    return [key for key, value in flatten(recipe).items() if value != plain[key]]
