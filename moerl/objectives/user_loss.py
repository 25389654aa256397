"""A policy loss from the user's file."""

from dataclasses import fields

import numpy as np
import torch
from torch import Tensor

from moerl.config.user_code import describe_crash, file_of, import_function, wanted_arguments
from moerl.data.batch import MicroBatch, Sequence
from moerl.errors import InputError, RunError
from moerl.objectives.policy import Tokens

_OFFERED = [field.name for field in fields(Tokens)]


class UserLoss:
    def __init__(self, name: str) -> None:
        self._function = import_function("objective.name", name)
        self.code, self._name = file_of(name), name
        self._wanted = wanted_arguments("objective.name", name, self._function, _OFFERED)

    def rehearse(self) -> None:
        """Refuse, before the job starts, a function that cannot take a small made-up micro-batch."""
        old = np.linspace(-3, -0.1, 5, dtype=np.float32)
        batch = MicroBatch.pack([Sequence([0], [0] * 3, 1.0, old[:3]), Sequence([0], [0] * 2, -1.0, old[3:])])
        logprobs, entropy = torch.tensor(old, requires_grad=True), torch.ones(5, requires_grad=True)
        tried = "objective.name, tried on a small batch"
        try:
            losses, _ = self(Tokens.of(batch, logprobs, logprobs.detach(), entropy))
        except RunError as error:
            raise InputError(f"{tried}: {error}") from None
        if not losses.isfinite().all():
            raise InputError(f"{tried}: {self._name} returned {losses.tolist()}.")
        try:
            gradients = torch.autograd.grad(losses.sum(), (logprobs, entropy), materialize_grads=True)
        except Exception as error:
            cause = describe_crash(error)
            raise InputError(f"{tried}: the backward pass through {self._name} failed:\n{cause}") from None
        if not torch.cat(gradients).isfinite().all():
            raise InputError(
                f"{tried}: the gradient of {self._name} is not finite where `logprobs` equals `old_logprobs`, "
                "as it does in every step's first update."
            )

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        try:
            # Copies, so that an edit in place cannot reach the other terms or later updates.
            result = self._function(**{key: getattr(tokens, key).clone() for key in self._wanted})
        except (Exception, SystemExit) as error:
            raise RunError(f"{self._name} failed:\n{describe_crash(error)}") from None
        parts = result if isinstance(result, tuple) else (result, torch.zeros_like(tokens.logprobs))
        if len(parts) != 2 or not all(torch.is_tensor(part) and part.shape == tokens.logprobs.shape for part in parts):
            raise RunError(
                f"{self._name} must return a loss for each token, or that and a mask of clipped tokens, shaped like "
                "`logprobs`. moerl does the averaging, so that no layout changes the gradient."
            )
        if not parts[0].requires_grad:
            raise RunError(f"{self._name} returned losses that carry no gradient.")
        return parts[0], parts[1].bool()
