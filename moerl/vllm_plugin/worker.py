"""What runs inside vLLM's workers: moerl's back ends for the weight-transfer API, and its inspection calls."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from vllm import envs
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from moerl.runtime.fingerprints import RowCopies, served_fingerprints
from moerl.vllm_plugin import sampling_masks

_HEAD_VECTORS = ("A", "A_log", "D", "dt_bias", "sinks")

sampling_masks.install()  # here, because vLLM imports this module into its workers alone


class WorkerExtension:
    """The worker extension: methods that vLLM mixes into its workers, for its `/collective_rpc` route to call."""

    def moerl_fingerprints(self: Any) -> str:
        """The fingerprints of the weights that this worker holds, as JSON."""
        # vLLM's own checksums depend on its layouts, so the trainer could not compute what they should be.
        # As text, because the route refuses NaN.
        model, config = self.get_model(), self.vllm_config.model_config
        parameters = dict(model.named_parameters())
        if self.vllm_config.parallel_config.tensor_parallel_size > 1:
            parameters |= {name: tensor_model_parallel_all_gather(parameters[name].data) for name in _by_head(model)}
        copies = dict(_row_copies(model))
        return json.dumps(served_fingerprints(parameters, config.hf_text_config, config.dtype, copies))

    def moerl_settings(self: Any) -> dict[str, Any]:
        """The settings that this server runs with, for a job to check against its own."""
        config, model = self.vllm_config, self.vllm_config.model_config
        return {
            "model": json.loads((Path(model.model) / "config.json").read_text()),
            "max_length": model.max_model_len,
            "dtype": str(model.dtype).removeprefix("torch."),
            "logits_dtype": str(model.head_dtype).removeprefix("torch."),
            "is_quantised": model.quantization is not None,
            "has_fp8_cache": config.cache_config.cache_dtype.startswith("fp8"),
            "has_cache_scales": config.cache_config.cache_dtype.endswith("per_token_head"),
            "speculative_tokens": config.num_speculative_tokens,
            "logprobs_mode": model.logprobs_mode,
            "generation_config": model.generation_config,
            "returns_routes": config.aux_output_config.enabled,
            "returns_kept_sets": model.return_sampling_mask,
            "takes_stop_texts": not model.skip_tokenizer_init,
            "transport": config.weight_transfer_config.backend,
            "ranks": config.parallel_config.world_size,
            "takes_parts": envs.VLLM_RELOAD_MODE == "layerwise",
        }


def _by_head(model: Any) -> Iterator[str]:
    """The names of the vectors that are divided by head, and that a new model fills with one value.

    Equal parts would pass for copies, so every rank fingerprints the whole.
    """
    for name, _ in model.named_parameters():
        owner, _, own = name.rpartition(".")
        if own in _HEAD_VECTORS or type(model.get_submodule(owner)).__name__ == "Mixer2RMSNormGated":
            yield name


def _row_copies(model: Any) -> Iterator[tuple[str, RowCopies]]:
    """The parameters that have both rows of their own and copied ones.

    With more ranks than KV heads, or than Mamba-2's groups, vLLM gives each of those to several ranks.
    """
    for prefix, module in model.named_modules():
        layers: dict[str, RowCopies] = {}
        if isinstance(module, QKVParallelLinear) and module.num_kv_head_replicas > 1:
            queries, *shared = module.output_partition_sizes
            layers[prefix] = [(queries, 1), (sum(shared), module.num_kv_head_replicas)]
        elif type(module).__name__ == "MambaMixer2" and module.n_groups > module.model_n_groups:
            width, heads = module.tped_intermediate_size, module.tped_dt_size
            groups = module.tped_conv_size - width, module.n_groups // module.model_n_groups
            layers[f"{prefix}.conv1d"] = [(width, 1), groups]
            layers[f"{prefix}.in_proj"] = [(2 * width, 1), groups, (heads, 1)]
        yield from ((f"{layer}.{kind}", runs) for layer, runs in layers.items() for kind in ("weight", "bias"))


@dataclass
class _FileInitInfo(WeightTransferInitInfo):
    """What a transfer by files needs at its start: nothing."""


@dataclass
class _FileUpdateInfo(WeightTransferUpdateInfo):
    """The file that holds one chunk of weights."""

    path: str


class FileReceiver(WeightTransferEngine):
    """The weight receiver that loads each chunk from a safetensors file."""

    init_info_cls = _FileInitInfo
    update_info_cls = _FileUpdateInfo

    def init_transfer_engine(self, init_info: _FileInitInfo) -> None:
        """Do nothing: files need no connection."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: _FileUpdateInfo) -> None:
        self.model.load_weights(load_file(update_info.path, device=str(self.device)).items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Do nothing: no resource is held between updates."""


class ResidentNcclReceiver(NCCLWeightTransferEngine):
    """vLLM's NCCL receiver, for a GPU on which a trainer stays.

    vLLM's own empties the allocator after each sync. The trainer would take that memory and never give it back, and
    a later prefill might find none.
    """

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
