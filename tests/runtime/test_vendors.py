"""Vendors' libraries that are installed, and mostly broken: planted packages, which come first on the path."""

import importlib.util
import logging
import os
import subprocess
import sys
from types import ModuleType

import pytest
import torch

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.runtime import machine, vendors
from moerl.supervisor.preflight import require_software
from tests.support.jobs import MOERL, ONE_RANK, ROOT

pytestmark = pytest.mark.integration

# What Transformer Engine 2.21 raises beside torch's own cuBLAS.
OLD_CUBLAS = "raise OSError('libtransformer_engine.so: undefined symbol: cublasLtGroupedMatrixLayoutInit_internal')"
WORKING = {"transformer_engine": "", "transformer_engine/pytorch": "", "transformer_engine_torch": ""}

# Fails for any package that Megatron looks for and is not refused, unless it is known to hold no kernels.
DEFAULT_JOB = """
import sys

class Spy:
    sought = set()

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_globals["__name__"]:
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("megatron."):
            self.sought.add(name.partition(".")[0])

import flash_attn  # as the user's own script might
sys.meta_path.insert(0, Spy())
import moerl.backend.checkpoints, moerl.backend.trainer
from megatron.core import utils
from megatron.core.transformer import attention

harmless = {"megatron", "torch", "triton", "numpy", "einops", "packaging", "absl", "tqdm", "wandb", "yaml"}
assert not (others := Spy.sought - harmless - sys.stdlib_module_names - {"emerging_optimizers"}), others
assert not utils.is_te_min_version("1.0") and attention.flash_attn_varlen_func is None
assert sys.modules["flash_attn"] is flash_attn
import deep_ep  # hidden from Megatron alone
"""


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def install(packages):
        for name, code in packages.items():
            (tmp_path / "site" / name).mkdir(parents=True)
            (tmp_path / "site" / name / "__init__.py").write_text(code)
            if "/" not in name:  # as pip leaves it: transformers imports a package that has none, to learn its version
                (info := tmp_path / "site" / f"{name}-2.8.3.dist-info").mkdir()
                (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 2.8.3\n")
                (info / "top_level.txt").write_text(f"{name}\n")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(ROOT)]))
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_by_default_megatron_takes_none_of_them(plant):
    broken = dict.fromkeys(["transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda"], OLD_CUBLAS)
    plant(broken | {"flash_attn": "flash_attn_varlen_func = flash_attn_with_kvcache = 1", "deep_ep": ""})
    assert (process := python(DEFAULT_JOB)).returncode == 0, process.stderr


def test_a_broken_flash_attn_is_hidden_from_vllm(plant):
    plant({"flash_attn": "raise ImportError('undefined symbol')"})
    process = python("""
import contextlib, importlib
from moerl import vllm_plugin
vllm_plugin.platform()
with contextlib.suppress(ModuleNotFoundError):  # as vLLM's rotary embedding does on a GPU
    importlib.import_module("flash_attn.ops.triton.rotary")
""")
    assert process.returncode == 0, process.stderr


def test_once_they_are_loaded_megatron_finds_those_of_the_te_back_end_and_no_others(plant):
    plant(WORKING | {"torch": "", "flash_mla": "", "fused_weight_gradient_mlp_cuda": ""})
    process = python("""
from moerl.runtime import vendors
vendors.load()
__name__ = "megatron.core.planted"
with vendors.hidden_from_megatron():
    import transformer_engine.pytorch, fused_weight_gradient_mlp_cuda, flash_mla
""")
    assert process.stderr.endswith("ModuleNotFoundError: moerl hides flash_mla from Megatron\n"), process.stderr


@pytest.mark.parametrize(
    ("packages", "message"),
    [
        ({"transformer_engine": f"print('noise'); {OLD_CUBLAS}"}, "Transformer Engine does not load.*newer cuBLAS"),
        (WORKING | {"apex": "raise ImportError('no\\namp_C')"}, r"apex does not load \(ImportError: no amp_C\)"),
        (
            {"transformer_engine": "import os; os.kill(os.getpid(), 9)"},
            "does not load .the process ended with status -9",
        ),
    ],
    ids=["old-cublas", "apex", "crash"],
)
def test_under_te_a_broken_one_gives_one_line_before_the_job_starts(plant, monkeypatch, packages, message):
    plant(packages | {"torch": ""})  # the real one would only take time
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(machine, "require_triton_compiler", lambda: None)
    require_software(load_recipe("quickstart"))
    with pytest.raises(InputError, match=rf"\Amodel.backend=te: .*{message}.*set model.backend=torch\.\Z"):
        require_software(load_recipe("quickstart", ["model.backend=te"]))


def test_a_rank_of_a_te_job_loads_them_before_megatron(plant, tmp_path):
    plant({"torch": "", "transformer_engine": OLD_CUBLAS})
    (tmp_path / "logs").mkdir()
    process = python(f"""
import os
from unittest import mock
from moerl.config.loading import load_recipe
from moerl.tasks import main as rank

os.environ["RANK"], rank.heartbeat = "0", mock.Mock()
rank.run_rank(mock.Mock(recipe=load_recipe("quickstart", ["model.backend=te", "run_dir={tmp_path}"])))
""")
    assert process.returncode == 2 and process.stderr.startswith("error: model.backend=te: Transformer Engine does not")


def test_transformers_takes_nothing_from_fla_even_once_a_rank_has_imported_it_and_says_nothing(monkeypatch, caplog):
    import moerl.models.spec  # noqa: F401

    monkeypatch.setitem(sys.modules, "fla", fla := ModuleType("fla"))
    taken = []
    fla.__getattr__ = lambda name: taken.append(name) or getattr(object, name)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    spec = importlib.util.find_spec("transformers.models.qwen3_5.modeling_qwen3_5")
    monkeypatch.setitem(sys.modules, spec.name, modeling := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(modeling)  # afresh: it chooses its kernels as it is imported

    function, heads, gates = modeling.torch_chunk_gated_delta_rule, torch.ones(1, 3, 2, 4), torch.zeros(1, 3, 2)
    assert "ops" not in taken
    assert function(heads, heads, heads, g=gates, beta=gates)[0].shape == heads.shape and not caplog.records


def test_fla_finds_no_other_back_end_than_triton(plant):
    plant({"torch": "", "tilelang": "", "fla": "import importlib.util; importlib.util.find_spec('tilelang')"})
    process = python("from moerl.runtime import vendors\nwith vendors.importing_fla(): import fla")
    assert process.stderr.endswith("moerl hides tilelang from fla\n")


def test_they_cannot_be_loaded_after_megatron():
    import moerl.backend  # noqa: F401

    with pytest.raises(InputError, match="once Megatron is imported"):
        vendors.load()


@pytest.mark.slow
def test_broken_ones_touch_no_default_job_or_conversion_and_stop_a_te_job_with_one_message(plant, tiny_job, tmp_path):
    job = tiny_job()  # first, or this process would import the broken ones as it builds the model
    plant(dict.fromkeys(["transformer_engine", "apex", "amp_C", "flash_attn"], OLD_CUBLAS))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    torchrun += ["--local-addr=127.0.0.1", f"--rdzv-endpoint={tmp_path}/store", "launchers/train.py", job.recipe]
    variables = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]
    for command in (
        [*MOERL, "train", job.recipe, ONE_RANK, "train.steps=1"],
        [*MOERL, "convert", job.run.model, tmp_path / "converted"],
    ):
        status, output = job.execute(*command)
        assert status == 0, output
    status, output = job.execute(*variables, *torchrun, "model.backend=te")
    assert status and output.count("error: model.backend=te: Transformer Engine does not load") == 1, output
