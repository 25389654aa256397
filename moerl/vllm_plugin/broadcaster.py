"""The trainer's end of vLLM's NCCL weight transfer."""

import base64

import torch
from torch import Tensor
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group
from vllm.distributed.weight_transfer.packed_tensor import chunks

# Unpacked, the receiver calls the model's loader for each tensor: most of a minute for Moonlight's 5,317. It allocates
# only what is sent, so this size, which no chunk reaches, just keeps it from cutting a chunk and joining it again.
_PACKING = {"packed": True, "packed_buffer_size_bytes": 2**40, "packed_num_buffers": 1}


class Broadcaster:
    """Rank 0 of an NCCL group whose other ranks are one server's workers. They join with its `init_info`."""

    def __init__(self, workers: int) -> None:
        # A unique id, unlike a TCP store, listens on NCCL_SOCKET_IFNAME alone.
        self._id, self._size = bytes(NCCLLibrary().ncclGetUniqueId().internal), workers + 1
        encoded = base64.b64encode(self._id).decode()
        self.init_info = {"nccl_unique_id_b64": encoded, "rank_offset": 1, "world_size": self._size} | _PACKING

    def join(self, device: torch.device) -> None:
        """Join the group. This returns once the workers, given the `init_info`, have joined too."""
        self._stream = torch.cuda.Stream(device)  # so that the trainer goes on gathering on its own stream
        self._group = uid_init_process_group(self._id, 0, self._size, device)

    def send(self, packed: Tensor) -> None:
        """Broadcast one packed chunk, and wait until it has gone."""
        with torch.cuda.device(self._stream.device):
            self._group.broadcast(packed, src=0, stream=self._stream)
        self._stream.synchronize()

    def abort(self) -> None:
        """Destroy the group, which also frees a `send` whose receiver has died."""
        self._group.destroy()


def pack(tensors: list[Tensor]) -> Tensor:
    """The tensors' bytes in one buffer, laid out as vLLM's receiver expects."""
    if len(tensors) == 1:  # it may be larger than any chunk, so it is not copied
        return tensors[0].contiguous().view(-1).view(torch.uint8)
    (layout,) = chunks(((tensor.shape, tensor.dtype) for tensor in tensors), _PACKING["packed_buffer_size_bytes"])
    packed = tensors[0].new_empty(layout.nbytes, dtype=torch.uint8)
    for tensor, piece in zip(tensors, layout.pieces, strict=True):
        packed[piece.offset : piece.offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return packed
