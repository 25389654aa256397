"""A launcher that runs the whole job, vLLM included, under your own torchrun:

torchrun --nproc-per-node 2 launchers/train.py RECIPE [KEY=VALUE]...
"""

import sys

from moerl import load_recipe
from moerl.launchers import train_under_torchrun, user_facing

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with user_facing():
        train_under_torchrun(load_recipe(sys.argv[1], sys.argv[2:]))
