"""A launcher to copy and edit, which runs several seeds and settings as one nemo-run experiment:

python launchers/sweep.py RECIPE [KEY=VALUE]...
"""

import sys

from moerl import load_recipe
from moerl.launchers import submit, train_task, user_facing

SEEDS = [0, 1]
ARMS = {"replay": ["router.replay=rollout"], "free": ["router.replay=none"]}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    recipe, overrides = sys.argv[1], sys.argv[2:]
    with user_facing():
        folder = load_recipe(recipe, overrides).run_dir
        submit(
            # With "slurm" and its options in place of "local", the jobs all run at once.
            train_task(recipe, [*overrides, *arm, f"seed={seed}", f"run_dir={folder}/{name}-{seed}"], "local")
            for name, arm in ARMS.items()
            for seed in SEEDS
        )
