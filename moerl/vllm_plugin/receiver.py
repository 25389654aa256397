"""moerl's own back ends for vLLM's weight-transfer API."""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


@dataclass
class NoSetUp(WeightTransferInitInfo):
    pass


@dataclass
class ChunkFile(WeightTransferUpdateInfo):
    path: str


class FileReceiver(WeightTransferEngine):
    """It takes each chunk as a safetensors file."""

    init_info_cls = NoSetUp
    update_info_cls = ChunkFile

    def init_transfer_engine(self, init_info: NoSetUp) -> None:
        """Files need no connection."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: ChunkFile) -> None:
        self.model.load_weights(load_file(update_info.path, device=str(self.device)).items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Nothing is held between updates."""


class ResidentNcclReceiver(NCCLWeightTransferEngine):
    """vLLM's NCCL receiver, for a GPU on which a trainer stays.

    vLLM's own empties the allocator after each sync. The trainer would take that memory and never give it back, and
    a later prefill might find none.
    """

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
