"""Running `moerl verify`'s job, which has the recipe's processes and layout but a run directory of its own."""

import shutil
import tempfile
from pathlib import Path

from moerl.config.schema import Recipe
from moerl.errors import RunError
from moerl.launch.supervisor import supervising
from moerl.runs import files
from moerl.verification.report import Check


def verify(recipe: Recipe) -> list[Check]:
    folder, keep_logs = Path(tempfile.mkdtemp(prefix="moerl-verify-")), False
    try:
        with supervising(recipe.model_copy(update={"run_dir": str(folder)}), task="verify") as supervisor:
            assert supervisor is not None
            supervisor.run_trainer()
        return [Check(**row) for row in files.read_jsonl(supervisor.run.verification)]
    except RunError:
        keep_logs = True  # its message may point into them
        raise
    finally:
        if not keep_logs:
            shutil.rmtree(folder)
