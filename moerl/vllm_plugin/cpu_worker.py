"""vLLM's CPU worker, with PyTorch kernels and the route capture that its GPU runner has."""

from vllm.v1.worker.cpu_worker import CPUWorker  # first, because importing it adapts torch.cuda to the CPU

# isort: split
import inspect
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.worker.cpu import standalone_model_runner

from moerl.vllm_plugin import cpu_ops, cpu_recurrent_ops


class _RouteCapturingRunner(standalone_model_runner.StandaloneCPUModelRunner):
    """vLLM's CPU model runner, which here also reports the experts that each token was routed to."""

    _capture: Any = None
    _captured: Any = None

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self._capture = get_aux_output_connector(self.model, self.vllm_config)
        self._capture.initialize_output_storage(self.kv_cache_config)

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        self._capture.begin_step(scheduler_output.aux_output_connector_metadata)

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        sampled, accepted_counts, rejected_counts = super().sample(hidden_states, input_batch, grammar_output)
        if pending := self._capture.prepare_output(input_batch):
            pending.enqueue_cpu_copy(accepted_counts.numpy(), rejected_counts.numpy())
            self._captured = pending.process_output()
        return sampled, accepted_counts, rejected_counts

    def sample_tokens(self, grammar_output: Any) -> Any:
        self._captured = None
        if (output := super().sample_tokens(grammar_output)) is not None:
            output.aux_output_connector_output = self._captured
        return output


class TorchCpuWorker(CPUWorker):
    """vLLM's CPU worker, with `cpu_ops` and `cpu_recurrent_ops` in place of the compiled kernels."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name, function in inspect.getmembers(cpu_ops, inspect.isfunction):
            if function.__module__ == cpu_ops.__name__ and not name.startswith("_"):
                setattr(torch.ops._C, name, function)
        # Our experts need no padding, and vLLM would not pad them again when it reloads layer by layer.
        CPUUnquantizedExperts._pad_moe_intermediate = lambda self, layer: None
        # Nor do they need widths in multiples of 32, which a rank's part of gpt-oss's unpadded experts may not have.
        CPUUnquantizedExperts._supports_grouped_gemm = staticmethod(lambda config: (True, None))
        _supply_recurrent_layers()
        super().__init__(*args, **kwargs)
        if self.vllm_config.aux_output_config.enabled:  # a teacher reports no routes
            standalone_model_runner.StandaloneCPUModelRunner = _RouteCapturingRunner

    def sleep(self, level: int = 1) -> None:
        """At level 2, lose the weights as a GPU does, so that one which is not sent again shows."""
        if level == 2:
            for parameter in self.get_model().parameters():
                parameter.data.fill_(torch.nan)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Do nothing: `sleep` freed no memory."""


def _supply_recurrent_layers() -> None:
    for op in cpu_recurrent_ops.OPS:
        setattr(torch.ops._C, op.__name__, op)
    # vLLM's own takes only bfloat16, and picks its kernels by the host's instruction set. It registers the function of
    # this name when it builds the first such layer.
    gdn_attention.cpu_gdn_attention_core = _delta_net_core
    # While this exists, a host with AVX512-BF16 repacks the convolutions' taps for a kernel that we lack.
    del _cpu_ops.causal_conv1d_weight_pack
    # An alignment promises the prefix cache states from the middle of a prefill, which vLLM copies with Triton.
    # Without one, the scheduler ends a prefill where it wants a state.
    for layer in (MambaMixer2, QwenGatedDeltaNetAttention):
        layer.get_cache_checkpoint_alignment = lambda self: None


def _delta_net_core(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """vLLM's op for a Gated DeltaNet layer, whose schema comes from this signature. Decoding rows come first."""
    context = get_forward_context()
    if context.attn_metadata is None:  # a dry run, which has no cache
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch, (histories, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    histories = histories if is_conv_state_dim_first() else histories.mT
    net = cpu_recurrent_ops.DeltaNet(layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, histories, states)
    slots, decodes = batch.non_spec_state_indices_tensor, batch.num_decodes
    if decodes:
        core_attn_out[:decodes] = net.decode(mixed_qkv[:decodes], b[:decodes], a[:decodes], slots[:decodes].long())
    starts = batch.non_spec_query_start_loc[decodes : decodes + batch.num_prefills + 1].tolist()
    for row, bounds in enumerate(pairwise(starts), decodes):
        own, resumes = slice(*bounds), bool(batch.has_initial_state[row])
        core_attn_out[own] = net.prefill(mixed_qkv[own], b[own], a[own], int(slots[row]), resumes)
