"""Answers that a healthy server never gives, and the GPU command line, which no CPU server can run."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from moerl.errors import SamplerError
from moerl.models.spec import ModelSpec
from moerl.planning.placement import place
from moerl.rollout import vllm_server
from moerl.rollout.engine import Prompt, Sampling
from moerl.rollout.vllm_engine import VllmEngine
from tests.support.models import ARCH
from tests.support.training import make_recipe


@contextmanager
def answering(status, body):
    routes = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            routes.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield VllmEngine(f"http://127.0.0.1:{server.server_port}", ARCH), routes
        finally:
            server.shutdown()


def test_a_cache_that_cannot_be_cleared_aborts_the_sync():
    with answering(500, {"error": "cannot reset"}) as (engine, routes), pytest.raises(SamplerError, match="reset"):
        engine.load_weights([{"weight": torch.ones(1)}], version=1)
    assert routes == ["/pause?mode=wait&clear_cache=true"]


@pytest.mark.parametrize(("finish", "message"), [("abort", "cut a response short"), ("stop", "no routed experts")])
def test_an_unusable_response_is_an_error_despite_status_200(finish, message):
    choice = {"index": 0, "finish_reason": finish, "routed_experts": None}
    with answering(200, {"choices": [choice]}) as (engine, _), pytest.raises(SamplerError, match=message):
        engine.generate([Prompt([1], 0)], Sampling(1, 1, 1.0, ()))


@pytest.mark.parametrize(("gpus", "card", "cache_is_bounded"), [(1, "3", True), (3, "7", False)])
def test_on_gpus_vllm_gets_its_card_and_leaves_a_shared_one_to_the_trainer(
    tiny_model, tmp_path, monkeypatch, gpus, card, cache_is_bounded
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(["3", "5", "7"][:gpus]))
    recipe, spec = make_recipe(), ModelSpec.read(tiny_model())
    placement = place(recipe, spec.arch, gpus)
    environment = vllm_server.server_environment(placement, tmp_path)
    flags = {part.partition("=")[0] for part in vllm_server.server_command(spec, recipe, placement, 1, 64)}
    assert environment["CUDA_VISIBLE_DEVICES"] == card and "MOERL_VLLM_CPU" not in environment
    assert ("--kv-cache-memory-bytes" in flags) == cache_is_bounded
    assert "--enforce-eager" not in flags
