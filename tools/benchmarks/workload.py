"""The benchmark's models and batches. Nothing is downloaded."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, GraniteMoeConfig, OlmoeConfig, PreTrainedTokenizerFast

from moerl.config.loading import load_recipe
from moerl.models.sources import tiny_moe_config

GROUP_SIZE = 8
STOP, WRONG, RIGHT = 0, 1, 2
"""Token ids. A response's first token, `WRONG` or `RIGHT`, decides its reward."""

_SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
_LONGEST_SOLUTION = 256
# Mean and standard deviation of the log of a prompt's and a response's length. GSM8K's are in `_solutions`' tokens.
_LOG_LENGTHS = {
    "gsm8k": ((3.91, 0.37), (4.44, 0.41)),
    "long": ((math.log(16), 0.2), (math.log(400), 0.25)),
    "addition": ((math.log(6.5), 0.0), (math.log(4), 0.1)),
}


@dataclass(frozen=True)
class Size:
    """A model's shape, with the batch and the micro-batches that suit it."""

    config: Any
    groups: int
    """The number of groups in a step."""
    max_tokens: int
    """The most tokens in a micro-batch of moerl's."""
    trl_rows: int = 8
    """The most sequences in a micro-batch of TRL's."""


def granite(layers: int, hidden: int, experts: int, top_k: int, expert_hidden: int, vocab: int) -> Any:
    """The config of a Granite MoE model with this shape."""
    return GraniteMoeConfig(
        architectures=["GraniteMoeForCausalLM"],
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=hidden // 64,
        num_key_value_heads=hidden // 128,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        intermediate_size=expert_hidden,
        vocab_size=vocab,
        tie_word_embeddings=True,
        attention_multiplier=0.125,
        eos_token_id=STOP,
    )


SIZES = {
    "tiny": Size(tiny_moe_config(), groups=4, max_tokens=8192, trl_rows=128),
    "30m": Size(granite(6, 256, 32, 8, 192, 8192), groups=20, max_tokens=2048, trl_rows=4),
    "granite-1b": Size(granite(24, 1024, 32, 8, 512, 49155), groups=40, max_tokens=8192, trl_rows=16),
    # A quarter of its layers, so that both contenders fit one GPU.
    "olmoe": Size(
        OlmoeConfig(num_hidden_layers=4, intermediate_size=1024, eos_token_id=STOP, pad_token_id=None),
        groups=80,
        max_tokens=16384,
        trl_rows=40,
    ),
}


@dataclass(frozen=True)
class Case:
    """One row of the benchmark: the kind of batch, and how it is trained on."""

    lengths: str = "gsm8k"
    """The key of its distribution in `_LOG_LENGTHS`."""
    tied: float = 0.45
    """The share of groups that are tied."""
    updates: int = 4
    sections: dict[str, Any] = field(default_factory=dict)
    """Sections to add to moerl's recipe."""
    trl_case: str | None = None
    """Another case with the same tokens to compute, whose run of TRL serves for this one too."""
    size: str | None = None
    groups: int | None = None


CASES = {
    "main": Case(),
    "no-ties": Case(tied=0.0, trl_case="main"),
    "granite-gsm8k": Case(
        sections=load_recipe("granite-gsm8k", []).model_dump(include={"objective", "router"}), trl_case="main"
    ),
    "long-responses": Case(lengths="long", updates=2, tied=0.5, groups=4),
    "quickstart": Case(lengths="addition", tied=0.0, updates=2, size="tiny", groups=32),
}


@dataclass(frozen=True)
class Group:
    """One prompt and its `GROUP_SIZE` responses."""

    prompt: tuple[int, ...]
    responses: list[list[int]]
    """The token ids of each response, ending with `STOP`."""

    @property
    def is_tied(self) -> bool:
        return len({response[0] for response in self.responses}) == 1


@dataclass(frozen=True)
class Workload:
    """A case's model, and the groups that every step trains on.

    Each contender samples as usual, and then has its draws replaced by these responses.
    """

    case: Case
    size: Size
    model: Path
    groups: list[Group]

    @property
    def prompts(self) -> list[str]:
        return [" ".join(map(str, group.prompt)) for group in self.groups]

    @property
    def max_new_tokens(self) -> int:
        return max(len(response) for group in self.groups for response in group.responses)

    def responses_to(self, prompts: list[tuple[int, ...]]) -> list[list[int]]:
        """The scripted response for each row's prompt. A group's rows must be neighbours."""
        by_prompt = {group.prompt: group.responses for group in self.groups}
        return [by_prompt[prompt][row % GROUP_SIZE] for row, prompt in enumerate(prompts)]


def write_model(size: Size, folder: Path) -> None:
    """Write a model with random weights, and a tokenizer that spells each token as its number."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(size.config, dtype=precision()).save_pretrained(folder)
    torch.cuda.empty_cache()
    tokenizer = Tokenizer(models.WordLevel({"<eos>": STOP} | {str(n): n for n in range(1, size.config.vocab_size)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<eos>").save_pretrained(folder)


def precision() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.is_available() else torch.float32


def draw_groups(case: Case, count: int, vocab: int, solutions: Path | None) -> list[Group]:
    """Choose `count` groups with the case's share of ties, from the first that are tied and the first that are not.

    A case without ties gets the default case's groups with their ties broken, so that both have the same lengths.
    """
    if solutions is not None and case.lengths == "gsm8k":
        candidates = _solutions(solutions, vocab)
    else:
        candidates = _random_groups(case.lengths, 2 * count, vocab)
    tied_share = case.tied or Case.tied
    ties = round(count * tied_share)
    tied = [group for group in candidates if group.is_tied][:ties]
    mixed = [group for group in candidates if not group.is_tied][: count - ties]
    if len(tied) + len(mixed) < count:
        raise ValueError(f"{solutions} has too few problems for {count} groups. Use --synthetic.")
    return mixed + (tied if case.tied else list(map(_untied, tied)))


def _untied(group: Group) -> Group:
    """Break a group's tie by flipping its first response's reward."""
    (first, *rest), *others = group.responses
    return replace(group, responses=[[RIGHT if first == WRONG else WRONG, *rest], *others])


def _solutions(path: Path, vocab: int) -> list[Group]:
    """Read a group for each GSM8K problem: its four model-written solutions twice, with OpenAI's labels as rewards."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    texts = [text for row in rows for text in (row["question"], *(row[solver]["solution"] for solver in _SOLVERS))]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=vocab - 1, show_progress=False))

    def encode(text: str) -> list[int]:
        return [token + 1 for token in tokenizer.encode(text).ids]

    def respond(attempt: dict[str, Any]) -> list[int]:
        first = RIGHT if attempt["is_correct"] else WRONG
        return [first, *encode(attempt["solution"])[1 : _LONGEST_SOLUTION - 1], STOP]

    return [Group(tuple(encode(row["question"])), [respond(row[solver]) for solver in _SOLVERS] * 2) for row in rows]


def _random_groups(lengths: str, count: int, vocab: int) -> list[Group]:
    """Make groups of random tokens, of which every second one is tied."""
    rng, (prompt, response) = np.random.default_rng(0), _LOG_LENGTHS[lengths]

    def tokens(log_length: tuple[float, float]) -> list[int]:
        return rng.integers(1, vocab, size=int(rng.lognormal(*log_length))).tolist()

    return [
        Group(
            tuple(tokens(prompt)),
            [[RIGHT if n % 2 and row % 2 else WRONG, *tokens(response)[2:], STOP] for row in range(GROUP_SIZE)],
        )
        for n in range(count)
    ]
