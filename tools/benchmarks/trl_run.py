"""TRL's side of the benchmark: `GRPOTrainer` under GSPO.

Everything that costs it time, and that moerl does not do, is turned off.
"""

from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.reward import first_token
from benchmarks.turns import StepTimer
from benchmarks.workload import GROUP_SIZE, STOP, Workload, precision
from moerl.config.objective import PRESETS


def run(workload: Workload, folder: Path, timer: StepTimer) -> None:
    """Train on the workload without end, and report each step to `timer`."""
    sequences, updates = len(workload.groups) * GROUP_SIZE, workload.case.updates
    rows = max(n for n in range(1, workload.size.trl_rows + 1) if sequences // updates % n == 0)
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # autocast; the weights have the precision already
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=1e-6,
        lr_scheduler_type="constant",
        importance_sampling_level="sequence",
        loss_type="grpo",
        epsilon=PRESETS["gspo"]["clip_low"],
        epsilon_high=PRESETS["gspo"]["clip_high"],
        beta=0.0,
        router_aux_loss_coef=0.0,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.max_new_tokens,
        generation_batch_size=sequences,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=sequences // updates // rows,
        max_steps=10**6,
        logging_steps=updates,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

    class EndOfStep(TrainerCallback):
        """A callback that ends the timer's step when TRL logs, which it does after a batch's last update."""

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            timer.end_step(
                train_seconds=timer.step_seconds() - timer.seconds["sample"],
                sample_seconds=timer.seconds["sample"],
                micro_batch_rows=rows,
                response_length=logs["completions/mean_length"],
                grad_norm=logs["grad_norm"],
            )

    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=precision(), experts_implementation="grouped_mm")
    _script_the_sampler(model, workload)
    trainer = GRPOTrainer(
        model,
        first_token,
        config,
        Dataset.from_dict({"prompt": workload.prompts}),
        processing_class=AutoTokenizer.from_pretrained(workload.model, padding_side="left"),
        callbacks=[EndOfStep()],
    )
    for name in ("_generate", "_calculate_rewards"):
        setattr(trainer, name, timer.timing("sample", getattr(trainer, name)))
    trainer.train()


def _script_the_sampler(model: Any, workload: Workload) -> None:
    """Make the model do all the work of generating, and then choose the workload's tokens."""
    generate = model.generate

    def scripted(input_ids: Tensor, **options: Any) -> Any:
        responses = workload.responses_to(
            [tuple(token for token in row if token != STOP) for row in input_ids.tolist()]
        )
        script = pad_sequence(list(map(torch.tensor, responses)), True, STOP).to(input_ids.device)

        def only_the_scripted(so_far: Tensor, logits: Tensor) -> Tensor:
            return logits.fill_(-torch.inf).scatter_(1, script[:, so_far.shape[1] - input_ids.shape[1], None], 0)

        return generate(input_ids=input_ids, logits_processor=LogitsProcessorList([only_the_scripted]), **options)

    model.generate = scripted
