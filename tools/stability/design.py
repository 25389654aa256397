"""What the study compares, as overrides of the quickstart recipe."""

COMMON = ["rollout.engine=transformers", "rollout.dtype=bfloat16", "cluster.trainer_ranks=1", "eval.every=10"]
COMMON += ["doctor.stop_on_fatal=false"]  # a collapsed run counts too

BASELINE = "GSPO + replay"
ARMS = {
    "GRPO": ["objective.name=grpo", "router.replay=none"],
    "GSPO": ["router.replay=none"],
    BASELINE: [],
    "+ Clip-Cov": ["entropy.clip_cov_fraction=2e-4"],
    "+ freezing": ["router.freeze_after=0"],
    "+ jitter": ["router.jitter=0.01"],
    "+ router KL": ["router.kl_coef=1"],
}

# The harsh regime is the mildest of these in which the pilot's runs end, on average, below where they began.
# The pilot has seeds of its own, and only the two arms that lack every safeguard.
PILOT_SEEDS, PILOT_ARMS = (1000, 1001), ("GRPO", "GSPO")
HARSH_RATES = (1.4e-4, 2e-4, 2.8e-4, 4e-4, 5.6e-4)


def harsh(rate: float) -> list[str]:
    """The overrides of the harsh regime at this learning rate.

    Without the warm-up, Adam's first four updates wreck the model before any safeguard has a say.
    """
    optimizer = [f"optimizer.lr={rate}", "optimizer.schedule=constant", "optimizer.warmup_steps=10"]
    return [*optimizer, "train.updates_per_step=4", "train.steps=80"]
