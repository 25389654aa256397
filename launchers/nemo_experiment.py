"""The job as a nemo-run experiment, to copy and extend:

python launchers/nemo_experiment.py RECIPE [KEY=VALUE]...
"""

import sys

import nemo_run

from moerl.cli.common import user_facing
from moerl.launch.nemo import require_success, train_script

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    task = nemo_run.Script(inline=train_script(sys.argv[1], sys.argv[2:]))
    with nemo_run.Experiment("moerl") as experiment:
        experiment.add(task, executor=nemo_run.LocalExecutor(), name="train", tail_logs=True)
        experiment.run(sequential=True, tail_logs=True)
    with user_facing():
        require_success(experiment)  # nemo-run alone exits with 0 after a failed task
