"""The same quantities from stock transformers, one sequence at a time. It shares no code with moerl."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM


class Oracle:
    def __init__(self, folder):
        self.model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
        self._normalise = getattr(self.model.config, "norm_topk_prob", True)
        for name, module in self.model.named_modules():
            if name.endswith(("mlp.gate", "moe.router", "mlp.router", "mixer.gate")):
                module.register_forward_hook(self._route)

    def _route(self, router, inputs, outputs):
        # The order of a router's outputs differs between families and releases; their shapes and types do not.
        (experts,) = (output for output in outputs if not output.is_floating_point())
        layer, hidden = len(self._chosen), inputs[0].reshape(len(experts), -1)
        hidden = hidden if self._noise is None else hidden + self._noise[layer]
        logits = torch.nn.functional.linear(hidden, router.weight, getattr(router, "bias", None))
        (chosen,) = (output for output in router.forward(hidden) if not output.is_floating_point())
        self._chosen.append(chosen.numpy())
        self._logits.append(logits.double())
        if self._forced is None and self._noise is None:
            return outputs
        forced = chosen if self._forced is None else torch.from_numpy(self._forced[:, layer].astype(np.int64))
        gates = self.scores(logits).gather(1, forced)
        if self._normalise:
            gates = gates / gates.sum(-1, keepdim=True)
        gates = gates * getattr(router, "routed_scaling_factor", 1.0)
        return tuple(forced if out is experts else gates if out.shape == forced.shape else out for out in outputs)

    def scores(self, logits):
        return logits.sigmoid() if hasattr(self.model.config, "n_routed_experts") else logits.softmax(-1)

    def distribution(self, prompt_ids, response_ids, temperature=1.0, routes=None, noise=None):
        """[response, vocab] float64 log-probs. Also sets `routes`, the routers' own choices, and `router_logits`."""
        self._forced, self._noise, self._chosen, self._logits = routes, noise, [], []
        logits = self.model(torch.tensor([prompt_ids + response_ids[:-1]]), use_cache=False).logits[0]
        if self._chosen:
            self.routes, self.router_logits = np.stack(self._chosen, axis=1), torch.stack(self._logits, dim=1)
        return (logits[len(prompt_ids) - 1 :].double() / temperature).log_softmax(-1)

    def logprobs(self, prompt_ids, response_ids, temperature=1.0, routes=None):
        distribution = self.distribution(prompt_ids, response_ids, temperature, routes)
        return distribution[range(len(response_ids)), response_ids]

    def weights(self):
        biases = [(name, buffer) for name, buffer in self.model.named_buffers() if name.endswith("bias")]
        return {name: tensor.detach().clone() for name, tensor in (*self.model.named_parameters(), *biases)}

    def gradients(self, loss):
        self.model.zero_grad()
        loss.backward()
        return {name: parameter.grad.clone() for name, parameter in self.model.named_parameters()}


def sequence_gspo(logprobs, old_logprobs, advantage, clip_low=3e-4, clip_high=4e-4):
    """One response's loss, as the paper's sequence-level objective writes it."""
    ratio = (logprobs - old_logprobs).mean().exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_low, 1 + clip_high) * advantage)


def relative_errors(actual, expected):
    return {name: ((actual[name].float() - expected[name]).norm() / expected[name].norm()).item() for name in actual}


def assert_close_by_tensor(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    errors = relative_errors(actual, expected)
    assert all(error < tolerance for error in errors.values()), errors
