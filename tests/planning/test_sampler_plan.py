"""What the plan decides for the sampler: time-sharing, concurrency and its part of the GPU."""

import math

import pytest

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.inference.vllm_command import server_command
from moerl.planning.plan import GIB, H100_BYTES, Machine, make_plan
from moerl.planning.search import workload_of
from moerl.runtime.machine import memory_limit
from tests.support.published import GPU_RECIPES, save_config


@pytest.fixture
def planned(tmp_path):
    """planned(recipe, *overrides) is the plan on H100s, and the options of its first server."""

    def plan(name, *overrides, gpu_bytes=H100_BYTES):
        folder = save_config(load_recipe(name).model.path, tmp_path)
        recipe = load_recipe(name, [f"model.path={folder}", *overrides])
        work = workload_of(recipe)
        made = make_plan(recipe, work, Machine(recipe.cluster.max_gpus, gpu_bytes, math.inf))
        if not (servers := made.placement.servers):
            return made, {}
        command = server_command(work.spec, recipe, made.placement, servers[0], "http://127.0.0.1:1", work.max_length)
        return made, dict(part.partition("=")[::2] for part in command)

    return plan


@pytest.mark.parametrize(
    ("name", "gib", "time_shared"),
    [("granite-gsm8k", 79, False), ("granite-gsm8k", 32, True), ("qwen3-30b-lora-1gpu", 79, True)],
)
@pytest.mark.parametrize("staleness", [0, 1])
def test_auto_time_shares_only_if_both_sides_do_not_fit(planned, name, gib, time_shared, staleness):
    plan, options = planned(name, "offload.trainer=auto", f"rollout.max_staleness={staleness}", gpu_bytes=gib * GIB)
    assert not plan.overfull and ("--enable-sleep-mode" in options) == time_shared
    assert bool(planned(name, "offload.trainer=false", gpu_bytes=gib * GIB)[0].overfull) == time_shared


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_no_recipe_starves_its_servers(planned, name):
    (plan, options), rollout = planned(name), load_recipe(name).rollout
    responses = rollout.prompts_per_step * rollout.group_size / len(plan.placement.servers)
    assert int(options["--max-num-seqs"]) >= min(responses, 128)
    if "--kv-cache-memory-bytes" in options:  # beside the trainer: the whole step's longest, or a nearly full GPU
        assert plan.cached_sequences >= responses or plan.peak_bytes(on_gpu=True) > 0.94 * H100_BYTES
    else:
        assert float(options["--gpu-memory-utilization"]) >= 0.9
    assert plan.peak_bytes(on_gpu=True) <= H100_BYTES


def test_a_long_evaluation_needs_cache_but_takes_nothing_from_training(planned):
    usual, long = (planned("qwen3-30b-lora-1gpu", *more)[0] for more in ([], ["eval.max_new_tokens=32768"]))
    assert (long.placement, long.trainer_bytes) == (usual.placement, usual.trainer_bytes) and not long.overfull
    planned("qwen3-30b-lora-1gpu", "rollout.kv_cache_gib=2")
    with pytest.raises(InputError, match="kv_cache_gib must be at least 3"):  # 96 KiB a token
        planned("qwen3-30b-lora-1gpu", "rollout.kv_cache_gib=2", "eval.max_new_tokens=32768")
    assert planned("qwen3-30b-lora-1gpu", "data.eval.long={path: x, samples: 2000}")[1]["--max-num-seqs"] == "2000"


def test_what_the_user_sets_is_kept(planned):
    _, options = planned("granite-gsm8k", "rollout.max_concurrent=24", "rollout.kv_cache_gib=3")
    assert (options["--max-num-seqs"], options["--kv-cache-memory-bytes"]) == ("24", str(3 * GIB))


def test_vllm_leaves_room_for_an_optimizer_that_stays(planned):
    (staying, options), (leaving, _) = (
        planned("qwen3-30b-lora-1gpu", f"offload.optimizer={on_host}") for on_host in ("false", "true")
    )
    assert staying.placement.optimizer_stays and not leaving.placement.optimizer_stays
    state = staying.phases[0].rows["optimizer"]
    assert (1 - float(options["--gpu-memory-utilization"])) * H100_BYTES > state + 2 * GIB
    assert staying.cached_sequences < leaving.cached_sequences


def test_the_in_process_engine_decodes_no_more_than_its_cache_has_room_for(planned):
    roomy, tight = (planned("granite-gsm8k", "rollout.engine=transformers", gpu_bytes=n * GIB)[0] for n in (79, 36))
    assert 8 <= tight.placement.concurrency < roomy.placement.concurrency == 256 and not tight.overfull


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/job/step", {"job/memory.max": "1000\n", "job/step/memory.max": "max\n"}, 1000),
        ("0::/job/step", {"job/memory.max": "1000\n", "job/step/memory.max": "600\n"}, 600),
        ("0::/unseen/by/the/container", {"memory.max": "700\n"}, 700),
        ("5:cpu,memory:/job\n1:name=systemd:/", {"memory/job/memory.limit_in_bytes": "800\n"}, 800),
        ("0::/job", {"other/memory.max": "1\n"}, math.inf),
    ],
)
def test_the_tightest_control_group_limits_the_host(tmp_path, groups, files, limit):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == limit


def test_the_plan_has_the_control_groups_limit(monkeypatch):
    monkeypatch.setattr("moerl.planning.plan.memory_limit", lambda: GIB)
    assert Machine.here().host_bytes == GIB
