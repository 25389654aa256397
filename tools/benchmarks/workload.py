"""The benchmark's models and batches. Nothing is downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import GraniteMoeConfig

from moerl.config.schema import Recipe
from moerl.data.batch import Sequence
from moerl.objectives.advantages import group_advantages

UPDATES = 2
_SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
# Mean and standard deviation of the log of GSM8K's lengths, in the tokens of `gsm8k_groups`.
_LOG_PROMPT, _LOG_RESPONSE = (3.91, 0.37), (4.44, 0.41)


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    experts: int
    top_k: int
    expert_hidden: int
    vocab: int
    groups: int
    max_tokens: int


SIZES = {
    "tiny": Size(layers=2, hidden=128, experts=8, top_k=2, expert_hidden=32, vocab=4096, groups=4, max_tokens=1024),
    "30m": Size(layers=6, hidden=256, experts=32, top_k=8, expert_hidden=192, vocab=8192, groups=8, max_tokens=2048),
    "granite-1b": Size(
        layers=24, hidden=1024, experts=32, top_k=8, expert_hidden=512, vocab=49155, groups=128, max_tokens=4096
    ),
}


def describe(size: Size, folder: Path) -> Recipe:
    """Write a GraniteMoe config to `folder`, and return a recipe that draws its weights."""
    GraniteMoeConfig(
        num_hidden_layers=size.layers,
        hidden_size=size.hidden,
        num_attention_heads=size.hidden // 64,
        num_key_value_heads=size.hidden // 128,
        num_local_experts=size.experts,
        num_experts_per_tok=size.top_k,
        intermediate_size=size.expert_hidden,
        vocab_size=size.vocab,
        tie_word_embeddings=True,
        attention_multiplier=0.125,
    ).save_pretrained(folder)
    return Recipe.model_validate(
        {
            "run_dir": str(folder),
            "model": {"path": str(folder), "init": "random"},
            "data": {"train": "builtin:addition"},
            "objective": {"clip_low": 0.04, "clip_high": 0.04},  # so that rounding cannot decide what is clipped
            "train": {"updates_per_step": UPDATES, "max_tokens_per_microbatch": size.max_tokens},
        }
    )


def gsm8k_groups(size: Size, solutions: Path) -> list[list[Sequence]]:
    """The first problems, each with its four model-written solutions and OpenAI's labels as rewards."""
    rows = [json.loads(line) for line in solutions.read_text().splitlines()]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    texts = [text for row in rows for text in (row["question"], *(row[solver]["solution"] for solver in _SOLVERS))]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size.vocab, show_progress=False))
    return [
        _group(
            tokenizer.encode(row["question"]).ids,
            [[*tokenizer.encode(row[solver]["solution"]).ids, 0] for solver in _SOLVERS],
            [float(row[solver]["is_correct"]) for solver in _SOLVERS],
        )
        for row in rows[: size.groups]
    ]


def synthetic_groups(size: Size) -> list[list[Sequence]]:
    rng = np.random.default_rng(0)

    def tokens(log_length: tuple[float, float]) -> list[int]:
        return rng.integers(size.vocab, size=min(int(rng.lognormal(*log_length)), 500)).tolist()

    return [
        _group(tokens(_LOG_PROMPT), [tokens(_LOG_RESPONSE) for _ in _SOLVERS], rng.integers(2, size=4).tolist())
        for _ in range(size.groups)
    ]


def _group(prompt: list[int], responses: list[list[int]], rewards: list[float]) -> list[Sequence]:
    advantages = group_advantages(rewards, [0] * len(rewards), "zscore")
    return [Sequence(prompt, response, advantage) for response, advantage in zip(responses, advantages, strict=True)]
