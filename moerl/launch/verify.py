from moerl.config.schema import Recipe
from moerl.launch.supervisor import supervising_aside
from moerl.runs import files
from moerl.verification.report import Check


def verify(recipe: Recipe) -> list[Check]:
    with supervising_aside(recipe, "verify") as supervisor:
        supervisor.run_trainer()
        return [Check(**row) for row in files.read_jsonl(supervisor.run.verification)]
