"""The trainer's end of vLLM's NCCL weight transfer: rank 0 of a group whose other ranks are one server's workers."""

import base64
from collections.abc import Iterable

import torch
from torch import Tensor
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group


class Broadcaster:
    def __init__(self, workers: int) -> None:
        # A unique id, unlike a TCP store, listens on NCCL_SOCKET_IFNAME alone.
        self._id, self._size = bytes(NCCLLibrary().ncclGetUniqueId().internal), workers + 1
        encoded = base64.b64encode(self._id).decode()
        self.invitation = {"nccl_unique_id_b64": encoded, "rank_offset": 1, "world_size": self._size}

    def join(self, device: torch.device) -> None:
        """Returns once the workers, given the `invitation`, have joined too."""
        self._stream = torch.cuda.Stream(device)  # the trainer goes on gathering on its own
        self._group = uid_init_process_group(self._id, 0, self._size, device)

    def send(self, tensors: Iterable[Tensor]) -> None:
        with torch.cuda.device(self._stream.device):
            for tensor in tensors:
                self._group.broadcast(tensor, src=0, stream=self._stream)
        self._stream.synchronize()

    def abort(self) -> None:
        """Also frees a `send` whose receiver has died."""
        self._group.destroy()
