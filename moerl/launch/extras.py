"""The optional packages."""

import importlib.util

from moerl.errors import InputError

_MODULES_AND_NAMES = {
    "vllm": ("vllm", "vLLM"),
    "nemo": ("nemo_run", "nemo-run"),
    "wandb": ("wandb", "wandb"),
    "te": ("transformer_engine", "Transformer Engine"),
}


def require_extra(extra: str, otherwise: str) -> None:
    module, name = _MODULES_AND_NAMES[extra]
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{name} is not installed. Install moerl's `{extra}` extra, or {otherwise}.")
