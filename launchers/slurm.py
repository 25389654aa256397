"""A launcher to copy and edit, which submits one job to Slurm through nemo-run:

python launchers/slurm.py RECIPE [KEY=VALUE]...
"""

import sys

from moerl.launchers import submit, train_task, user_facing

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with user_facing():
        # Any field of nemo-run's SlurmExecutor goes here. The recipe's cluster.nodes gives the nodes.
        submit([train_task(sys.argv[1], sys.argv[2:], "slurm", gpus_per_node=8, time="4:00:00")])
