"""Whatever the command and the mistake: status 2, one message, no traceback, and no file changed."""

import gzip
import json
import os
import resource
import shlex
import shutil
import socket
import sys

import pytest

from tests.support.jobs import TinyJob
from tests.support.ranks import process_context

pytestmark = pytest.mark.integration

MEMORY_BYTES, SECONDS = 3 * 2**30, 60
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40))
ROW = '{"prompt": "a", "answer": 1, "response": "b"}\n'
FILES = {
    "empty.yaml": "",
    "twice.yaml": "seed: 1\nseed: 2\n",
    "respelt.yaml": "train: {steps: 8}\ntrain.steps: 9\n",
    "tabs.yaml": "train:\n\tsteps: 1\n",
    "binary.yaml": b"\xff\xfe\x00\xd8",
    "code.yaml": "seed: !!python/object/apply:os.mkdir [ran]\n",
    "tag.yaml": "seed: !!bool maybe\n",
    "bomb.yaml": BOMB,
    "merges.yaml": MERGE_BOMB,
    "itself.yaml": "data: &a {train: [*a]}\n",
    "deep.yaml": "seed: " + "[" * 100_000,
    "long.yaml": "#" * 2**21,
    "ping.yaml": "extends: pong.yaml\n",
    "pong.yaml": "extends: ping.yaml\n",
    **{f"chain/{n}.yaml": f"extends: {n + 1}.yaml\n" for n in range(40)},
    "empty.jsonl": "",
    "broken.jsonl": ROW + '{"prompt": "a"\n',
    "list.jsonl": ROW + "[1]\n",
    "unnamed.jsonl": '{"text": "a"}\n',
    "latin.jsonl": b'{"prompt": "caf\xe9", "answer": 1}\n',
    "deep.jsonl": '{"prompt": "a", "answer": ' + "[" * 500 + "]" * 500 + "}\n",
    "deeper.jsonl": '{"prompt": ' + "[" * 10**6 + "\n",
    "long.jsonl": json.dumps({"prompt": "a " * 2**21, "answer": 1}),
    "long_response.jsonl": json.dumps({"answer": 1, "response": "a " * 2**21}),
    "bomb.jsonl.gz": gzip.compress(b"a" * 2**24) * 300,  # 5 GB on one line
    "cut.jsonl.gz": gzip.compress(ROW.encode() * 99)[:-20],
    "scrambled.jsonl.gz": gzip.compress(ROW.encode())[:10] + b"\xff" * 40,
    "ragged.csv": "prompt,answer\na,1,2\n",
    "fake.parquet": "PAR1",
    "crashes.py": "def score(**arguments): return arguments['missing']",
    "typo.py": "def score(:",
    "site/manifest.json": '{"name": "my web app"}',
    "site/config.yaml": "mine: true\n",
    "future/manifest.json": '{"format_version": 2, "packages": {}}',
    "future/config.yaml": "new: key\n",
    "future/metrics.jsonl": '{"step": 1}\n',
    "torn/metrics.jsonl": '{"step": 1, "reward/mean": 1}\n{"ste\n',
    "scores.jsonl": '{"problem_id": 1, "correctness": "high"}\n',
}
# Copies of the tiny model, each with one file replaced.
MODELS = {
    "cut": ("model.safetensors", lambda content: content[:-9]),
    "garbled": ("config.json", lambda content: content[:-9]),
    "falcon": ("config.json", lambda content: content.replace(b'"qwen3_moe"', b'"falcon"')),
    "resized": ("config.json", lambda content: content.replace(b'"hidden_size": 64', b'"hidden_size": 32')),
    "mute": ("tokenizer.json", lambda content: content[:99]),
}
JOB = "recipe.yaml train.max_tokens_per_microbatch=999"
CASES = {
    "train absent.yaml": "There is no recipe file",
    f"train {'x' * 300}": "There is no recipe file",
    "train empty.yaml": "a recipe is a mapping",
    "sft twice.yaml": "twice.yaml:2: the key 'seed' is already set",
    "train respelt.yaml": "train.steps is set both",
    "train quickstart train.steps=0100": "in base 8 or 60",
    "plan tabs.yaml": "tabs.yaml:2",
    "verify binary.yaml": "cannot be read as UTF-8",
    "train code.yaml": "could not determine a constructor",
    "train tag.yaml": "not valid YAML",
    "train bomb.yaml": "with its aliases written out",
    "audit merges.yaml": "with its aliases written out",
    "eval itself.yaml": "inside its own anchor",
    "serve deep.yaml": "nested more than 64 deep",
    "launch long.yaml": "at most 1,048,576 characters",
    "train ping.yaml": "Break the cycle",
    "train chain/0.yaml": "more than 32 files",
    f"train {JOB} train.stps=1": "Did you mean 'train.steps'",
    f"sft {JOB} train.steps=many": "valid integer",
    f"plan {JOB} optimizer.lr=.nan": "finite number",
    f"eval {JOB} steps": "is not an override",
    f"train {JOB} data.chat_template_kwargs{'.a' * 2000}=1": "nested more than 64 deep",
    f"train {JOB} checkpoint.allow_changes=[lr]": "not a key such as",
    f"train {JOB} train.max_tokens_per_microbatch=60": "data.jsonl:5: 49 prompt tokens and up to 12",
    f"train {JOB} rollout.max_new_tokens=600": "exceed the model's 512 positions",
    f"train {JOB} model.freeze=[nothing]": "matches no parameter",
    f"train {JOB} parallel.expert=3": "layouts for 2 trainer ranks:\n  parallel.expert=2 ",
    f"train {JOB} cluster.trainer_ranks=1000000000000": "cluster.trainer_ranks",
    f"train {JOB} rollout.prompts_per_step=1000000000000": "It does not fit",
    f"train {JOB} lora.rank=2 warm_start.max_updates=1 objective.kl_coef=1": "would move the policy from its reference",
    f"train {JOB} rollout.kv_cache_gib=1e-9": "to hold one sequence",
    f"train {JOB} rollout.quantization=fp8": "no vLLM kernels on a CPU",
    f"train {JOB} data.train=absent.jsonl": "absent.jsonl: No such file",
    f"train {JOB} data.train=builtin:chess": "no task 'builtin:chess'",
    f"train {JOB} data.train=empty.jsonl": "there are no rows",
    f"sft {JOB} data.train=broken.jsonl": "broken.jsonl:2: not valid JSON",
    f"score {JOB.replace(' ', ' list.jsonl ')}": "list.jsonl:2: a row must be a JSON object",
    f"audit {JOB} data.train=unnamed.jsonl": "a row needs 'prompt'",
    f"sft {JOB} data.train=latin.jsonl": "neither UTF-8 nor UTF-16",
    f"sft {JOB} data.train=deep.jsonl": "nested more than 64 deep",
    f"sft {JOB} data.train=deeper.jsonl": "deeper.jsonl:1: not valid JSON",
    f"sft {JOB} data.train=long.jsonl": "may have at most 2,097,152",
    "score quickstart long_response.jsonl": "the response has 4,194,304 characters",
    f"sft {JOB} data.train=bomb.jsonl.gz": "a line may have at most",
    f"sft {JOB} data.train=cut.jsonl.gz": "cut.jsonl.gz: Compressed file ended",
    f"sft {JOB} data.train=scrambled.jsonl.gz": "scrambled.jsonl.gz: Error -3",
    f"sft {JOB} data.train=ragged.csv": "ragged.csv:2",
    f"sft {JOB} data.train=fake.parquet": "not a readable Parquet file",
    f"train {JOB} reward.correctness=crashes.py:score": "KeyError: 'missing'",
    f"train {JOB} reward.correctness=typo.py:score": "SyntaxError",
    f"train {JOB} objective.name=reward.py:compute_score": "It may take any of: logprobs",
    f"train {JOB} model.path=builtin:huge-moe": "no model 'builtin:huge-moe'",
    f"train {JOB} model.path=cutt": "Did you mean the folder cut",
    f"train {JOB} model.path=nobody/nothing": "the hub did not supply it",
    f"train {JOB} model.path=cut": "model.safetensors is missing or damaged",
    f"verify {JOB} model.path=garbled": "config.json is missing or not a JSON object",
    f"plan {JOB} model.path=falcon": "model_type 'falcon' is not supported",
    f"eval {JOB} model.path=resized": "shape",
    f"sft {JOB} model.path=mute": "tokenizer",
    "convert cut new": "model.safetensors is missing or damaged",
    "convert falcon site": "not an empty folder",
    "convert cut data.jsonl/new": "cannot write",
    f"train {JOB} run_dir=.": "is not a moerl run",
    f"train {JOB} run_dir=site": "is not a moerl run",
    f"train {JOB} run_dir=data.jsonl": "is not a moerl run",
    f"train {JOB} run_dir=data.jsonl/run": "cannot write",
    f"train {JOB} run_dir={'x' * 300}": "too long",
    f"train {JOB} run_dir=future": "has format_version 2",
    "doctor future": "has format_version 2",
    "report future": "has format_version 2",
    "branch future new": "has format_version 2",
    "compare future future": "has format_version 2",
    "doctor absent": "is not a run",
    "doctor torn": "metrics.jsonl:2 is damaged",
    "report site": "is not a run",
    "compare scores.jsonl scores.jsonl": "must be a finite number",
    "compare empty.jsonl empty.jsonl": "no graded responses",
    f"serve {JOB} --port BUSY": "Address already in use",
    f"WITHOUT vllm train {JOB}": "set rollout.engine=transformers",
    f"WITHOUT nemo_run launch {JOB}": "`nemo` extra",
    f"WITHOUT wandb train {JOB} wandb.project=x": "`wandb` extra",
    f"WITHOUT transformer_engine train {JOB} model.backend=te": "`te` extra",
}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = TinyJob(tmp_path_factory.mktemp("bad"), tiny_model(), "vllm").folder
    for name, content in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    for name, (file, change) in MODELS.items():
        path = shutil.copytree(tiny_model(), folder / name) / file
        path.write_bytes(change(path.read_bytes()))
    return folder


def run_capped(arguments, folder, output):
    """In a process of its own, with real descriptors, so that any library's noise shows too."""
    from moerl.cli import main

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for descriptor in (1, 2):
        os.dup2(os.open(output / str(descriptor), os.O_WRONLY | os.O_CREAT), descriptor)
    if arguments[0] == "WITHOUT":
        sys.modules[arguments[1]], arguments = None, arguments[2:]
    os.chdir(folder)
    os.environ |= {"MOERL_SECRET": "s" * 32, "PYTHONDONTWRITEBYTECODE": "1"}
    sys.modules["huggingface_hub.constants"].HF_HUB_OFFLINE = True
    sys.argv, sys.dont_write_bytecode = ["moerl", *arguments], True
    main()


@pytest.mark.parametrize("command", CASES, ids=lambda command: command.replace(JOB, "")[:60])
def test_it_is_refused(folder, tmp_path, command):
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}, set(folder.iterdir())
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = shlex.split(command.replace("BUSY", str(busy.getsockname()[1])))
        process = process_context().Process(target=run_capped, args=(arguments, folder, tmp_path))
        process.start()
        process.join(SECONDS)
        process.kill()
    out, err = ((tmp_path / descriptor).read_text() for descriptor in "12")
    assert (process.exitcode, out) == (2, "") and CASES[command] in err, err
    assert err.count("error: ") == 1 and "Traceback" not in err, err
    assert ({path: path.stat().st_mtime_ns for path in before[0]}, set(folder.iterdir())) == before
