"""What no healthy CPU server can show: bad answers, deaths on cue, and what GPU servers are told."""

import asyncio
import json
import threading
import time
from collections import Counter
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec, patch

import pytest
import torch

from moerl.backend import parallel
from moerl.errors import RunError, SamplerError
from moerl.inference import vllm_command, vllm_http, weight_sync
from moerl.inference.engine import Prompt, Sampling, ServerAffinity
from moerl.inference.vllm_http import GENERATE
from moerl.inference.weight_sync import CudaIpc
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import in_chunks
from moerl.planning.placement import place
from moerl.runtime.background import in_thread, on_loop
from moerl.runtime.job import Endpoints, Job
from moerl.training import rollout_client
from tests.support.servers import StandIn, client
from tests.support.training import make_recipe

ONE_TOKEN = Sampling(1, 1, 1.0, ())


@pytest.fixture
def stand_ins(tiny_model, tmp_path, monkeypatch):
    """Each answers a prompt with its seed."""
    monkeypatch.setattr("moerl.inference.vllm_http._DYING_SECONDS", 0.05)

    def start(count=1, variant="dense", recipe=None, gpus=0, **settings):
        servers = [stack.enter_context(StandIn(f"vllm-{index}", **settings)) for index in range(count)]
        for stand_in in servers:
            stand_in.answers[GENERATE] = lambda body, stand_in=stand_in: answer(body, stand_in.version)
        spec = ModelSpec.read(tiny_model(variant))
        weights = {name: torch.ones(shape) for entry in spec.weights for name, shape in entry.for_vllm.shapes.items()}
        return (
            client([stand_in.server for stand_in in servers], spec, recipe or make_recipe(), tmp_path, gpus),
            weights,
            *servers,
        )

    with ExitStack() as stack:
        yield start


def answer(body, version, finish="stop"):
    choice = {"index": 0, "finish_reason": finish, "token_ids": [body["sampling_params"]["seed"]]}
    choice |= {
        "logprobs": {"content": [{"logprob": 0}]},
        "weight_versions": [{"version": version, "start": 0, "end": 1}],
    }
    return 200, {"choices": [choice]}


def sample(engine, count, affinity=None):
    groups = engine.generate(
        [Prompt([1], seed, affinity=affinity or ServerAffinity()) for seed in range(count)], ONE_TOKEN
    )
    assert [completion.ids for (completion,) in groups] == [[seed] for seed in range(count)]
    return {completion.policy_version for (completion,) in groups}


def test_hundreds_of_waiting_samples_share_one_poll_and_all_end_when_it_raises(stand_ins):
    engine, _, server = stand_ins(recipe=make_recipe(rollout={"max_concurrent": 2, "group_size": 2}))
    released, calls = threading.Event(), []
    server.answers[GENERATE] = lambda body: released.wait(30) and answer(body, "1")

    def interrupt():
        calls.append(None)
        if len(calls) > 300 + 2:  # once as each begins, and then the third poll
            raise RunError("the job is ending")

    async def sample_all(sampling):
        samples = (engine.sample(Prompt([1], seed), sampling) for seed in range(300))
        return await asyncio.gather(*samples, return_exceptions=True)

    errors = on_loop(sample_all(replace(ONE_TOKEN, interrupt=interrupt))).result()
    assert {str(error) for error in errors} == {"the job is ending"} and len(calls) == 300 + 3
    released.set()
    assert [each.ids for each in on_loop(sample_all(ONE_TOKEN)).result()] == [[seed] for seed in range(300)]


def test_a_cache_that_cannot_be_cleared_aborts_the_sync(stand_ins):
    engine, weights, server = stand_ins()
    server.answers["/pause"] = lambda _: (500, {"error": "cannot reset"})
    with pytest.raises(SamplerError, match="reset"):
        engine.load_weights([weights], version=1)
    assert server.routes() == ["/pause?mode=wait&clear_cache=true"]


@pytest.mark.parametrize(
    ("chunks", "message"),
    [(lambda chunk: [dict([*chunk.items()][1:])], "left out 1 tensors"), (lambda chunk: [chunk, chunk], "twice")],
)
def test_a_sync_that_is_not_exactly_the_model_never_finishes(stand_ins, chunks, message):
    engine, weights, server = stand_ins()
    with pytest.raises(RunError, match=message):
        engine.load_weights(chunks(weights), version=1)
    assert {"/finish_weight_update", "/resume"}.isdisjoint(server.routes())


@pytest.mark.parametrize(("finish", "message"), [("abort", "cut a response short"), ("stop", "no routed experts")])
def test_an_unusable_response_is_an_error_despite_status_200(stand_ins, finish, message):
    engine, _, server = stand_ins(variant="qwen")
    server.answers[GENERATE] = lambda body: answer(body, "1", finish)
    with pytest.raises(SamplerError, match=message):
        sample(engine, 1)


def test_the_next_chunk_is_gathered_while_one_is_sent(stand_ins):
    engine, weights, server = stand_ins()
    gathered, (first, *rest) = threading.Event(), weights.items()
    server.answers["/update_weights"] = lambda _: (200 if gathered.wait(10) else 500, {})

    def chunks():
        yield dict([first])
        gathered.set()
        yield dict(rest)

    engine.load_weights(chunks(), version=3)
    assert server.version == "3"


def test_groups_spread_over_the_servers_and_each_keeps_to_its_own(stand_ins):
    engine, weights, *servers = stand_ins(3)
    engine.load_weights([weights], version=1)
    together = threading.Barrier(12, timeout=20)
    for stand_in in servers:
        stand_in.answers[GENERATE] = lambda body: (together.wait(), answer(body, "1"))[1]
    sample(engine, 12)
    assert [len(stand_in.bodies(GENERATE)) for stand_in in servers] == [4, 4, 4]
    sample(engine, 12, ServerAffinity("vllm-2"))
    assert [len(stand_in.bodies(GENERATE)) for stand_in in servers] == [4, 4, 16]


def test_a_dead_servers_groups_are_sampled_once_elsewhere(stand_ins):
    engine, weights, dying, living = stand_ins(2)
    engine.load_weights([weights], version=1)
    dying.answers[GENERATE] = lambda _: (200, setattr(dying, "is_dead", True))
    assert sample(engine, 10) == {1} and dying.is_dead
    assert Counter(body["sampling_params"]["seed"] for body in living.bodies(GENERATE)) == Counter(range(10))


def test_a_server_that_dies_in_a_sync_is_not_sampled_from_until_it_has_every_weight(stand_ins):
    engine, weights, dying, living = stand_ins(2)
    dying.answers["/update_weights"] = lambda _: (200, setattr(dying, "is_dead", True))
    engine.load_weights(in_chunks([weights], 100_000), version=5)
    assert (dying.version, living.version) == ("default", "5")

    del dying.answers["/update_weights"]
    dying.is_dead, living.is_dead = False, True
    sampling = in_thread(sample, engine, 4)
    while not engine.dispatcher.needs_weights:
        assert not sampling.done()
        time.sleep(0.02)
    engine.load_weights([weights], 5, engine.sync.plan(only_empty=True))
    assert sampling.result(20) == {5} and not engine.dispatcher.needs_weights


@pytest.mark.parametrize("cause", ["its GPUs", "its weights"])
def test_a_dead_servers_time_limit_does_not_run_while_it_waits_for_the_trainer(stand_ins, tmp_path, monkeypatch, cause):
    monkeypatch.setattr("moerl.inference.vllm_engine.START_UP_SECONDS", 0.2)
    monkeypatch.setattr("moerl.inference.vllm_engine.POLL_SECONDS", 0.02)
    engine, _, server = stand_ins()
    if cause == "its GPUs":
        server.is_dead = True
        (tmp_path / "gpus-taken").touch()
    sampling = in_thread(sample, engine, 1)
    assert wait([sampling], timeout=0.8).not_done
    server.is_dead = True
    (tmp_path / "gpus-taken").unlink(missing_ok=True)
    with pytest.raises(SamplerError, match="No server came back"):
        sampling.result(20)


def test_waking_makes_room_for_the_cache_only_once_the_weights_are_in(stand_ins):
    engine, weights, server = stand_ins(recipe=make_recipe(offload={"trainer": True}))
    engine.load_weights([weights], version=1)
    server.posts.clear()
    engine.sync.sleep()
    engine.load_weights([weights], version=2)
    assert server.routes() == [
        "/sleep?level=2&mode=wait",
        "/wake_up?tags=weights",
        "/pause?mode=wait&clear_cache=true",
        *("/start_weight_update", "/update_weights", "/finish_weight_update"),
        *("/wake_up", "/resume"),
    ]


def sync_while_time_shared(job, spec, notes):
    """On each rank. The second is slow to give its memory back."""

    def empty_cache():
        time.sleep(0.3 * parallel.rank())
        (notes / str(parallel.rank())).touch()

    def gather_weights(only):
        return ((entry, torch.ones(entry.shape)) for entry in only if parallel.rank() == 0)

    trainer = SimpleNamespace(spec=spec, offload=lambda before_onload: None, gather_weights=gather_weights)
    with (
        patch.object(rollout_client, "_connect"),
        patch.object(rollout_client, "_exchange"),
        patch("torch.cuda.empty_cache", empty_cache),
    ):
        rollout_client.RolloutClient(job, trainer).sync_weights(1)


def test_every_rank_has_emptied_its_allocator_before_the_cache_wakes(ranks, tiny_model, tmp_path):
    spec, recipe, seen = ModelSpec.read(tiny_model()), make_recipe(offload={"trainer": True}), []
    (notes := tmp_path / "emptied").mkdir()
    with StandIn() as stand_in:
        stand_in.answers["/wake_up"] = lambda _: (200, seen.append(sorted(note.name for note in notes.iterdir())))
        endpoints = Endpoints(servers={"vllm": stand_in.server.url}, collector="unused")
        placement = place(recipe, spec.arch, 0)
        job = Job.model_construct(recipe=recipe, placement=placement, scratch=tmp_path, secret="", endpoints=endpoints)
        ranks(2).run(sync_while_time_shared, job, spec, notes)
    assert seen == [[], ["0", "1"]] and stand_in.routes()[-2:] == ["/wake_up", "/resume"]


def test_an_interruption_waits_for_no_response(stand_ins):
    engine, _, server = stand_ins()
    released = threading.Event()
    server.answers[GENERATE] = lambda body: (released.wait(), answer(body, "1"))[1]

    def interrupt():
        if server.bodies(GENERATE):
            raise InterruptedError

    try:
        with pytest.raises(InterruptedError):
            in_thread(engine.generate, [Prompt([1], 0)], replace(ONE_TOKEN, interrupt=interrupt)).result(60)
    finally:
        released.set()


def test_a_proxy_in_the_environment_gets_no_request(stand_ins, monkeypatch):
    engine, weights, server = stand_ins()
    with StandIn() as proxy:
        for name in ("http_proxy", "all_proxy", "no_proxy"):
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, "" if name == "no_proxy" else proxy.server.url)
        engine.load_weights([weights], version=1)
        assert sample(engine, 1) == {1} and server.version == "1" and proxy.posts == []


def described(info):
    return {
        name: (getattr(torch, dtype), tuple(shape))
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True)
    }


def test_each_chunk_is_one_nccl_broadcast_that_vllm_unpacks(stand_ins, monkeypatch):
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine as Receiver
    from vllm.distributed.weight_transfer.packed_tensor import _Unpacker

    from moerl.vllm_plugin import broadcaster

    sent, library = [], create_autospec(broadcaster.NCCLLibrary)
    library.return_value.ncclGetUniqueId.return_value.internal = bytes(range(128))
    joined = create_autospec(broadcaster.uid_init_process_group)
    joined.return_value = group = create_autospec(PyNcclCommunicator, instance=True)
    group.broadcast.side_effect = lambda tensor, src, stream: sent.append((src, tensor))
    monkeypatch.setattr(broadcaster, "NCCLLibrary", library)
    monkeypatch.setattr(broadcaster, "uid_init_process_group", joined)
    for name in ("Stream", "device", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())

    engine, weights, server = stand_ins(transport="nccl", ranks=2)
    torch.manual_seed(0)
    weights = {name: torch.randn(tensor.shape).t().contiguous().t().bfloat16() for name, tensor in weights.items()}
    first, second, *rest = weights
    weights[second] = torch.randn(3).bfloat16()  # the next one does not begin where this ends
    weights[rest[0]] = weights[rest[0]].float()
    chunks = [{first: weights[first]}, *map(dict, in_chunks([dict([*weights.items()][1:])], 50_000))]
    engine.load_weights(chunks, version=1)
    (init_info,) = (
        Receiver.init_info_cls(**body["init_info"]) for body in server.bodies("/init_weight_transfer_engine")
    )
    assert (init_info.rank_offset, init_info.world_size, init_info.packed) == (1, 3, True)
    assert joined.call_args.args[:3] == (init_info.nccl_unique_id_bytes, 0, 3)
    updates = [Receiver.update_info_cls(**body["update_info"]) for body in server.bodies("/update_weights")]
    received = {}
    for info, (src, packed) in zip(updates, sent, strict=True):
        unpacker = _Unpacker(init_info.packed_buffer_size_bytes, views=True)
        unpacker.feed(info.names, [(shape, dtype) for dtype, shape in described(info).values()])
        (layout,) = unpacker.layout
        assert (src, packed.shape) == (info.src, (layout.nbytes,)) and packed.is_contiguous()
        received |= unpacker.unpack(packed, layout.pieces)
    assert 2 < len(sent) == len(chunks) < len(weights)
    torch.testing.assert_close(received, weights, atol=0, rtol=0)


def test_ipc_requests_are_vllms_and_hand_each_gpu_a_copy_of_its_own(monkeypatch):
    from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine as Receiver

    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    monkeypatch.setattr(weight_sync, "_uuid", str)
    monkeypatch.setattr(weight_sync, "reduce_tensor", lambda tensor: (None, (tensor.data_ptr(), tensor.tolist())))
    for name in ("synchronize", "ipc_collect"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    chunk = {"a": torch.arange(6.0).view(2, 3).t(), "b": torch.ones(4, dtype=torch.bfloat16)}
    with CudaIpc([torch.device("cpu"), torch.device("cpu", 1)]).pack(chunk) as parcel:
        info = Receiver.update_info_cls(**json.loads(json.dumps(parcel)))
    assert not Receiver.init_info_cls().packed
    assert described(info) == {name: (tensor.dtype, tensor.shape) for name, tensor in chunk.items()}
    for tensor, handles in zip(chunk.values(), info.ipc_handles, strict=True):
        addresses, values = zip(*(handles[gpu] for gpu in ("cpu", "cpu:1")), strict=True)
        assert values == (tensor.tolist(),) * 2 and len({*addresses, tensor.data_ptr()}) == 3


def test_ipc_copies_are_made_outside_the_expandable_segments_that_the_trainer_keeps(monkeypatch):
    read, write = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings
    before, users, during = read(), "max_split_size_mb:64, expandable_segments: True", []

    class Watched(torch.Tensor):
        def to(self, *args, **kwargs):
            during.append(read())
            return torch.ones(1)

    monkeypatch.setattr(weight_sync, "_uuid", str)
    monkeypatch.setattr(weight_sync, "reduce_tensor", lambda _: (None, ()))
    for name in ("synchronize", "ipc_collect"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    write(users)
    try:
        with CudaIpc([torch.device("cpu")]).pack({"a": Watched([1])}):
            assert during == ["max_split_size_mb:64, expandable_segments: False"] and read() == users
    finally:
        write("expandable_segments:False")
        write(before)


@pytest.mark.parametrize(
    ("sections", "gpus", "expected"),
    [
        ({"offload": {"trainer": True}}, 1, [("3", "ipc", "sleeps")]),
        ({}, 1, [("3", "ipc", "crowded")]),
        ({"rollout": {"max_staleness": 1}}, 1, [("3", "ipc", "crowded")]),
        ({"rollout": {"transport": "files"}}, 3, [("7", "moerl_files", "alone")]),
        ({}, 4, [("7", "nccl", "alone"), ("1", "nccl", "alone")]),
        (
            {"cluster": {"rollout_tensor": 2}, "offload": {"trainer": True}},
            4,
            [("3,5", "ipc", "sleeps"), ("7,1", "nccl", "sleeps")],
        ),
        (
            {"cluster": {"colocate": True}, "offload": {"trainer": False}},
            2,
            [("3", "ipc", "crowded"), ("5", "moerl_resident_nccl", "crowded")],
        ),
        ({"cluster": {"nodes": 2}}, 2, [("3", "nccl", "alone"), ("5", "nccl", "alone")]),
    ],
)
def test_on_gpus_each_server_gets_its_gpus_and_transport(tiny_model, tmp_path, monkeypatch, sections, gpus, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join("3571"[:gpus]))
    recipe, spec = make_recipe(**sections), ModelSpec.read(tiny_model())
    placement = place(recipe, spec.arch, gpus)
    for indices, (visible, transport, state) in zip(placement.servers, expected, strict=True):
        environment = vllm_command.server_environment(spec, recipe, placement, indices, tmp_path)
        command = vllm_command.server_command(spec, recipe, placement, indices, "http://127.0.0.1:1", 64)
        flags = dict(part.partition("=")[::2] for part in command)
        assert environment["CUDA_VISIBLE_DEVICES"] == visible and "MOERL_VLLM_CPU" not in environment
        assert json.loads(flags["--weight-transfer-config"]) == {"backend": transport}
        assert ("VLLM_ALLOW_INSECURE_SERIALIZATION" in environment) == (transport == "ipc")
        assert ("--kv-cache-memory-bytes" in flags) == (state == "crowded")
        assert ("--enable-sleep-mode" in flags) == (state == "sleeps") and "--enforce-eager" not in flags


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": "12"}, "cannot read.*token_ids"),
        ({"logprobs": None}, "log-probs for 0 of 1 tokens"),
        ({"weight_versions": None}, "versions for 0 of 1 tokens"),
    ],
)
def test_a_reply_that_lacks_what_training_needs_is_an_error(stand_ins, monkeypatch, change, message):
    monkeypatch.setattr(vllm_http, "_DYING_SECONDS", 0)
    engine, _, server = stand_ins()
    server.answers[GENERATE] = lambda body: (200, {"choices": [answer(body, "1")[1]["choices"][0] | change]})
    with pytest.raises(SamplerError, match=message):
        sample(engine, 1)
