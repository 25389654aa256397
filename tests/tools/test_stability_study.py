from moerl.config.loading import load_recipe
from tests.support.jobs import ROOT


def test_every_arm_is_a_valid_recipe_of_its_own_in_both_regimes():
    from stability import design

    recipes = [
        load_recipe("quickstart", [*design.COMMON, *regime, *arm]).model_dump_json()
        for regime in ([], design.harsh(design.HARSH_RATES[0]))
        for arm in design.ARMS.values()
    ]
    assert len(set(recipes)) == 14


def test_holms_correction_stops_at_the_first_failure():
    from stability.summary import survives_holm

    assert survives_holm([0.04, 0.001, 0.016, 0.03]) == [False, True, True, False]


def test_the_page_marks_only_differences_that_hold_across_paired_seeds(tmp_path):
    from stability import design, summary

    def run(gain, seed):
        rewards = [0.5] * 10 + [0.5 - seed / 10] * 10
        rows = [
            {"step": step, "reward/mean": reward, "policy/entropy": 1.0, "router/drift": 0.5}
            for step, reward in enumerate(rewards, start=1)
        ]
        return [{"step": 0, "eval/addition/accuracy": 0.3}, *rows, {"step": 21, "eval/addition/accuracy": 0.3 + gain}]

    gains = {design.BASELINE: [0.1, 0.2, 0.3], "steady": [0.111, 0.21, 0.309], "lucky": [0.5, 0.1, 0.3]}
    results = {
        "default": {arm: [run(gain, seed) for seed, gain in enumerate(by_seed)] for arm, by_seed in gains.items()}
    }
    page = tmp_path / "page.md"
    (published,) = (text for path in ROOT.glob("docs/*.md") if summary._BEGIN in (text := path.read_text()))
    page.write_text(published)
    summary.rewrite_page(page, results, {1e-4: -0.1})
    summary.draw(tmp_path / "figure.png", results)

    text = page.read_text()
    assert "| steady | **0.210 ± 0.246** | +0.010 ± 0.002 | 0.100 ± 0.248 |" in text  # t(0.975, 2) = 4.303
    assert "| lucky | 0.300 ± 0.497 |" in text and "| + jitter |" not in text
    assert text.startswith("# ") and (tmp_path / "figure.png").stat().st_size > 10_000
