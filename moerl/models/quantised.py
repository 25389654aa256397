"""The quantised formats in which models are published, MXFP4 and block FP8, and their dequantisation.

A quantised tensor is stored as two: its codes and their scales. Which tensors are quantised follows from the files, so
a config's `modules_to_not_convert` is not needed. `rollout.quantization` is another matter, and concerns the sampler.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from moerl import heartbeat
from moerl.errors import InputError
from moerl.models.tensor_layouts import Shape
from moerl.models.weight_map import LORA_TARGETS, Role

CONFIG_KEY = "quantization_config"
MODELOPT_FILE = "hf_quant_config.json"
"""Where NVIDIA's ModelOpt declares a quantisation, which config.json then need not mention."""
_CHUNK_VALUES = 2**20  # the scratch of one chunk stays in a CPU's cache
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.bfloat16)
_E2M1_PAIRS = torch.cartesian_prod(_E2M1, _E2M1).flip(1).contiguous().view(torch.int32).flatten()
"""The two bfloat16 values of each byte, low nibble first, as one integer so that one look-up gives both."""
_REFUSED = {
    "awq": "AWQ",
    "gptq": "GPTQ",
    "modelopt": "ModelOpt (NVFP4 or FP8)",
    "bitsandbytes": "bitsandbytes",
    "fp8": "FP8 without a weight_block_size of two positive integers",
}


class Header(NamedTuple):
    """What a safetensors file says of a tensor."""

    shape: Shape
    dtype: str
    path: Path


@dataclass(frozen=True)
class Mxfp4:
    """gpt-oss's format for experts: 4-bit values, two to a byte, with a power of two for each 32 of an output's."""

    name: ClassVar[str] = "MXFP4"
    roles: ClassVar[tuple[Role, ...]] = (Role.EXPERTS,)
    """The weights that published models store in it. Only the plan's disk space goes by this."""
    value_bytes: ClassVar[float] = 1 / 2 + 1 / 32
    """The bytes of a value, with its share of a scale."""

    def parts(self, stored: Mapping[str, Header]) -> dict[str, tuple[str, str]]:
        """The names of the codes and the scales of each quantised tensor, by the name that it has when plain."""
        names = (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks"))
        return {name: (f"{name}_blocks", f"{name}_scales") for name in names}

    def plain_shape(self, codes: Header, scales: Header) -> Shape | None:
        """The shape of the dequantised tensor, or None if the two are not in this format."""
        if (codes.dtype, scales.dtype) != ("U8", "U8") or len(scales.shape) != 3 or codes.shape != (*scales.shape, 16):
            return None
        experts, outputs, blocks = scales.shape
        return experts, 32 * blocks, outputs

    def dequantise(self, codes: Tensor, scales: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
        """`rows` of the plain tensor's first axis. bfloat16 holds every value exactly."""
        codes, scales = codes[rows], scales[rows]
        plain = torch.empty(*scales.shape, 32, dtype=dtype)
        blocks, powers, result = codes.reshape(-1, 16), scales.reshape(-1, 1), plain.view(-1, 32)
        for chunk in _chunks(len(blocks), 32):
            values = _E2M1_PAIRS.index_select(0, blocks[chunk].flatten().int()).view(torch.bfloat16).view(-1, 32)
            result[chunk] = values.mul_(_factors(powers[chunk]).bfloat16())
        return plain.flatten(2).transpose(1, 2)


@dataclass(frozen=True)
class BlockFp8:
    """DeepSeek's format: e4m3 values, with a factor for each block of a matrix. The last blocks may be cut short."""

    block: tuple[int, int]
    name: ClassVar[str] = "block FP8"
    roles: ClassVar[tuple[Role, ...]] = tuple(LORA_TARGETS)

    @property
    def value_bytes(self) -> float:
        return 1 + 4 / (self.block[0] * self.block[1])

    def parts(self, stored: Mapping[str, Header]) -> dict[str, tuple[str, str]]:
        return {name: (name, f"{name}_scale_inv") for name, header in stored.items() if header.dtype == "F8_E4M3"}

    def plain_shape(self, codes: Header, scales: Header) -> Shape | None:
        if len(codes.shape) not in (2, 3) or scales.dtype not in ("F32", "BF16", "F16", "F8_E8M0", "U8"):
            return None
        grid = (-(-size // block) for size, block in zip(codes.shape[-2:], self.block, strict=True))
        return codes.shape if scales.shape == (*codes.shape[:-2], *grid) else None

    def dequantise(self, codes: Tensor, scales: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
        """`rows` of the plain tensor's first axis. Each product is taken in float32, as transformers takes it."""
        plain, wanted = torch.empty(codes[rows].shape, dtype=dtype), range(len(codes))[rows]
        if codes.ndim == 2:
            self._fill(plain, codes[rows], scales, wanted.start)
        else:
            for matrix, expert in zip(plain, wanted, strict=True):
                self._fill(matrix, codes[expert], scales[expert], 0)
        return plain

    def _fill(self, plain: Tensor, codes: Tensor, scales: Tensor, first_row: int) -> None:
        (height, width), columns = self.block, codes.shape[1]
        factors = _factors(scales)[torch.arange(first_row, first_row + len(codes)) // height]
        whole = columns // width
        for chunk in _chunks(len(codes), columns):
            values = codes[chunk].float()
            values[:, : whole * width].unflatten(1, (whole, width)).mul_(factors[chunk, :whole, None])
            values[:, whole * width :].mul_(factors[chunk, -1:])
            plain[chunk] = values


Quantisation = Mxfp4 | BlockFp8


@dataclass(frozen=True)
class Dequantised:
    """A quantised tensor that reads like a plain one. Only the rows that are asked for are computed."""

    quantisation: Quantisation
    codes: Tensor
    scales: Tensor
    dtype: torch.dtype

    def __getitem__(self, rows: slice, /) -> Tensor:
        return self.quantisation.dequantise(self.codes, self.scales, rows, self.dtype)


def declared_quantisation(config: Mapping[str, Any], folder: Path) -> Quantisation | None:
    """The format that a folder's config.json declares, if any. One that moerl cannot dequantise is refused by name."""
    text = config.get("text_config")
    declared = config.get(CONFIG_KEY) or (text.get(CONFIG_KEY) if isinstance(text, dict) else None)
    if (folder / MODELOPT_FILE).is_file():
        declared = {"quant_method": "modelopt"}
    if not declared:
        return None
    settings = declared if isinstance(declared, dict) else {}
    method, block = settings.get("quant_method"), settings.get("weight_block_size")
    if method == "mxfp4":
        return Mxfp4()
    if method == "fp8" and isinstance(block, list) and [type(size) is int and size > 0 for size in block] == [True] * 2:
        return BlockFp8((block[0], block[1]))
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # older files name no method
        method = "bitsandbytes"
    name = _REFUSED.get(str(method), method or f"a method that its {CONFIG_KEY} does not name")
    raise InputError(
        f"{folder} is quantised with {name}, and moerl dequantises only {Mxfp4.name} and {BlockFp8.name}. Use the "
        "model that it was made from, usually in bfloat16. For a sampler in FP8, then set rollout.quantization=fp8."
    )


def _factors(scales: Tensor) -> Tensor:
    """Scales as float32. A byte is an exponent (e8m0), and 255 is NaN."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices that cover `rows` rows of this `width`, each with a bounded number of values."""
    step = max(1, _CHUNK_VALUES // width)
    for start in range(0, rows, step):
        heartbeat.beat()
        yield slice(start, start + step)
