"""A real vLLM server as a job starts it, and a stand-in for answers and deaths that must come on cue."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from moerl import vllm_plugin
from moerl.inference import vllm_command
from moerl.inference.engine import Prompt
from moerl.inference.vllm_engine import VllmEngine
from moerl.inference.vllm_http import Server
from moerl.planning.placement import place
from moerl.supervisor.processes import free_ports, interface_variables
from moerl.supervisor.servers import monitor_server
from tests.support.training import make_recipe

SECRET = "a secret for the tests"
PROMPTS = [Prompt([1, 50, 7], 10), Prompt(list(range(3, 103)), 20)]
# Frozen experts put the second server in vLLM's layer-by-layer mode.
# Stop texts give the first one a tokenizer.
SERVED = {
    "qwen": make_recipe(rollout={"max_concurrent": 64, "stop": ["any"]}),
    "granite": make_recipe(rollout={"max_concurrent": 64}, model={"path": "x", "freeze": ["*.experts.*"]}),
}


def start_server(spec, recipe, children, scratch):
    server, placement = Server("vllm", f"http://127.0.0.1:{free_ports(1)[0]}", SECRET), place(recipe, spec.arch, 0)
    vllm_plugin.advertise(scratch)
    settings = placement.servers[0], 500, scratch, interface_variables("127.0.0.1")
    monitor = monitor_server(children, server, spec, recipe, placement, *settings)
    while not monitor.has_been_up:
        monitor.poll()
        time.sleep(0.1)
    return server


def interpret_gpu_runner(monkeypatch):
    """Have CPU servers run vLLM's GPU runner, which can speculate, with its kernels on Triton's slow interpreter."""
    interpreted, plain = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}, vllm_command.base_environment
    monkeypatch.setattr(vllm_command, "base_environment", lambda *arguments: plain(*arguments) | interpreted)
    monkeypatch.setattr("moerl.supervisor.preflight.require_servable", lambda *_: None)


def client(servers, spec, recipe, scratch, gpus=0):
    placement = place(recipe, spec.arch, gpus)
    return VllmEngine(servers, spec, recipe, placement, scratch, are_gpus_taken=(scratch / "gpus-taken").exists)


class StandIn(ThreadingHTTPServer):
    """`answers` maps a route to a function from the body to a status and a reply. `posts` has all that was asked."""

    def __init__(self, name="vllm", **settings):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.server = Server(name, f"http://127.0.0.1:{self.server_port}", SECRET)
        self.posts, self.version, self.is_dead = [], "default", False
        settings = {"transport": vllm_plugin.TRANSFER_BACKEND, "ranks": 1, "takes_parts": False} | settings
        self.answers = {
            "/weight_info": lambda _: (200, {"weight_version": self.version}),
            "/collective_rpc": lambda _: (200, {"results": [settings]}),
            "/finish_weight_update": lambda body: (200, setattr(self, "version", body["weight_version"])),
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def routes(self):
        return [route for route, _ in self.posts]

    def bodies(self, route):
        return [body for asked, body in self.posts if asked == route]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if self.server.is_dead:
            return
        if self.command == "POST":
            self.server.posts.append((self.path, body))
        status, reply = self.server.answers.get(self.path.partition("?")[0], lambda _: (200, {}))(body)
        if not self.server.is_dead:
            with suppress(ConnectionError):  # some tests' clients give up first
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST


def poll_until(monitor, is_done, **options):
    while not is_done():
        monitor.poll(**options)
        time.sleep(0.02)


def shake(oracle, seed, names=None):
    """Changes the oracle's own weights."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in oracle.model.named_parameters():
        if names is None or name in names:
            tensor.data += 0.02 * torch.randn(tensor.shape, generator=generator)
    return oracle.weights()
