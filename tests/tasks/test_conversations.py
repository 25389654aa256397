"""`moerl sft` on a conversation whose past the template rewrites."""

import shutil

import pytest
import torch

from moerl.runs import files
from tests.support.jobs import ONE_RANK
from tests.support.models import make_tokenizer
from tests.support.oracle import Oracle

FORGETFUL = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def test_every_reply_is_scored_once_after_what_a_server_would_show(ranks, tiny_job, tiny_model, tmp_path):
    job, tokenizer, model = tiny_job(), make_tokenizer(FORGETFUL), shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer.save_pretrained(model)
    chat = ["2+2", "<think>a</think>4", "and 3?", "7", "sure?", "<think>b</think>yes"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(chat)]
    files.write_jsonl(job.folder / "data.jsonl", [{"messages": messages}])
    job.train_on(ranks(1), ONE_RANK, f"model.path={model}", "sft.batch_size=1", "train.steps=3", task="sft")

    oracle, logprobs = Oracle(model), []
    for turn in (1, 3, 5):
        before = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"]
        logprobs.append(oracle.logprobs(before, whole[len(before) :]))
    metrics, expected = job.timeless_metrics(), torch.cat(logprobs)
    assert metrics[1]["sft/tokens"] == len(expected)
    losses = [metrics[0]["eval/held/loss"], metrics[1]["sft/loss"]]
    assert losses == pytest.approx([-expected.mean().item()] * 2, rel=1e-5)
