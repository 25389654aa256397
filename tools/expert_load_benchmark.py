"""Counts how evenly eight expert-parallel ranks are loaded, on made-up routes of Qwen3-30B-A3B's shape.

    python tools/expert_load_benchmark.py [--prompts 64] [--skew 0.35] [--problem-skew 0.5]

The logarithm of an expert's popularity varies by `skew` over all problems, and by `problem-skew` more in each one. A
layer takes as long as its busiest rank, so the figure is that rank's rows over the mean, in all layers and rounds of
one update. No order of the sequences can beat the bound, which is the figure if the whole update were one round.
"""

import argparse

import numpy as np
from made_up_server import EXPERTS, LAYERS, PROMPT_TOKENS, skewed_routes

from moerl.batch import ExpertSpread, RankBatch, TokenSequence, divide_update

_SPREAD = ExpertSpread(EXPERTS, ranks=8, batches=8)
_GROUP_SIZE, _LONGEST, _PATTERNS = 16, 4096, 512


def busiest_over_mean(loads: np.ndarray) -> float:
    return loads.max(-1).sum() / loads.mean(-1).sum()


def by_round(rank_batches: list[RankBatch]) -> tuple[np.ndarray, np.ndarray]:
    """The [rounds, L, ranks] rows that the experts get, and the [rounds, ranks] tokens that attention does."""
    rounds = list(zip(*(each.micro_batches for each in rank_batches), strict=True))
    loads = [sum(_SPREAD.load(batch) for batch in batches if not batch.is_filler) for batches in rounds]
    return np.array(loads), np.array([[len(batch.tokens) for batch in batches] for batches in rounds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--skew", type=float, default=0.35)
    parser.add_argument("--problem-skew", type=float, default=0.5)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    common, budget = random.normal(0, arguments.skew, (LAYERS, EXPERTS)), PROMPT_TOKENS + _LONGEST
    by_problem = [
        skewed_routes(random, _PATTERNS, random.normal(common, arguments.problem_skew))[
            random.choice(_PATTERNS, budget)
        ]
        for _ in range(arguments.prompts)
    ]
    shape = arguments.prompts, _GROUP_SIZE
    for name, lengths in {
        "Every response at the limit": np.full(shape, _LONGEST),
        "Log-normal lengths": random.lognormal(np.log(_LONGEST / 3), 0.8, shape).clip(1, _LONGEST).astype(int),
    }.items():
        sequences = [
            TokenSequence([0] * PROMPT_TOKENS, [0] * length, routes=routes[: PROMPT_TOKENS + length - 1], group=group)
            for group, routes in enumerate(by_problem)
            for length in lengths[group]
        ]
        print(f"{name}:")
        for order, spread in (("by size", None), ("by routes", _SPREAD)):
            loads, tokens = by_round(divide_update(sequences, _SPREAD.batches, budget, True, spread=spread))
            print(f"  dealt {order}: experts {busiest_over_mean(loads):.3f}, tokens {busiest_over_mean(tokens):.3f}")
        print(f"  bound: experts {busiest_over_mean(loads.sum(0)):.3f}")


if __name__ == "__main__":
    main()
