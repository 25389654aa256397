"""A stand-in for a vLLM server of Qwen3-30B-A3B, which replies at once with made-up tokens, and a job that uses it."""

import io
import json
import multiprocessing
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import pybase64
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from moerl.config.schema import Recipe
from moerl.data.dataset import Dataset
from moerl.data.problem import Problem
from moerl.runtime.job import Endpoints, Job, Layout, Placement

LAYERS, TOP_K, EXPERTS, VOCAB = 48, 8, 128, 151_936
PROMPT_TOKENS = 200
_POOL = 4099  # tokens, from which all responses are cut


def skewed_routes(random: np.random.Generator, tokens: int, popularity: np.ndarray) -> np.ndarray:
    """[tokens, L, K] routes, drawn by the [L, E] logarithms of the experts' popularity."""
    waits = random.standard_exponential((tokens, LAYERS, EXPERTS), np.float32) * np.exp(-popularity, dtype=np.float32)
    return waits.argpartition(TOP_K)[..., :TOP_K].astype(np.uint8)


def save_model(folder: Path) -> Path:
    """Write Qwen3-30B-A3B's config, and a byte-level tokenizer with as many made-up words as it has tokens."""
    AutoConfig.for_model("qwen3_moe", num_hidden_layers=LAYERS, head_dim=128, dtype="bfloat16").save_pretrained(folder)
    words = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"Ġ{np.base_repr(number, 36).lower()}" for number in range(VOCAB - len(words))]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return folder


def describe_job(folder: Path, model: Path, url: str, layout: Layout, **sections: Any) -> Job:
    """A CPU job in `folder`. Its reward is a hash of the response, so that none is skipped for lack of advantage."""
    (folder / "reward.py").write_text("def reward(solution_str):\n    return hash(solution_str) % 2**40 / 2**40\n")
    reward = f"{folder}/reward.py:reward"
    fixed = {"run_dir": str(folder), "model": {"path": str(model)}, "data": {"train": "made-up"}}
    problems = [Problem(f"p:{n}", "p", f"{n:0{PROMPT_TOKENS}}", "1", {}, reward) for n in range(1000)]
    recipe = Recipe.model_validate(fixed | {"reward": {"correctness": reward, "workers": 1}} | sections)
    return Job(
        task="train",
        recipe=recipe,
        placement=Placement(
            device="cpu",
            dtype="float32",
            sampler_dtype="float32",
            layout=layout,
            sampler_shares_device=False,
            gpus_per_node=layout.ranks,
        ),
        model_folder=model,
        data=Dataset([problems], {}).save(folder / "dataset"),
        max_length=PROMPT_TOKENS + recipe.rollout.max_new_tokens,
        created=datetime.now(),
        scratch=folder,
        secret=secrets.token_hex(),
        endpoints=Endpoints(servers={"vllm": url}, collector=str(folder / "collector")),
        teacher_folder=None,
        teacher_url=None,
    )


@contextmanager
def serving(spread: float) -> Iterator[str]:
    """Run the server in a process of its own, and yield its address.

    A group's lengths are spaced evenly, from the limit down to the share `1 - spread` of it. Every reply comes from
    the weights whose version was last posted to /version, or else 0.
    """
    with _Server(spread) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()


class _Server(HTTPServer):
    """It writes one reply at a time, as vLLM's does, with every field that vLLM gives for each token."""

    request_queue_size = 1024

    def __init__(self, spread: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        random, self._spread, self.version = np.random.default_rng(0), spread, 0
        self._routes = skewed_routes(random, _POOL, np.zeros((LAYERS, EXPERTS)))
        self._ids = random.integers(1, VOCAB, _POOL)
        logprobs = -random.standard_exponential(_POOL, np.float32)
        entries = [
            {"token_id": token, "logprob": logprob, "rank": 1}
            for token, logprob in zip(self._ids.tolist(), logprobs.tolist(), strict=True)
        ]
        self._logprobs = np.array([_json(entry | {"top_logprobs": [entry]}) for entry in entries], object)

    def reply(self, prompt: list[int], parameters: dict[str, Any]) -> bytes:
        random, most = np.random.default_rng(parameters["seed"]), parameters["max_tokens"]
        choices = []
        for index, length in enumerate(np.linspace(most, most * (1 - self._spread), parameters["n"]).astype(int)):
            places = (random.integers(_POOL) + np.arange(len(prompt) + length)) % _POOL
            sampled, routes = places[len(prompt) :], io.BytesIO()
            np.save(routes, self._routes[places[:-1]])
            fields = {
                "index": index,
                "finish_reason": "length" if length == most else "stop",
                "token_ids": self._ids[sampled].tolist(),
                "weight_versions": [{"version": str(self.version), "start": 0, "end": int(length)}],
            }
            bulk = pybase64.b64encode(routes.getbuffer()), b",".join(self._logprobs[sampled])
            choices.append(b'%b,"routed_experts":"%b","logprobs":{"content":[%b]}}' % (_json(fields)[:-1], *bulk))
        return b'{"choices":[%b]}' % b",".join(choices)


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def log_message(self, *_: Any) -> None:
        pass

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/version":
            self.server.version, reply = body["version"], b"{}"
        else:
            reply = self.server.reply(body["token_ids"], body["sampling_params"])
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
