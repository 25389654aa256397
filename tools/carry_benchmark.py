"""Measures the trained tokens a minute on time-shared devices, with and without carrying unfinished responses over.

    python tools/carry_benchmark.py [--steps N] [--staleness N] [--json] [KEY=VALUE]...

Each arm is a whole job on a CPU, with one trainer rank and one vLLM server that sleeps while the rank trains. The
model's responses have log-normal lengths. Both arms have the same problems and seeds, and all their steps count, so
each begins and ends with nothing under way.
"""

import argparse
import copy
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
import yaml
from benchmarks import workload
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from moerl.runs.directory import RunDirectory

MEDIAN, SIGMA, LONGEST = 40, 1.0, 512
"""A response's median length, the standard deviation of its logarithm, and the length at which it is cut off."""
PROBLEMS, PROMPT_TOKENS = 8, 16
_SPELLINGS = 8  # the tokens that can stand at each position of a response
_STRIDE = 8  # the positions that share a chance of stopping
_CERTAIN = 20.0  # a lead in logits that leaves other tokens no chance
_EMBEDDING_SCALE = 1000.0  # so that the random layers' outputs hardly move the logits
MODEL = workload.granite(layers=2, hidden=256, experts=8, top_k=2, expert_hidden=256, vocab=1 + _SPELLINGS * LONGEST)


def write_model(folder: Path) -> None:
    """Write a model that counts its own tokens, and stops at log-normal lengths. Its layers are random.

    Token 1 + 8p + s stands at position p of a response, and a prompt's tokens have position 0. An embedding spells its
    position in two digits, from which the head picks either the next position or the stop token.
    """
    config = copy.deepcopy(MODEL)
    config.tie_word_embeddings = False
    workload.write_model(workload.Size(config, PROBLEMS, LONGEST), folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def digits(positions: torch.Tensor) -> torch.Tensor:
        high, low = F.one_hot(positions // _STRIDE, LONGEST // _STRIDE), F.one_hot(positions % _STRIDE, _STRIDE)
        return torch.cat([high, low], dim=1).float()

    positions = torch.arange(LONGEST).repeat_interleave(_SPELLINGS)
    own = digits(positions)
    noise = F.normalize(torch.randn(len(own), config.hidden_size - own.shape[1]), dim=1) * 4  # spreads the routes
    embedding = torch.cat([own, noise], dim=1)
    model.get_input_embeddings().weight[1:] = _EMBEDDING_SCALE * embedding

    lengths = torch.distributions.Normal(math.log(MEDIAN), SIGMA)
    longer = 1 - lengths.cdf(torch.arange(0, LONGEST + 1, _STRIDE).log())
    goes_on = (longer[1:] / longer[:-1]) ** (1 / _STRIDE)
    head = torch.zeros(config.vocab_size, config.hidden_size)
    head[1:, : own.shape[1]] = _CERTAIN * digits((positions - 1) % LONGEST)
    head[workload.STOP, : len(goes_on)] = 2 * _CERTAIN + math.log(_SPELLINGS) - goes_on.logit()
    model.get_output_embeddings().weight[:] = head * embedding[0].square().mean().sqrt()  # undoes the last norm
    model.save_pretrained(folder)


def write_recipe(folder: Path, steps: int) -> Path:
    """Write the model, the problems and a time-shared recipe into `folder`, and return the recipe's path.

    The reward is a coin toss, so that nearly every group has a gradient.
    """
    write_model(folder / "model")
    prompts = torch.randint(1, 1 + _SPELLINGS, (steps * PROBLEMS, PROMPT_TOKENS)).tolist()
    rows = (json.dumps({"prompt": " ".join(map(str, prompt)), "answer": "1"}) for prompt in prompts)
    (folder / "problems.jsonl").write_text("\n".join(rows))
    recipe = {
        "model": {"path": str(folder / "model")},
        "data": {"train": str(folder / "problems.jsonl")},
        "reward": {"correctness": "exact", "control": "random"},
        "rollout": {"prompts_per_step": PROBLEMS, "group_size": workload.GROUP_SIZE, "max_new_tokens": LONGEST},
        "train": {"steps": steps, "updates_per_step": 2, "max_tokens_per_microbatch": 2 * LONGEST},
        "cluster": {"trainer_ranks": 1},
        "offload": {"trainer": True},
        "checkpoint": {"every": steps},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def measure(job: list[str], run: RunDirectory, staleness: int) -> dict[str, float]:
    """Train the job, and return its pace and the lengths that it trained on."""
    settings = f"run_dir={run.path}", f"rollout.max_staleness={staleness}"
    process = subprocess.run([sys.executable, "-m", "moerl", "train", *job, *settings], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    steps = [row for row in run.read_metrics() if row["step"]]
    rows = [json.loads(line) for step in steps for line in run.rollouts(step["step"]).read_text().splitlines()]
    lengths = [len(row["response_ids"]) for row in rows]
    trained = sum(len(row["response_ids"]) for row in rows if row["advantage"])
    return {
        "trained_tokens_per_minute": 60 * trained / sum(step["time/step"] for step in steps),
        "trained_tokens": trained,
        "mean_length": fmean(lengths),
        "longest": max(lengths),
        "carried_share": fmean(len(row.get("token_versions", [])) > 1 for row in rows),
        "mean_staleness": fmean(step.get("staleness/mean", 0) for step in steps),
        **{f"{part}_seconds": fmean(step[f"time/{part}"] for step in steps) for part in ("collect", "update", "sync")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--staleness", type=int, default=2, help="rollout.max_staleness in the arm that carries over")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("overrides", nargs="*", help="for the recipe of both arms")
    arguments = parser.parse_args()
    if not 0 < arguments.staleness < arguments.steps:
        parser.error("--staleness must be above 0, and below --steps.")
    os.environ.update({"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})
    disable_progress_bar()

    with tempfile.TemporaryDirectory() as folder:
        job = [str(write_recipe(Path(folder), arguments.steps)), *arguments.overrides]
        arms = {
            name: measure(job, RunDirectory(Path(folder, name)), staleness)
            for name, staleness in (("waiting", 0), ("carrying", arguments.staleness))
        }
    speedup = arms["carrying"]["trained_tokens_per_minute"] / arms["waiting"]["trained_tokens_per_minute"]
    if arguments.json:
        print(json.dumps({"speedup": speedup, **arms}, indent=2))
        return
    for name, figures in arms.items():
        parts = ", ".join(f"{part} {figures[f'{part}_seconds']:.2f} s" for part in ("collect", "update", "sync"))
        print(
            f"{name:9}{figures['trained_tokens_per_minute']:7,.0f} trained tokens a minute ({parts}); mean length "
            f"{figures['mean_length']:.1f}, longest {figures['longest']}; {figures['carried_share']:.0%} of responses "
            f"carried over, mean staleness {figures['mean_staleness']:.2f}"
        )
    print(f"Carrying responses over gives {speedup:.2f} times the trained tokens a minute.")


if __name__ == "__main__":
    main()
