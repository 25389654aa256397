"""What tests ask of the mocked vLLM. Each function takes a server's command line, and returns plain facts."""

import functools
import json
import sys
from collections import deque
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm import _custom_ops, envs
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.distributed.weight_transfer import nccl_engine, packed_tensor
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers.quantization.online.fp8 import _fp8_channel_scale, _fp8_quant_per_channel
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.deep_gemm import is_deep_gemm_supported
from vllm.utils.flashinfer import has_flashinfer
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core import kv_cache_planning
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from moerl.inference import fp8
from moerl.inference.weight_sync import Nccl, resent_weights
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import in_chunks
from moerl.runtime.fingerprints import fingerprints
from moerl.training.verification import check_weights, expected_fingerprints
from moerl.vllm_plugin import broadcaster
from moerl.vllm_plugin.worker import WorkerExtension

_CPU = torch.device("cpu")
_CHUNK_BYTES = 2**21


def settings(command):
    config = _config(command)
    model, compilation = config.model_config, config.compilation_config
    is_deep_gemm_supported.cache_clear()
    kernels = {
        "FlashInfer": has_flashinfer(),
        "FlashInfer's sampler": envs.VLLM_USE_FLASHINFER_SAMPLER,
        "FlashInfer's all-reduce": envs.VLLM_ALLREDUCE_USE_FLASHINFER,
        "FlashInfer's fused all-reduce": compilation.pass_config.fuse_allreduce_rms,
        "FlashInfer's experts": config.kernel_config.moe_backend != "triton",
        "DeepGEMM": is_deep_gemm_supported(),
    }
    return {
        "needs_nvcc": [name for name, is_used in kernels.items() if is_used],
        "logits": model.head_dtype,
        "graphs": compilation.cudagraph_mode.name,
        "compilation": compilation.mode.name,
        "async_scheduling": config.scheduler_config.async_scheduling,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "sleeps": model.enable_sleep_mode,
        "scoring": getattr(model.hf_config, "scoring_func", None),
        "api_key": envs.VLLM_API_KEY,
        "rust_frontend": envs.VLLM_USE_RUST_FRONTEND,
        "told": WorkerExtension.moerl_settings(SimpleNamespace(vllm_config=config))
        if config.weight_transfer_config
        else None,
    }


def paging(command):
    """How vLLM divides its cache, by the steps that its engine takes. The model has one rank's shapes and no values."""
    config = _config(command)
    ranks = config.parallel_config.tensor_parallel_size
    with _on_the_cpu(config), mock.patch.object(parallel_state.get_tp_group(), "world_size", ranks):
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        config.cache_config.kv_cache_layout = "LBNHC"
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
        size = config.cache_config.kv_cache_memory_bytes or 2**35
        planned, _ = kv_cache_planning.plan_kv_cache(config, [layers], [size], groups)  # refuses too small a cache
    return {
        "block_tokens": config.cache_config.block_size,
        "block_bytes": planned.pipeline_stages[0].bytes_per_block,
        "groups": len(groups),
        "admission_blocks": sum(group.max_allocated_blocks_per_request(config) for group in groups),
        "blocks": planned.num_blocks,
        "sequences": config.scheduler_config.max_num_seqs,
    }


def flashinfer_in_worker(command):
    """What it has imported of FlashInfer, along with all that a GPU worker imports before it serves."""
    import vllm.compilation.passes.pass_manager
    import vllm.distributed.device_communicators.cuda_communicator
    import vllm.distributed.device_communicators.flashinfer_all_reduce
    import vllm.distributed.device_communicators.flashinfer_pcie_ipc_all_reduce
    import vllm.model_executor.warmup.step5_dsa_warmup
    import vllm.v1.worker.gpu.model_runner
    import vllm.v1.worker.gpu_worker  # noqa: F401

    return [name for name, module in sys.modules.items() if name.partition(".")[0] == "flashinfer" and module]


def syncs(command, folder, recipe, sleeps):
    """Loads the model as a server does, and syncs twice through moerl's packing and the server's NCCL receiver."""
    config, spec = _config(command), ModelSpec.read(folder)
    torch.manual_seed(0)
    with _on_the_cpu(config):
        model = get_model_loader(config.load_config).load_model(config, config.model_config)
        get_aux_output_connector(model, config)
        link, worker = _Link(config, model), SimpleNamespace(vllm_config=config, get_model=lambda: model)
        addresses = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}

        def expected():
            rounding = fp8.round_rows if recipe.rollout.quantization else None
            return expected_fingerprints(((entry, weights[entry.name]) for entry in spec.weights), rounding)

        def fault(wanted, earlier=None):
            held = json.loads(WorkerExtension.moerl_fingerprints(worker))
            return check_weights("now", "vLLM", held, wanted, earlier).fault

        weights = {
            entry.name: (torch.randn(entry.shape) / 50).to(entry.dtype(torch.bfloat16)) for entry in spec.weights
        }
        link.send(spec.weights, weights)
        first = expected()
        facts = {"first": fault(first)}

        # A small step in the weights that train, such as one of LoRA's.
        for entry in spec.changing(recipe):
            weights[entry.name] += torch.randn(entry.shape) * 1e-4
        second = expected()
        facts["unsent"] = fault(second, first)
        for parameter in model.parameters() if sleeps else ():
            parameter.data.untyped_storage().fill_(255)  # NaN in every format
        link.send(spec.weights if sleeps else resent_weights(spec, recipe), weights)
        parameters = dict(model.named_parameters())
        return facts | {
            "second": fault(second),
            "moved": [name for name, parameter in parameters.items() if addresses.get(name) != parameter.data_ptr()],
            "not_finite": [
                name for name, fingerprint in fingerprints(parameters.items()).items() if sum(fingerprint) * 0 != 0
            ],
            "rounded": [name for name, parameter in parameters.items() if parameter.dtype == torch.float8_e4m3fn],
            "latent_errors": _latent_errors(model, spec, weights),
            "activation_scales": _activation_scales(model),
            "kernels": _kernels(model),
            "logits": model.compute_logits(torch.ones(1, spec.arch.hidden, dtype=torch.bfloat16)).dtype,
            "counts": link.counts,
        }


def built(command, sent):
    """Builds the model and loads the tensors `sent`. Returns the epsilon of each norm, and each vector's values."""
    config = _config(command)
    with _on_the_cpu(config), torch.no_grad():
        model = get_model_loader(config.load_config).load_model(config, config.model_config)
        model.load_weights(sent.items())
    norms = {name: module for name, module in model.named_modules() if hasattr(module, "variance_epsilon")}
    vectors = {name: parameter.tolist() for name, parameter in model.named_parameters() if parameter.ndim == 1}
    return {name: norm.variance_epsilon for name, norm in norms.items()}, vectors


class _Link:
    """moerl's sending end and the server's receiver, with a queue in place of NCCL."""

    def __init__(self, config, model):
        self.counts = dict.fromkeys(("tensors", "chunks", "loads", "emptied"), 0)
        self._model, self._wire = model, deque()
        self._receiver = WeightTransferEngineFactory.create_engine(config.weight_transfer_config, config, _CPU, model)
        group = SimpleNamespace(broadcast=self._receive)
        with (
            mock.patch.object(broadcaster, "NCCLLibrary") as library,
            mock.patch.object(nccl_engine, "worker_init_process_group", return_value=group),
        ):
            library().ncclGetUniqueId().internal = bytes(128)
            init_info = json.loads(json.dumps(broadcaster.Broadcaster(1).init_info))
            self._receiver.init_transfer_engine(self._receiver.parse_init_info(init_info))

    def send(self, entries, weights):
        self._receiver.start_weight_update()
        for chunk in in_chunks((entry.for_vllm.split(weights[entry.name]) for entry in entries), _CHUNK_BYTES):
            with Nccl().pack(chunk) as parcel:
                self._wire.append(parcel.packed)
                with mock.patch.object(self._model, "load_weights", wraps=self._model.load_weights) as loads:
                    self._receiver.receive_weights(self._receiver.parse_update_info(parcel.description))
            assert not self._wire, "a broadcast that nobody receives would hang"
            self._count(tensors=len(chunk), chunks=1, loads=loads.call_count)
        with mock.patch.object(torch.accelerator, "empty_cache") as empty_cache:
            self._receiver.finish_weight_update()
        self._count(emptied=empty_cache.call_count)

    def _receive(self, tensor, src):
        sent = self._wire.popleft()
        assert (src, tensor.dtype, tensor.shape) == (0, sent.dtype, sent.shape) and sent.is_contiguous()
        tensor.copy_(sent)

    def _count(self, **added):
        for name, count in added.items():
            self.counts[name] += count


def _latent_errors(model, spec, weights):
    """Latent attention decodes with copies of a part of `kv_up`, which are no parameters and have no fingerprints."""
    sent = [weights[entry.name].float() for entry in spec.weights if entry.name.endswith(".kv_up.weight")]
    held = [module.W_UV.float() for module in model.modules() if hasattr(module, "W_UV")]
    errors = []
    for whole, copy in zip(sent, held, strict=True):
        (latent,) = spec.arch.attentions
        values = whole.unflatten(0, (latent.heads, -1))[:, -latent.value_dim :].mT
        errors.append(float((copy - values).norm() / values.norm()))
    return errors


def _activation_scales(model):
    """Whether each 8-bit product scales its input by token or over the batch."""
    by_token = set()
    for method in (module.quant_method for module in model.modules() if hasattr(module, "quant_method")):
        if hasattr(method, "fp8_linear"):
            by_token.add(method.fp8_linear.config.activation_quant_key.scale.group_shape.is_per_token())
        elif getattr(experts := getattr(method, "moe_quant_config", None), "use_fp8_w8a8", False):
            by_token.add(experts.per_act_token_quant)
    return {"token" if is_by_token else "batch" for is_by_token in by_token}


def _kernels(model):
    """The classes that compute attention and the products, and any layer that is set to call FlashInfer."""
    kernels = set()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        chosen = [getattr(module, name, None) for name in ("impl", "prefill_backend")]
        chosen += [
            getattr(method, "fp8_linear", None),
            getattr(getattr(method, "moe_kernel", None), "fused_experts", None),
        ]
        kernels |= {type(kernel).__name__ for kernel in chosen if kernel is not None}
        if getattr(module, "use_flashinfer", False):
            kernels.add(f"FlashInfer in {type(module).__name__}")
    return kernels


@functools.cache
def _parser():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def _config(command):
    # A copy, since vLLM writes into the parser's defaults, and the next command would inherit route capture.
    arguments = deepcopy(_parser().parse_args(command[command.index("serve") :]))
    ServeSubcommand().validate(arguments)
    arguments.model = arguments.model_tag
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


class _HostTensors(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if isinstance(kwargs.get("device"), int) or str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return function(*args, **kwargs)


def _quantise(values, scale=None, *_, use_per_token_if_dynamic=False, **__):
    """In place of vLLM's CUDA kernel, from vLLM's own PyTorch version of it."""
    if scale is None:
        largest = values.abs().amax(-1, keepdim=True) if use_per_token_if_dynamic else values.abs().max().view(1)
        scale = _fp8_channel_scale(largest)
    return _fp8_quant_per_channel(values, scale.expand(len(values), 1)), scale


def _scaled_product(left, right, scale_a, scale_b, out_dtype, bias=None):
    """In place of CUTLASS, through which latent attention derives its matrices from an 8-bit one."""
    assert bias is None
    return ((left.float() * scale_a) @ (right.float() * scale_b.view(1, -1))).to(out_dtype)


@contextmanager
def _on_the_cpu(config):
    """The CUDA platform goes on choosing the classes, but tensors are made in host memory and streams do nothing."""
    config.device_config.device = _CPU
    product = torch.mm

    def widening_product(left, right, out_dtype=None):
        return product(left, right) if out_dtype is None else product(left.to(out_dtype), right.to(out_dtype))

    with ExitStack() as stack:
        for owner, names in (
            (torch, ["Event"]),
            (torch.Tensor, ["record_stream"]),
            (torch.cuda, ["Stream", "Event", "stream", "current_stream"]),
            (torch.accelerator, ["synchronize", "empty_cache", "current_stream"]),
        ):
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, mock.MagicMock()))
        stack.enter_context(mock.patch.object(type(current_platform), "device_type", "cpu"))
        stack.enter_context(mock.patch.object(_custom_ops, "scaled_fp8_quant", _quantise))
        stack.enter_context(mock.patch.object(_custom_ops, "cutlass_scaled_mm", _scaled_product))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(mock.patch.object(torch, "mm", widening_product))
        stack.callback(packed_tensor._get_streams.cache_clear)
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(_HostTensors())
        if not parallel_state.model_parallel_is_initialized():
            _be_the_only_rank()
        yield


def _be_the_only_rank():
    real = parallel_state.init_model_parallel_group

    def without_nccl(*args, **kwargs):
        return real(*args, **kwargs | {"use_device_communicator": False})

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with mock.patch.object(parallel_state, "init_model_parallel_group", without_nccl):
        parallel_state.init_distributed_environment(1, 0, local_rank=0, backend="gloo")
        parallel_state.initialize_model_parallel(1, 1)
