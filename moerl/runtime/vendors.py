"""The optional packages: whether an extra is installed, and which vendors' kernel libraries Megatron may import.

Megatron takes each kernel library that is installed, and dies of one that is broken. Here it finds none, unless `load`
was called before `moerl.backend` was imported. Every other importer, such as a user's loss, finds them as usual.
Only moerl's own recurrent layers use fla: transformers' keep to their PyTorch code.

`python -m moerl.runtime.vendors` says whether Transformer Engine and apex load.
"""

import importlib
import importlib.util
import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from moerl.errors import InputError

_MODULES_AND_NAMES = {
    "vllm": ("vllm", "vLLM"),
    "nemo": ("nemo_run", "nemo-run"),
    "wandb": ("wandb", "wandb"),
    "te": ("transformer_engine", "Transformer Engine"),
}
"""Each extra's module, and its name in messages."""
_FOR_TE = {
    "transformer_engine", "transformer_engine_torch",
    "apex", "amp_C", "fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda",
    "scaled_softmax_cuda", "scaled_masked_softmax_cuda", "scaled_upper_triang_masked_softmax_cuda",
}  # fmt: skip
# These serve parts of Megatron that no back end uses. FlashInfer comes with vLLM, and would double a rank's start-up.
_UNUSED = {
    "flash_attn", "flash_attn_3", "flashattn_hopper", "flash_mla", "flashinfer", "fast_hadamard_transform",
    "deep_ep", "torch_memory_saver", "nvidia_resiliency_ext", "multistorageclient", "nemo", "fla",
}  # fmt: skip
_hidden = _FOR_TE | _UNUSED
# fla would run these in place of its Triton kernels. TileLang comes with vLLM, and takes seconds to import.
_FLA_BACK_ENDS = {"tilelang", "flash_qla"}


def require_extra(extra: str, otherwise: str) -> None:
    """Raise unless one of moerl's extras is installed. `otherwise` tells the user how to do without it."""
    module, name = _MODULES_AND_NAMES[extra]
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{name} is not installed. Install moerl's `{extra}` extra, or {otherwise}.")


def load() -> None:
    """Import Transformer Engine, and apex if it is installed, and let Megatron use them."""
    if is_loaded():
        return
    if "megatron.core" in sys.modules:
        raise InputError(
            "model.backend=te cannot be chosen once Megatron is imported. Start the job before anything imports "
            "moerl.backend or megatron."
        )
    importlib.import_module("torch")  # first: it loads the CUDA libraries that they link to
    _import("Transformer Engine", "transformer_engine.pytorch", "transformer_engine_torch")
    if importlib.util.find_spec("apex"):
        _import("apex", "apex.multi_tensor_apply", "apex.normalization", "apex.optimizers", "amp_C")
    _hidden.difference_update(_FOR_TE)


def is_loaded() -> bool:
    """Whether `load` has let Megatron use Transformer Engine."""
    return _hidden.isdisjoint(_FOR_TE)


def require_loadable() -> None:
    """Try `load` in another process, since a broken library may kill it, and raise if it fails."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    command = [sys.executable, "-m", __name__]
    tried = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    if tried.returncode == InputError.exit_status:
        raise InputError(tried.stdout.strip().rpartition("\n")[2])
    if tried.returncode:
        cause = f"the process ended with status {tried.returncode}"
        raise _broken("Transformer Engine or apex", " ".join([cause, *tried.stderr.splitlines()[-1:]]))


@contextmanager
def hidden_from_megatron() -> Iterator[None]:
    """The context in which to import Megatron. The libraries stay hidden afterwards, since its functions look too."""
    sys.meta_path.insert(0, _HidingFinder(_hidden, "Megatron"))
    # No finder is asked about a module that is imported already.
    imported = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _hidden}
    try:
        yield
    finally:
        sys.modules.update(imported)


@contextmanager
def importing_fla() -> Iterator[None]:
    """The context in which to import fla, so that it runs its Triton kernels and starts quietly."""
    sys.meta_path.insert(0, _HidingFinder(_FLA_BACK_ENDS, "fla"))
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"  # for those that are imported already
    # Each rank would advise a newer Triton than torch brings. `machine.require_sound_triton` refuses the faulty ones.
    logging.getLogger("fla.utils.env").addFilter(lambda record: "or newer is recommended" not in record.getMessage())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Triton is not supported on current platform")  # under its interpreter
        yield


def keep_transformers_on_pytorch() -> None:
    """Have the recurrent layers of the transformers models that are imported from now on use their PyTorch code.

    They are the reference that the trainer is held to. They would import fla, which takes seconds and warns on a CPU,
    and older releases would then hand it host tensors. An import hook would not do, once a rank has imported fla.
    """
    from transformers import integrations
    from transformers.integrations import hub_kernels

    with_fallback = hub_kernels.use_kernel_func_from_hub_with_fallback

    def without_package(function: str, package: str, *others: Any, **options: Any) -> Any:
        return with_fallback(function, f"{package}, which moerl hides", *others, **options)

    for module in (integrations, hub_kernels):
        vars(module)["use_kernel_func_from_hub_with_fallback"] = without_package
    # Its advice to install the package would be of no use.
    hub_kernels.logger.addFilter(lambda record: "which moerl hides" not in record.getMessage())


class _HidingFinder(MetaPathFinder):
    """An import hook that refuses some libraries to one package, and to no one else."""

    def __init__(self, libraries: set[str], importer: str) -> None:
        self._libraries, self._importer = libraries, importer

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name in self._libraries and _importer(sys._getframe(1)) == self._importer.lower():
            raise ModuleNotFoundError(f"moerl hides {name} from {self._importer}", name=name)


def _importer(frame: FrameType | None) -> str | None:
    """The package whose code asked for the import under way."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("importlib", "_frozen_importlib"):
            return package
        frame = frame.f_back
    return None


def _import(library: str, *modules: str) -> None:
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception as error:  # a missing symbol is an OSError, and mismatched versions an AssertionError
        raise _broken(library, f"{type(error).__name__}: {' '.join(str(error).split())}") from None


def _broken(library: str, cause: str) -> InputError:
    cure = "Reinstall it for this torch"
    if "undefined symbol: cublas" in cause:
        cure = "It needs a newer cuBLAS than torch brings. Run `pip install --no-deps --upgrade nvidia-cublas`"
    return InputError(
        f"model.backend=te: {library} does not load ({cause}). {cure}, use the Dockerfile's `te` target, or set "
        "model.backend=torch."
    )


if __name__ == "__main__":
    try:
        load()
    except InputError as _error:
        print(f"\n{_error}")
        sys.exit(_error.exit_status)
