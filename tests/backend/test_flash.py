"""The choice of a GPU's attention kernel."""

import sys

import pytest
import torch
from torch.nn import attention

from moerl.backend import flash
from moerl.batch import divide_update
from moerl.errors import InputError
from tests.support.gradients import actual_gradients, expected_gradients
from tests.support.oracle import assert_close_by_tensor
from tests.support.training import grouped_sequences


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """installed(major, source) is a GPU of that generation, and a FlashAttention-3 whose module has that source."""

    def install(major, source):
        (tmp_path / "flash_attn_interface.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))

    yield install
    sys.modules.pop("flash_attn_interface", None)
    if attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()
    vars(torch.ops).pop("flash_attn_3", None)


@pytest.mark.parametrize(("major", "name", "active"), [(9, "FlashAttention-3", "FA3"), (8, "FlashAttention-2", None)])
def test_only_hopper_gets_flash_attention_3(installed, major, name, active):
    installed(major, "import torch\ntorch.ops.flash_attn_3.fwd = torch.ops.flash_attn_3.bwd = print")
    assert flash.choose_kernel().startswith(name) and attention.current_flash_attention_impl() == active


def test_a_broken_installation_is_named(installed):
    installed(9, "raise ImportError('undefined symbol')")
    with pytest.raises(InputError, match=r"FlashAttention-3 is installed but does not load \(undefined symbol"):
        flash.choose_kernel()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["qwen", "gpt-oss"])
def test_flash_attention_3_gives_gradients_near_transformers(ranks, tiny_model, variant):
    if not torch.cuda.is_available() or flash.choose_kernel() != "FlashAttention-3":
        pytest.skip("it needs FlashAttention-3 and a Hopper GPU")
    sequences = grouped_sequences((1, 70, 7), (4, 2, 9))
    try:
        shares = divide_update(sequences, 1, 128, share_prompts=True)
        (actual,) = ranks(1).run(actual_gradients, tiny_model(variant), shares, 1, torch.bfloat16)
    finally:
        attention.restore_flash_attention_impl()
    assert_close_by_tensor(actual, expected_gradients(tiny_model(variant), sequences), 0.1)
