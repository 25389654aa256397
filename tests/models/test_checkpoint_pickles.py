"""No pickle in a checkpoint can run code. The planted ones would only create a file in the test's folder."""

import io
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import BytesStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from moerl.backend.checkpoints import convert
from moerl.errors import InputError
from moerl.runs.manifest import CHECKSUMS, write_checksums
from tests.support.training import make_trainer

V1 = Path(__file__).parents[1] / "formats/v1"


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def in_metadata(checkpoint, marker):
    metadata = pickle.loads((checkpoint / ".metadata").read_bytes())
    metadata.planner_data = marker
    (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))


def in_items(kind):
    def plant(checkpoint, marker):
        metadata, content = pickle.loads((checkpoint / ".metadata").read_bytes()), saved([marker])
        (checkpoint / "planted.distcp").write_bytes(content)
        for index in list(metadata.storage_data):
            if isinstance(metadata.state_dict_metadata[index.fqn], BytesStorageMetadata) == (kind == "bytes"):
                metadata.storage_data[index] = _StorageInfo("planted.distcp", 0, len(content))
        assert "planted.distcp" in {info.relative_path for info in metadata.storage_data.values()}
        (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))

    return plant


def in_common_file(checkpoint, marker):
    (checkpoint / "common.pt").write_bytes(saved({"optimizer": marker}))


@pytest.mark.parametrize(
    ("plant", "is_read_by_convert"),
    [(in_metadata, True), (in_items("tensors"), True), (in_items("bytes"), False), (in_common_file, False)],
    ids=["metadata", "tensors", "bytes", "common.pt"],
)
def test_a_checkpoint_with_code_in_it_is_refused(ranks, tmp_path, monkeypatch, plant, is_read_by_convert):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # as many training images do
    checkpoint = shutil.copytree(V1 / "full/checkpoints/step_000004", tmp_path / "checkpoint")
    plant(checkpoint, Marker(tmp_path / "ran"))
    (checkpoint / CHECKSUMS).unlink()
    write_checksums(checkpoint)

    with pytest.raises(InputError, match="checkpoint holds something other than tensors"):
        ranks(1).run(lambda: make_trainer(V1 / "base").load(checkpoint))
    if is_read_by_convert:
        with pytest.raises(InputError, match="checkpoint holds something other than tensors"):
            convert(checkpoint, tmp_path / "converted")
    else:
        convert(checkpoint, tmp_path / "converted")
    assert not (tmp_path / "ran").exists()
    assert os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] == "1" and "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
