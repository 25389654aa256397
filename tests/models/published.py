"""Tiny models dressed as the published ones are: quantised, in mixed dtypes, and with parts that are not trained."""

import json
import re

import torch

from tests.support.models import edit_config, edit_tensors

PROCESSOR = {"preprocessor_config.json": '{"patch_size": 4}', "video_preprocessor_config.json": '{"fps": 2}'}
_IN_FLOAT32 = ("A_log", "linear_attn.norm.weight", "mlp.gate.weight", "correction_bias")


def add_prediction_layers(folder, *prefixes):
    def add(tensors):
        for index, prefix in enumerate(prefixes):
            tensors[f"{prefix}self_attn.o_proj.weight"] = torch.arange(index, index + 1200.0).view(40, 30).bfloat16()

    edit_tensors(folder, add)


def mix_dtypes(folder):
    edit_tensors(folder, lambda t: t.update({n: v.bfloat16() for n, v in t.items() if not n.endswith(_IN_FLOAT32)}))


def publish_wrapper(folder):
    """Make a saved Qwen3.5 like the published ones."""
    mix_dtypes(folder)
    add_prediction_layers(folder, "mtp.layers.0.", "mtp.fc.")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, dtype="bfloat16", text_config=text | {"mtp_num_hidden_layers": 1, "dtype": "bfloat16"})
    for name, content in PROCESSOR.items():
        (folder / name).write_text(content)
    return folder


def separate_experts(tensors):
    """Store a tensor for each expert and projection, as Qwen3.5's FP8 files do."""
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, parts = name.rpartition(".")[0], name.rpartition(".")[2].split("_")[:-1]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, values in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{expert}.{part}_proj.weight"] = values.clone()


def mxfp4_values(blocks, scales):
    """The OCP specification's formula in float64, as [experts, inputs, outputs]."""
    nibbles = torch.stack([blocks % 16, blocks // 16], dim=-1).flatten(-2).long()
    sign, exponent, mantissa = 1 - 2 * (nibbles // 8), nibbles // 2 % 4, (nibbles % 2).double()
    magnitudes = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent.double() - 1))
    return (sign * magnitudes * 2 ** (scales.double() - 127)[..., None]).flatten(2).transpose(1, 2)


def fp8_values(codes, factors, block):
    """Each code times its block's factor, in float64."""
    rows, columns = (torch.arange(size) // side for size, side in zip(codes.shape[-2:], block, strict=True))
    return codes.double() * factors.double()[..., rows[:, None], columns]


def quantise_mxfp4(folder):
    """Give gpt-oss's experts random codes, and return what they stand for."""
    plain, generator = {}, torch.Generator().manual_seed(0)

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8, generator=generator)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            plain[name] = mxfp4_values(blocks, scales)

    edit_tensors(folder, quantise)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return plain


def quantise_fp8(folder, block, scale_dtype=torch.float32):
    """Quantise the large matrices but those of layer 0's attention, and return what they now stand for."""
    plain, skipped, generator = {}, [], torch.Generator().manual_seed(0)

    def quantise(tensors):
        for name in sorted(tensors):
            if not re.search(r"(_proj|_mqa|_qkv|_z)\.weight", name) or "visual" in name:
                continue
            if re.match(r"model.*layers\.0\.self_attn", name):
                skipped.append(name.removesuffix(".weight"))
                continue
            values = tensors[name].float()
            grid = [-(-size // side) for size, side in zip(values.shape, block, strict=True)]
            factors = ((1 + torch.rand(grid, generator=generator)) * values.abs().max() / 400).to(scale_dtype)
            codes = (values / fp8_values(torch.ones_like(values), factors, block)).float().to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale_inv": factors}
            plain[name] = fp8_values(codes, factors, block)

    edit_tensors(folder, quantise)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_config(folder, quantization_config=settings | {"modules_to_not_convert": skipped})
    return plain
