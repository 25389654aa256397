"""vLLM's CPU worker, with PyTorch kernels and the route capture that its GPU runner has."""

from vllm.v1.worker.cpu_worker import CPUWorker  # first, because importing it adapts torch.cuda to the CPU

# isort: split
import inspect
from typing import Any

import torch
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.worker.cpu import standalone_model_runner

from moerl.vllm_plugin import cpu_ops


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

    def sample(self, hidden_states: torch.Tensor, input_batch: Any, grammar_output: Any) -> Any:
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
    """vLLM's CPU worker, with `cpu_ops` in place of the compiled kernels."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name, function in inspect.getmembers(cpu_ops, inspect.isfunction):
            if function.__module__ == cpu_ops.__name__ and not name.startswith("_"):
                setattr(torch.ops._C, name, function)
        # Our experts need no padding, and vLLM would not pad them again when it reloads layer by layer.
        CPUUnquantizedExperts._pad_moe_intermediate = lambda self, layer: None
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
