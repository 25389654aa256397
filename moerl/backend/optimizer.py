"""Megatron's distributed AdamW, with float32 master weights."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig as MegatronOptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from torch import Tensor

from moerl.backend import cpu_support
from moerl.config.schema import OptimizerConfig

_SHARDING = {
    "distrib_optim_sharding_type": "fully_reshardable",  # loads under any layout
    "distrib_optim_fully_reshardable_mem_efficient": True,  # gathers in host memory rather than on every GPU
}


class Optimizer:
    def __init__(self, ddp: Any, config: OptimizerConfig) -> None:
        """Master weights are copied from the model now, so load it first."""
        self._config = config
        settings = MegatronOptimizerConfig(
            lr=0.0,  # `step` sets it. Megatron would refuse a checkpoint that was saved under another peak rate
            adam_beta1=config.beta1,
            adam_beta2=config.beta2,
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            bf16=ddp.config.bf16,
            params_dtype=ddp.config.params_dtype,
            use_distributed_optimizer=True,
        )
        with cpu_support.tensor_types_named_as_cuda():
            self._chain = get_megatron_optimizer(settings, [ddp])
        # One for the dense parameters and one for the experts, unless all of a kind are frozen.
        self.parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]
        self.reset()

    def reset(self) -> None:
        """Start Adam afresh. The state is made now, because Megatron can neither save nor load an empty one."""
        for adam in (part.optimizer for part in self.parts):
            # Where apex or Transformer Engine is installed Megatron takes its Adam, which counts steps by group.
            is_torch = isinstance(adam, torch.optim.AdamW)
            for group in adam.param_groups:
                group.update({"fused": True} if is_torch else {"step": 0})
                for shard in group["params"]:
                    moments = {name: torch.zeros_like(shard) for name in ("exp_avg", "exp_avg_sq")}
                    adam.state[shard] = moments | ({"step": shard.new_zeros(())} if is_torch else {})

    def zero_grad(self) -> None:
        self._chain.zero_grad()

    def step(self, lr: float, frozen: Collection[Tensor] = ()) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no rank changes anything.

        `frozen` parameters are left out of the norm and keep their values.
        """
        for parameter in frozen:
            vars(parameter)["main_grad"].zero_()
        self._chain.prepare_grads()
        norm = float(self._chain.get_grad_norm())
        if math.isfinite(norm):
            for part in self.parts:
                clip_grad_by_total_norm_fp32(part.get_parameters(), self._config.max_grad_norm, norm)
                for group in part.optimizer.param_groups:
                    # Megatron marks the norms with `wd_mult` 0, and leaves applying that to its scheduler.
                    group.update(lr=lr, weight_decay=self._config.weight_decay * group["wd_mult"])
            # Momentum and weight decay would move them still, and Megatron cannot save an Adam that skipped some.
            kept = [(tensor, tensor.clone()) for parameter in frozen for tensor in self._copies(parameter)]
            self._chain.step_with_ready_grads()
            for tensor, values in kept:
                tensor.copy_(values)
        return norm

    def _copies(self, parameter: Tensor) -> Iterator[Tensor]:
        """The model's values, and this rank's shard of their master copy."""
        yield parameter.data
        for part in self.parts:
            if parameter in part.model_param_group_index_map:
                group, index = part.model_param_group_index_map[parameter]
                yield part.optimizer.param_groups[group]["params"][index].data

    def sharded_state(self, model_state: dict[str, Any], metadata: dict[str, Any], loading: bool) -> dict[int, Any]:
        return {
            index: part.sharded_state_dict(model_state, is_loading=loading, metadata=metadata | _SHARDING)
            for index, part in enumerate(self.parts)
        }

    def load_state(self, state: dict[int, Any]) -> None:
        for index, part in enumerate(self.parts):
            part.load_state_dict(state[index])
            # Megatron gives all parameters one step counter, which AdamW would then advance once for each of them.
            for shard, moments in part.optimizer.state.items():
                if "step" in moments:
                    moments["step"] = moments["step"].to(shard.device, copy=True)
