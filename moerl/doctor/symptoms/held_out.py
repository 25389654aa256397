"""The held-out scores disagree with training, or show nothing."""

from moerl.analysis.arms import Measured
from moerl.analysis.comparison import gain
from moerl.doctor.findings import Finding, slower
from moerl.doctor.history import History

_FAR_KL = 0.5


def falling_evaluation(history: History) -> Finding | None:
    if not (fallen := next((change for change in history.changes() if change.fell), None)):
        return None
    metric = "policy/drift_kl" if history["policy/drift_kl"] else "policy/reference_kl"
    onset, kl = fallen.steps[0] + 1, history[metric].around(fallen.steps[1], 1)
    if kl > _FAR_KL:
        return Finding(
            "policy drift",
            "warning",
            onset,
            f"{fallen} {metric} is {kl:.2g}.",
            "The policy has moved far from where it began, and is losing what it knew.",
            "Go back to the best checkpoint, with a KL penalty and a lower rate.",
            [f"objective.kl_coef={max(0.01, 10 * history.recipe.objective.kl_coef):g}", slower(history)],
        )
    return Finding(
        "falling evaluation",
        "warning",
        onset,
        str(fallen),
        "The model overfits its training problems, or the rate is too high.",
        "Keep the best checkpoint, as promotion.validation does. Add problems, or lower the rate.",
        [slower(history)],
    )


def evaluation_format(history: History) -> Finding | None:
    trained = history["reward/extracted"]
    for name in history.names("eval/", "/extracted"):
        held_out = history[f"eval/{name}/extracted"]
        in_training = trained.around(history.step)
        if len(trained) >= 3 and (apart := held_out.trailing(held_out.values < in_training - 0.25)):
            return Finding(
                "format errors in evaluation",
                "warning",
                int(apart.steps[0]),
                f"An answer is found in {in_training:.0%} of training responses, but {apart.values[-1]:.0%} on {name}.",
                "That set's prompts ask for another form of answer, or another reward grades it.",
                "Give both the same instruction, as data.system_prompt does, and the same reward.",
            )
    return None


def unproven_gain(history: History) -> Finding | None:
    """Only of a finished run."""
    run, step = history.run, history.step
    names = [name for name in run.evaluated_sets() if {0, step} <= set(run.evaluated_steps(name))]
    if step < history.recipe.train.steps:
        return None
    gains = {name: gain(*(Measured.read(run.evaluation(name, own)) for own in (0, step))) for name in names}
    results = {name: own for name, own in gains.items() if own and own.problems > 9}
    if not results or any(own.interval[0] > 0 or own.interval[1] < 0 for own in results.values()):
        return None
    return Finding(
        "unproven gain",
        "note",
        step,
        " ".join(
            f"On {name} the gain is {own.difference:+.3f} ({own.interval[0]:+.3f} to {own.interval[1]:+.3f})."
            for name, own in results.items()
        ),
        "The change from step 0 is within the noise, so a rerun may not show it.",
        "Evaluate on more problems or train for longer, and compare several seeds with `moerl compare`.",
    )
