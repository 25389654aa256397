"""Loading a model with stock transformers, in host memory, to compare moerl with. transformers reads the files itself.

It also dequantises them itself. Its FP8 loader needs two workarounds for that, which are here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from moerl.models.quantised import BlockFp8, Mxfp4
from moerl.models.spec import ModelSpec


def load_with_transformers(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """The text model in `spec.folder`, with plain weights of `dtype`."""

    def load(**options: Any) -> Any:
        return AutoModelForCausalLM.from_pretrained(spec.folder, dtype=dtype, trust_remote_code=False, **options)

    if isinstance(spec.quantisation, Mxfp4):
        return load(quantization_config=Mxfp4Config(dequantize=True))
    if isinstance(spec.quantisation, BlockFp8):
        with _mended_fp8_loader(spec.quantisation.block):
            return load(quantization_config=FineGrainedFP8Config(dequantize=True))
    return load()


@contextmanager
def _mended_fp8_loader(block: tuple[int, int]) -> Iterator[None]:
    """Let transformers dequantise without accelerate, and matrices whose last blocks are cut short.

    It demands accelerate, although it uses it only to place a model on devices. And it takes the block size to be a
    matrix's size over its number of scales, which fails on DeepSeek-V3's 576 rows and would be wrong for 192.
    """
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    in_whole_blocks = Fp8Dequantize._dequantize_one

    def padded(self: Any, quantized: Tensor, scales: Tensor, **options: Any) -> Tensor:
        rows, columns = quantized.shape[-2:]
        whole = torch.nn.functional.pad(quantized.float(), (0, -columns % block[1], 0, -rows % block[0]))
        return in_whole_blocks(self, whole, scales, **options)[..., :rows, :columns].contiguous()

    with (
        patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        patch.object(Fp8Dequantize, "_dequantize_one", padded),
    ):
        yield
